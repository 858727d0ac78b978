#include "dialect/import/models/Decoder.h"

#include "runtime/plan/Error.h"

namespace reshard::importer {

void Scope::linear(Part part, const std::string &name, int64_t out, int64_t in,
                   bool bias) const {
  model.add({block, part, prefix + name, "weight", noId, transposed}, {out, in},
            layers);
  if (bias)
    model.add({block, part, prefix + name, "bias"}, {out}, layers);
}

void Scope::norm(Part part, const std::string &name, int64_t size,
                 bool bias) const {
  model.add({block, part, prefix + name}, {size}, layers);
  if (bias)
    model.add({block, part, prefix + name, "bias"}, {size}, layers);
}

void Scope::gatedMlp(int64_t hidden, int64_t width, bool bias) const {
  linear(Part::Gate, "gate_proj", width, hidden, bias);
  linear(Part::Up, "up_proj", width, hidden, bias);
  linear(Part::Down, "down_proj", hidden, width, bias);
}

void addHead(const Config &config, Model &model, bool tied) {
  std::vector<std::string> classes = config.texts("architectures");
  std::string name = classes.empty() ? "" : classes.front();
  Scope output{model, Block::Output};
  bool perToken = name.ends_with("ForTokenClassification");
  if (perToken || name.ends_with("ForSequenceClassification")) {
    int64_t labels =
        config.has("id2label") ? config.section("id2label").entries() : 2;
    if (labels == 0)
      config.reject("id2label", "at least one label");
    output.linear(Part::ValueHead,
                  perToken && model.type == "gpt2" ? "classifier" : "score",
                  config.sizeOr("num_labels", labels), model.hidden,
                  perToken && config.flag("token_classification_bias", true));
  } else if (tied) {
    model.params.push_back({Block::Output, Part::Head, "lm_head", "weight",
                            model.find(Block::Input, Part::Embedding)->tensor});
  } else {
    output.linear(Part::Head, "lm_head", model.vocab, model.hidden);
  }
}

Decoder::Decoder(const Config &config, Model &model)
    : config(config), model(model) {
  model.layers = config.size("num_hidden_layers", maxLayers);
  model.hidden = config.size("hidden_size");
  model.vocab = config.size("vocab_size");
  int64_t heads = config.size("num_attention_heads", maxHeads);
  model.attention = {heads,
                     config.has("num_key_value_heads")
                         ? headsDividing(config, "num_key_value_heads", heads)
                         : heads};
  Scope{model, Block::Input, "model."}.linear(Part::Embedding, "embed_tokens",
                                              model.vocab, model.hidden);
  Scope norms = scope(Block::Attention, "", allLayers());
  norms.norm(Part::InputNorm, "input_layernorm", model.hidden);
  norms.norm(Part::PostNorm, "post_attention_layernorm", model.hidden);
  Scope{model, Block::Output, "model."}.norm(Part::FinalNorm, "norm",
                                             model.hidden);
}

Scope Decoder::scope(Block block, const std::string &prefix,
                     const std::vector<Range> &in) const {
  return {model, block, "model.layers.{layer}." + prefix, in};
}

void Decoder::addAttention(AttentionOptions options) const {
  auto [heads, kvHeads] = model.attention;
  int64_t size = config.sizeOr(
      "head_dim", options.headSize ? options.headSize : model.hidden / heads);
  if (size == 0)
    config.reject("head_dim", "a size, as there are more heads than features");
  Scope self = scope(Block::Attention, "self_attn.", allLayers());
  self.linear(Part::Q, "q_proj", heads * size, model.hidden, options.qkvBias);
  self.linear(Part::K, "k_proj", kvHeads * size, model.hidden, options.qkvBias);
  self.linear(Part::V, "v_proj", kvHeads * size, model.hidden, options.qkvBias);
  self.linear(Part::O, "o_proj", model.hidden, heads * size, options.outBias);
  if (options.qkNorm) {
    self.norm(Part::QNorm, "q_norm", size);
    self.norm(Part::KNorm, "k_norm", size);
  }
}

void Decoder::addMlp(const std::vector<Range> &in, bool bias) const {
  if (!in.empty())
    scope(Block::Mlp, "mlp.", in)
        .gatedMlp(model.hidden, config.size("intermediate_size"), bias);
}

void Decoder::addExperts(const std::vector<Range> &in) const {
  scope(Block::Routing, "mlp.", in)
      .linear(Part::Router, "gate", model.experts, model.hidden);
  scope(Block::Experts, "mlp.experts.{expert}.", in)
      .gatedMlp(model.hidden, config.size("moe_intermediate_size"));
}

void Decoder::addHead() const {
  importer::addHead(config, model, config.flag("tie_word_embeddings", false));
}

std::vector<Range> layersWhere(const std::vector<bool> &flags, bool wanted) {
  std::vector<Range> ranges;
  for (int64_t layer = 0; layer < std::ssize(flags); ++layer) {
    if (flags[layer] != wanted)
      continue;
    if (ranges.empty() || ranges.back().hi != layer)
      ranges.push_back({layer, layer});
    ++ranges.back().hi;
  }
  return ranges;
}

int64_t headsDividing(const Config &config, std::string_view key,
                      int64_t width) {
  int64_t heads = config.size(key, maxHeads);
  if (width % heads != 0)
    config.reject(key, concat("a divisor of ", width));
  return heads;
}

} // namespace reshard::importer
