#include "dialect/import/frameworks/Quantization.h"

#include "dialect/import/Spellings.h"

namespace reshard::importer {
namespace {

Quantization perBlock(ScaleType scale = ScaleType::Float32) {
  return {{.scale = scale}, "_scale_inv"};
}

Quantization perChannel() {
  return {usualEncoding(1, wholeEdge, ScaleType::Float32), "_scale"};
}

Quantization microscaled(std::string suffix) {
  return {usualEncoding(1, 32, ScaleType::E8M0), std::move(suffix)};
}

std::string textOr(const Config &config, std::string_view key,
                   std::string_view fallback = "") {
  return config.has(key) ? config.text(key) : std::string(fallback);
}

Encoding blocksIn(const Config &config, std::string_view key, ScaleType scale) {
  std::vector<int64_t> edges = config.integers(key, 1, wholeEdge);
  if (edges.size() != 2)
    config.reject(key, "the rows and the columns of a block");
  return usualEncoding(edges[0], edges[1], scale);
}

Quantization readFp8(const Config &config) {
  if (textOr(config, "fmt", "e4m3") != "e4m3")
    config.reject("fmt", "e4m3");
  // Scales of either kind have the same name, shape and type.
  std::string format =
      respell(Vocabulary::Value, textOr(config, "scale_fmt", "float"));
  if (format != "ue8m0" && format != "float32")
    config.reject("scale_fmt", "float or ue8m0");
  Quantization result =
      perBlock(format == "ue8m0" ? ScaleType::PowerOfTwo : ScaleType::Float32);
  if (config.has("weight_block_size"))
    result.encoding =
        blocksIn(config, "weight_block_size", result.encoding.scale);
  return result;
}

/// One of compressed-tensors' `weights` entries.
std::optional<Quantization> readScheme(const Config &weights) {
  if (weights.sizeOr("num_bits", 8) != 8 || textOr(weights, "type") != "float")
    return std::nullopt;
  std::string strategy = textOr(weights, "strategy");
  if (strategy == "channel")
    return perChannel();
  if (strategy == "block")
    return Quantization{
        blocksIn(weights, "block_structure", ScaleType::Float32), "_scale"};
  if (strategy == "group" && weights.sizeOr("group_size", 1) == 32)
    return microscaled("_scale");
  return std::nullopt;
}

/// What a `quantization_config` states.
struct Statement {
  /// For messages.
  std::string method;
  /// Nothing unless it is one FP8 encoding for all projections.
  std::optional<Quantization> quantization;
};

Statement readGroups(const Config &groups) {
  Statement stated{"compressed-tensors"};
  bool agree = true;
  for (const std::string &key : groups.keys()) {
    Config group = groups.section(key);
    if (!group.has("weights"))
      continue;
    Config weights = group.section("weights");
    if (weights.sizeOr("num_bits", 8) == 4)
      return {
          concat("compressed-tensors' ", textOr(weights, "type", "int"), 4)};
    std::optional<Quantization> own = readScheme(weights);
    agree &= own && (!stated.quantization ||
                     own->encoding == stated.quantization->encoding);
    stated.quantization = own;
  }
  return agree ? stated : Statement{stated.method};
}

/// SGLang takes its own MXFP8 for block FP8 with another block.
Quantization ownMxfp8(const Job &job) {
  return microscaled(job.spec.name() == "sglang" ? "_scale_inv" : "_scale");
}

Statement readStatement(const Config &config, const Job &job) {
  std::string method = textOr(config, "quant_method");
  if (method == "compressed-tensors" && config.has("config_groups"))
    return readGroups(config.section("config_groups"));
  if (method.starts_with("modelopt"))
    method = textOr(config, "quant_algo", method);
  if (method == "fp8")
    return {method, readFp8(config)};
  if (method == "fbgemm_fp8")
    return {method, perChannel()};
  if (method == "mxfp8" || method == "MXFP8")
    return {method, ownMxfp8(job)};
  return {config.flag("load_in_4bit", false) ? "4-bit " + method : method};
}

std::optional<Quantization> choose(std::string_view quant, const Job &job) {
  if (quant == "fp8_per_block")
    return perBlock();
  if (quant == "fp8_ue8m0")
    return perBlock(ScaleType::PowerOfTwo);
  if (quant == "fp8_per_channel")
    return perChannel();
  if (quant == "mxfp8")
    return ownMxfp8(job);
  std::optional<Config> config = job.model.quantizationConfig();
  Statement stated = config ? readStatement(*config, job) : Statement{};
  if (quant == "fp8")
    return stated.quantization.value_or(perBlock());
  if (!config)
    return std::nullopt;
  refuseSubByte(stated.method);
  if (stated.method == "fp8" && !config->has("weight_block_size"))
    refuse("the config has one FP8 scale for each tensor, which no preset has; "
           "run the engine with scales for each block or channel");
  if (!stated.quantization)
    refuse("no preset has the config's quantisation, ", quote(stated.method),
           "; run the engine in FP8 or unquantised, and say which with quant=");
  return stated.quantization;
}

} // namespace

std::optional<Quantization> quantizationOf(const Job &job) {
  refuseSubByte(job.spec.text("quant"));
  std::string_view quant =
      job.spec.choice("quant", {"none", "auto", "fp8", "fp8_per_block",
                                "fp8_ue8m0", "fp8_per_channel", "mxfp8"});
  if (quant == "none")
    return std::nullopt;
  if (job.builder.isTrain())
    refuse("quant=", quant,
           " is a key of the rollout side, as weights are never dequantised; "
           "leave it out here");
  return choose(quant, job);
}

} // namespace reshard::importer
