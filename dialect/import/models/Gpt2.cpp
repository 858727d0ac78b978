// GPT-2.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

void describeGpt2(const Config &config, Model &model) {
  if (config.flag("add_cross_attention", false))
    config.reject("add_cross_attention",
                  "false, or layouts from reshard.layout_of");
  model.layers =
      config.size(config.spelling({"n_layer", "num_hidden_layers"}), maxLayers);
  model.vocab = config.size("vocab_size");
  int64_t hidden = model.hidden =
      config.size(config.spelling({"n_embd", "hidden_size"}));
  int64_t heads = headsDividing(
      config, config.spelling({"n_head", "num_attention_heads"}), hidden);
  model.attention = {heads, heads};

  Scope input{model, Block::Input, "transformer."};
  input.linear(Part::Embedding, "wte", model.vocab, hidden);
  input.linear(
      Part::Positions, "wpe",
      config.size(config.spelling({"n_positions", "max_position_embeddings"})),
      hidden);

  Scope layer{model,
              Block::Attention,
              "transformer.h.{layer}.",
              {{0, model.layers}},
              /*transposed=*/true};
  layer.norm(Part::InputNorm, "ln_1", hidden, true);
  layer.norm(Part::PostNorm, "ln_2", hidden, true);
  layer.linear(Part::Qkv, "attn.c_attn", 3 * hidden, hidden, true);
  layer.linear(Part::O, "attn.c_proj", hidden, hidden, true);
  layer.block = Block::Mlp;
  int64_t width = config.sizeOr("n_inner", 4 * hidden);
  layer.linear(Part::Up, "mlp.c_fc", width, hidden, true);
  layer.linear(Part::Down, "mlp.c_proj", hidden, width, true);

  Scope{model, Block::Output, "transformer."}.norm(Part::FinalNorm, "ln_f",
                                                   hidden, true);
  addHead(config, model, config.flag("tie_word_embeddings", true));
}

} // namespace reshard::importer
