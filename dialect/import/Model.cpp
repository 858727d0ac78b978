#include "dialect/import/Model.h"

#include "dialect/import/Text.h"
#include "dialect/import/models/Architectures.h"
#include "runtime/plan/Validate.h"

namespace reshard::importer {
namespace {

struct Architecture {
  std::string_view type;
  /// How the names of its classes start, for a config with no `model_type`.
  std::string_view classPrefix;
  void (*describe)(const Config &, Model &);
};

constexpr Architecture architectures[] = {
    {"deepseek_v3", "DeepseekV3For", describeDeepSeek},
    {"gpt2", "GPT2", describeGpt2},
    {"kimi_k2", "KimiK2For", describeDeepSeek},
    {"llama", "LlamaFor", describeLlama},
    {"mistral", "MistralFor", describeMistral},
    {"mixtral", "MixtralFor", describeMixtral},
    {"qwen2", "Qwen2For", describeQwen2},
    {"qwen2_5_vl", "Qwen2_5_VLFor", describeQwenVl},
    {"qwen3", "Qwen3For", describeQwen3},
    {"qwen3_moe", "Qwen3MoeFor", describeQwen3Moe},
};

std::string architectureName(const Config &config) {
  std::vector<std::string> classes = config.texts("architectures");
  return config.has("model_type") || classes.empty() ? config.text("model_type")
                                                     : classes.front();
}

const Architecture *findArchitecture(const std::string &name) {
  for (const Architecture &architecture : architectures)
    if (name == architecture.type || name.starts_with(architecture.classPrefix))
      return &architecture;
  return nullptr;
}

const Architecture &architectureOf(const Config &config) {
  std::string name = architectureName(config);
  if (const Architecture *architecture = findArchitecture(name))
    return *architecture;
  std::vector<std::string_view> known;
  for (const Architecture &architecture : architectures)
    known.push_back(architecture.type);
  refuse("config: there is no preset for the architecture ", quote(name),
         "; expected ", listOf(known),
         ". For any other, read the layouts from the live models with "
         "reshard.connect, or reshard.layout_of and reshard.trace_layout");
}

DType dtypeOf(const Config &config) {
  std::string_view key = config.spelling({"dtype", "torch_dtype"});
  if (!config.has(key))
    return config.has("text_config") ? dtypeOf(config.section("text_config"))
                                     : DType::F32;
  std::optional<DType> dtype = parseDType(config.text(key));
  if (!dtype || !isCastable(*dtype))
    config.reject(key, "float32, bfloat16 or float16");
  return *dtype;
}

} // namespace

bool Param::isProjection() const {
  return inDecoderLayer() && !isBias() &&
         (parallelAxis() || part == Part::QDown || part == Part::KvDown);
}

std::optional<Axis> Param::parallelAxis() const {
  switch (part) {
  case Part::Embedding:
  case Part::Head:
  case Part::Q:
  case Part::K:
  case Part::V:
  case Part::Qkv:
  case Part::QUp:
  case Part::KvUp:
  case Part::Gate:
  case Part::Up:
    return Rows;
  case Part::O:
  case Part::Down:
    return isBias() ? std::nullopt : std::optional(Cols);
  default:
    return std::nullopt;
  }
}

void Model::add(Param param, std::vector<int64_t> shape,
                const std::vector<Range> &in) {
  if (in.empty())
    return;
  param.tensor = static_cast<Id>(tensors.size());
  if (param.transposed)
    std::ranges::reverse(shape);
  tensors.push_back({param.name(), std::move(shape), in,
                     param.block == Block::Experts ? experts : 1});
  validate(tensors.back());
  params.push_back(std::move(param));
}

const Param *Model::find(Block block, Part part, std::string_view leaf) const {
  for (const Param &param : params)
    if (param.block == block && param.part == part && param.leaf == leaf)
      return &param;
  return nullptr;
}

bool Model::isTied() const {
  const Param *head = find(Block::Output, Part::Head);
  return head && head->tensor == find(Block::Input, Part::Embedding)->tensor;
}

std::optional<Config> Model::quantizationConfig() const {
  constexpr std::string_view key = "quantization_config";
  if (!config)
    return std::nullopt;
  Config owner = !config->has(key) && config->has("text_config")
                     ? config->section("text_config")
                     : *config;
  return owner.has(key) ? std::optional(owner.section(key)) : std::nullopt;
}

std::string Model::liveName(const std::string &name) const {
  for (const auto &[from, to] : renames)
    if (name.find(from) != std::string::npos)
      return replaced(name, from, to);
  return name;
}

std::string Model::stackedName(const Param &param) const {
  std::string name = liveName(param.module);
  name.resize(name.find(expertPlaceholder));
  return name + (param.part == Part::Down ? "down_proj" : "gate_up_proj");
}

Projections Model::projections(const Param &param) const {
  Shard first = view(param);
  if (param.part == Part::Qkv)
    return {first.chunk(Rows, 3, 0), first.chunk(Rows, 3, 1),
            first.chunk(Rows, 3, 2)};
  return {first, view(*sibling(param, Part::K)),
          view(*sibling(param, Part::V))};
}

bool hasPreset(std::string_view text) {
  return findArchitecture(architectureName(Config::parse(text, "config"))) !=
         nullptr;
}

Model readModel(std::string_view text) {
  Config config = Config::parse(text, "config");
  const Architecture &architecture = architectureOf(config);
  Model model;
  model.type = architecture.type;
  model.config = config;
  model.dtype = dtypeOf(config);
  architecture.describe(config, model);
  return model;
}

} // namespace reshard::importer
