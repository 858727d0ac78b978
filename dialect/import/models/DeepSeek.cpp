// DeepSeek-V3 and Kimi-K2, without their multi-token prediction layers.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

namespace {

void addLatentAttention(const Config &config, const Scope &self) {
  int64_t hidden = self.model.hidden;
  int64_t heads = self.model.attention.heads;
  int64_t nope = config.size("qk_nope_head_dim");
  int64_t rope = config.size("qk_rope_head_dim");
  int64_t value = config.size("v_head_dim");
  bool bias = config.flag("attention_bias", false);

  if (int64_t rank = config.countOr("q_lora_rank", 0)) {
    self.linear(Part::QDown, "q_a_proj", rank, hidden, bias);
    self.norm(Part::QDownNorm, "q_a_layernorm", rank);
    self.linear(Part::QUp, "q_b_proj", heads * (nope + rope), rank);
  } else {
    self.linear(Part::QUp, "q_proj", heads * (nope + rope), hidden);
  }
  int64_t rank = config.size("kv_lora_rank");
  self.linear(Part::KvDown, "kv_a_proj_with_mqa", rank + rope, hidden, bias);
  self.norm(Part::KvDownNorm, "kv_a_layernorm", rank);
  self.linear(Part::KvUp, "kv_b_proj", heads * (nope + value), rank);
  self.linear(Part::O, "o_proj", hidden, heads * value, bias);
}

} // namespace

void describeDeepSeek(const Config &config, Model &model) {
  Decoder decoder(config, model);
  addLatentAttention(config, decoder.scope(Block::Attention, "self_attn.",
                                           decoder.allLayers()));

  model.experts = config.size(
      config.spelling({"n_routed_experts", "num_local_experts"}), maxExperts);
  int64_t step = config.sizeOr("moe_layer_freq", 1);
  std::vector<bool> isSparse(model.layers);
  for (int64_t layer = config.countOr("first_k_dense_replace", 3);
       layer < model.layers; ++layer)
    isSparse[layer] = layer % step == 0;
  std::vector<Range> sparse = layersWhere(isSparse, true);

  decoder.addMlp(layersWhere(isSparse, false));
  decoder.addExperts(sparse);
  model.add({Block::Routing, Part::RouterBias, "model.layers.{layer}.mlp.gate",
             "e_score_correction_bias"},
            {model.experts}, sparse);
  if (int64_t shared = config.countOr("n_shared_experts", 1))
    decoder.scope(Block::Shared, "mlp.shared_experts.", sparse)
        .gatedMlp(model.hidden, shared * config.size("moe_intermediate_size"));
  decoder.addHead();
}

} // namespace reshard::importer
