// Qwen2.5-VL: a Qwen2 decoder and a vision tower.

#include "dialect/import/models/Decoder.h"

namespace reshard::importer {

namespace {

void addVisionTower(const Config &config, Model &model) {
  constexpr int64_t maxPatch = 1024;
  int64_t hidden = config.size("hidden_size");
  int64_t heads = headsDividing(config, "num_heads", hidden);
  model.visionAttention = {heads, heads};

  int64_t patch = config.sizeOr("patch_size", 14, maxPatch);
  model.add({Block::VisionEnds, Part::Other, "visual.patch_embed.proj"},
            {hidden,
             config.sizeOr(config.spelling({"in_channels", "in_chans"}), 3),
             config.sizeOr("temporal_patch_size", 2), patch, patch});

  Scope block{model,
              Block::Vision,
              "visual.blocks.{layer}.",
              {{0, config.size("depth", maxLayers)}}};
  block.norm(Part::Other, "norm1", hidden);
  block.norm(Part::Other, "norm2", hidden);
  block.linear(Part::Qkv, "attn.qkv", 3 * hidden, hidden, true);
  block.linear(Part::O, "attn.proj", hidden, hidden, true);
  block.prefix += "mlp.";
  block.gatedMlp(hidden, config.size("intermediate_size"), true);

  int64_t merge = config.sizeOr("spatial_merge_size", 2, maxPatch);
  int64_t width = hidden * merge * merge;
  Scope merger{model, Block::VisionEnds, "visual.merger."};
  merger.norm(Part::Other, "ln_q", hidden);
  merger.linear(Part::Up, "mlp.0", width, width, true);
  merger.linear(Part::Down, "mlp.2", config.size("out_hidden_size"), width,
                true);
}

} // namespace

void describeQwenVl(const Config &config, Model &model) {
  Config text =
      config.has("text_config") ? config.section("text_config") : config;
  Decoder decoder(text, model);
  decoder.addAttention({.qkvBias = true});
  decoder.addMlp(decoder.allLayers());
  addHead(config, model,
          config.flag("tie_word_embeddings", false) ||
              text.flag("tie_word_embeddings", false));
  addVisionTower(config.section("vision_config"), model);
  model.renames = {{"visual.", "model.visual."},
                   {"model.", "model.language_model."}};
}

} // namespace reshard::importer
