// Llama and Mistral.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

void describeLlama(const Config &config, Model &model) {
  Decoder decoder(config, model);
  bool bias = config.flag("attention_bias", false);
  decoder.addAttention({.qkvBias = bias, .outBias = bias});
  decoder.addMlp(decoder.allLayers(), config.flag("mlp_bias", false));
  decoder.addHead();
}

void describeMistral(const Config &config, Model &model) {
  Decoder decoder(config, model);
  decoder.addAttention({});
  decoder.addMlp(decoder.allLayers());
  decoder.addHead();
}

} // namespace reshard::importer
