#include "dialect/import/Import.h"

#include "dialect/import/frameworks/Frameworks.h"
#include "runtime/plan/Files.h"
#include "runtime/plan/Validate.h"

namespace reshard {
namespace importer {
namespace {

struct Framework {
  std::string_view name;
  /// Besides those that every layout has.
  std::string_view keys;
  Mesh (*place)(const Job &);
};

constexpr Framework frameworks[] = {
    {"fsdp2", "dp tp experts lora lora_alpha lora_targets lora_dtype",
     placeFsdp2},
    {"hf", "experts lora lora_alpha lora_targets lora_dtype", placeHf},
    {"megatron",
     "tp pp dp cp vpp ep etp first last layers spec vocab experts source "
     "bucket "
     "lora lora_alpha lora_targets lora_dtype lora_style",
     placeMegatron},
    {"paddle", "tp pp dp sharding sep vpp fuse names", placePaddle},
    {"sglang", "tp pp dp ep layers dense_tp shared_tp quant", placeSglang},
    {"vllm", "tp pp dp ep layers quant experts expert_placement ends",
     placeVllm},
};

const Framework &frameworkOf(const Spec &spec) {
  std::vector<std::string_view> known;
  for (const Framework &framework : frameworks) {
    if (framework.name == spec.name())
      return framework;
    known.push_back(framework.name);
  }
  refuse("there is no layout named ", quote(spec.name()), "; expected ",
         listOf(known), ", as in vllm:tp=2, or file:PATH");
}

/// Lays out one side by a framework's rules.
struct Preset {
  const Model &model;
  Spec spec;
  Side side;
  Rank firstRank;
  int64_t work = 0;

  Mesh place(Layouts &layouts) {
    const Framework &framework = frameworkOf(spec);
    spec.allowOnly(concat(framework.keys, " replicas dtype order ranks"));
    Builder builder(layouts, side, work);
    Mesh mesh = framework.place(
        {model, spec, builder, spec.dtype("dtype", model.dtype), firstRank});
    builder.finish();
    return mesh;
  }

  bool works() {
    Layouts scratch{.tensors = model.tensors};
    try {
      place(scratch);
      return true;
    } catch (const Error &) {
      return false;
    }
  }

  /// No value above this is worth trying.
  int64_t largestValue(std::string_view key) const {
    if (key == "ep")
      return std::max<int64_t>(model.experts, 1);
    if (key == "tp" || key == "etp" || key == "dp")
      return model.attention.heads * (key == "tp" ? spec.size("dp") : 1);
    return model.layers;
  }

  /// The values nearest to `refused` with which the layout imports.
  std::vector<int64_t> workingValues(std::string_view key, int64_t refused) {
    constexpr size_t wanted = 4;
    int64_t largest = std::min<int64_t>(largestValue(key), 1024);
    refused = std::min(refused, largest);
    std::vector<int64_t> values;
    for (int64_t distance = 0; distance < largest; ++distance)
      for (int64_t value : {refused - distance - 1, refused + distance}) {
        if (value < 1 || value > largest || values.size() == wanted)
          continue;
        spec.set(key, value);
        if (works())
          values.push_back(value);
      }
    std::ranges::sort(values);
    return values;
  }

  /// Other keys may pin the refused one, so they go until some value works.
  std::string advice(std::string_view key) {
    int64_t refused = spec.size(key);
    std::vector<int64_t> values = workingValues(key, refused);
    std::vector<std::string_view> dropped;
    for (std::string_view other :
         {"ranks", "ep", "etp", "vocab", "vpp", "first", "last", "layers",
          "dense_tp", "shared_tp", "dp", "quant", "pp", "tp"}) {
      if (!values.empty() || other == key || !spec.has(other))
        continue;
      spec.erase(other);
      dropped.push_back(other);
      values = workingValues(key, refused);
    }
    if (values.empty())
      return "";
    return concat("; try ", listOf(values), dropped.empty() ? "" : ", without ",
                  listOf(dropped, "and"));
  }
};

Mesh importPreset(Preset preset, Layouts &layouts) {
  try {
    return preset.place(layouts);
  } catch (const BadSize &error) {
    refuse(error.what(), preset.advice(error.key));
  }
}

constexpr std::string_view filePrefix = "file:";

bool hasOnlyFiles(const ImportRequest &request) {
  return request.train.starts_with(filePrefix) &&
         request.rollout.starts_with(filePrefix);
}

Model modelOf(const ImportRequest &request) {
  if (hasOnlyFiles(request) &&
      (request.config.empty() || !hasPreset(request.config)))
    return {};
  if (request.config.empty())
    refuse("the config is empty; expected a model's config.json, which only "
           "two saved layouts can do without");
  return readModel(request.config);
}

Mesh placeSide(const ImportRequest &request, const Model &model, Side side,
               const std::string &text, Layouts &layouts) {
  bool separate = request.placement == Placement::Separate;
  Rank firstRank = separate ? layouts.worldSize : 0;
  if (!text.starts_with(filePrefix)) {
    Spec spec(text);
    Mesh mesh = importPreset({model, spec, side, firstRank}, layouts);
    mesh.label = spec.label();
    return mesh;
  }
  int64_t work = 0;
  Builder builder(layouts, side, work);
  Mesh mesh =
      placeFile(readFile(text.substr(filePrefix.size())), model, builder,
                side == Side::Train && hasOnlyFiles(request),
                separate && side == Side::Rollout ? std::optional(firstRank)
                                                  : std::nullopt);
  builder.finish();
  return mesh;
}

Mesh importSide(const ImportRequest &request, const Model &model, Side side,
                Layouts &layouts) {
  const std::string &text =
      side == Side::Train ? request.train : request.rollout;
  try {
    Mesh mesh = placeSide(request, model, side, text, layouts);
    layouts.worldSize =
        std::max(layouts.worldSize, std::ranges::max(mesh.ranks) + 1);
    return mesh;
  } catch (const Error &error) {
    refuse(sideName(side), " layout ", quote(text), ": ", error.what());
  }
}

} // namespace
} // namespace importer

Layouts importLayouts(const ImportRequest &request) {
  importer::Model model = importer::modelOf(request);
  Layouts layouts{.model = model.type.empty() ? "model" : model.type,
                  .tensors = model.tensors};
  layouts.train = importer::importSide(request, model, Side::Train, layouts);
  layouts.rollout =
      importer::importSide(request, model, Side::Rollout, layouts);
  if (request.placement == Placement::Separate)
    for (Rank rank : layouts.rollout.ranks)
      if (std::ranges::count(layouts.train.ranks, rank) != 0)
        refuse("placement is separate, but both layouts have rank ", rank,
               "; change their `ranks`, or use placement colocated");
  validate(layouts);
  return layouts;
}

} // namespace reshard
