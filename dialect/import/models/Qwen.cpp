// Qwen2, Qwen2.5, Qwen3 and Qwen3's mixtures of experts.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

void describeQwen2(const Config &config, Model &model) {
  Decoder decoder(config, model);
  decoder.addAttention({.qkvBias = true});
  decoder.addMlp(decoder.allLayers());
  decoder.addHead();
}

void describeQwen3(const Config &config, Model &model) {
  Decoder decoder(config, model);
  bool bias = config.flag("attention_bias", false);
  decoder.addAttention(
      {.qkvBias = bias, .outBias = bias, .qkNorm = true, .headSize = 128});
  decoder.addMlp(decoder.allLayers());
  decoder.addHead();
}

void describeQwen3Moe(const Config &config, Model &model) {
  Decoder decoder(config, model);
  bool bias = config.flag("attention_bias", false);
  decoder.addAttention({.qkvBias = bias, .outBias = bias, .qkNorm = true});

  model.experts = config.size(
      config.spelling({"num_experts", "num_local_experts"}), maxExperts);
  int64_t step = config.sizeOr("decoder_sparse_step", 1);
  std::vector<bool> sparse(model.layers);
  for (int64_t layer = step - 1; layer < model.layers; layer += step)
    sparse[layer] = true;
  for (int64_t layer : config.integers("mlp_only_layers", 0, maxLayers))
    if (layer < model.layers)
      sparse[layer] = false;
  decoder.addMlp(layersWhere(sparse, false));
  decoder.addExperts(layersWhere(sparse, true));
  decoder.addHead();
}

} // namespace reshard::importer
