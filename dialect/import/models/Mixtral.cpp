// Mixtral.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

void describeMixtral(const Config &config, Model &model) {
  Decoder decoder(config, model);
  decoder.addAttention({});
  model.experts = config.size(
      config.spelling({"num_local_experts", "num_experts"}), maxExperts);
  decoder.scope(Block::Routing, "block_sparse_moe.", decoder.allLayers())
      .linear(Part::Router, "gate", model.experts, model.hidden);

  int64_t width = config.size("intermediate_size");
  Scope experts =
      decoder.scope(Block::Experts, "block_sparse_moe.experts.{expert}.",
                    decoder.allLayers());
  experts.linear(Part::Gate, "w1", width, model.hidden);
  experts.linear(Part::Up, "w3", width, model.hidden);
  experts.linear(Part::Down, "w2", model.hidden, width);
  decoder.addHead();
  model.renames = {{".block_sparse_moe.", ".mlp."}};
}

} // namespace reshard::importer
