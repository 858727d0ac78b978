#include "dialect/import/Import.h"

#include "dialect/import/frameworks/Frameworks.h"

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
    {"megatron", "tp pp dp cp vpp ep etp first last spec vocab experts",
     placeMegatron},
    {"sglang", "tp pp dp ep quant", placeSglang},
    {"vllm", "tp pp dp ep quant experts", placeVllm},
};

const Framework &frameworkOf(const Spec &spec) {
  std::vector<std::string_view> known;
  for (const Framework &framework : frameworks) {
    if (framework.name == spec.name())
      return framework;
    known.push_back(framework.name);
  }
  refuse("there is no layout named ", quote(spec.name()), "; expected ",
         listOf(known), ", as in vllm:tp=2");
}

Mesh placePreset(const Model &model, const Spec &spec, Side side,
                 Rank firstRank, Layouts &layouts) {
  const Framework &framework = frameworkOf(spec);
  spec.allowOnly(concat(framework.keys, " replicas dtype order ranks"));
  Builder builder(layouts, side);
  Mesh mesh = framework.place(
      {model, spec, builder, spec.dtype("dtype", model.dtype), firstRank});
  builder.finish();
  return mesh;
}

/// The values nearest to the refused one with which the layout imports.
std::vector<int64_t> workingValues(const Model &model, Spec spec, Side side,
                                   Rank firstRank, std::string_view key) {
  constexpr int64_t largest = 1024;
  constexpr size_t wanted = 4;
  int64_t refused = std::min(spec.size(key), largest + 1);
  std::vector<int64_t> values;
  for (int64_t distance = 0; distance <= largest; ++distance)
    for (int64_t value : {refused - distance - 1, refused + distance}) {
      if (value < 1 || value > largest || values.size() == wanted)
        continue;
      spec.set(key, value);
      Layouts scratch{.tensors = model.tensors};
      try {
        placePreset(model, spec, side, firstRank, scratch);
        values.push_back(value);
      } catch (const Error &) {
        continue;
      }
    }
  std::ranges::sort(values);
  return values;
}

std::string advice(const Model &model, Spec spec, Side side, Rank firstRank,
                   std::string_view key) {
  // Other keys may pin the refused one, so drop them until something works.
  std::vector<std::string_view> dropped;
  for (std::string_view other : {"", "ranks", "ep", "etp", "vocab", "vpp",
                                 "first", "last", "dp", "quant", "pp", "tp"}) {
    if (!other.empty()) {
      if (other == key || !spec.has(other))
        continue;
      spec.erase(other);
      dropped.push_back(other);
    }
    std::vector<int64_t> values =
        workingValues(model, spec, side, firstRank, key);
    if (!values.empty())
      return concat("; try ", listOf(values),
                    dropped.empty() ? "" : ", without ",
                    listOf(dropped, "and"));
  }
  return "";
}

Mesh importPreset(const Model &model, std::string_view text, Side side,
                  Rank firstRank, Layouts &layouts) {
  Spec spec(text);
  try {
    return placePreset(model, spec, side, firstRank, layouts);
  } catch (const BadSize &error) {
    refuse(error.what(), advice(model, spec, side, firstRank, error.key));
  }
}

Mesh importSide(const Model &model, const std::string &text, Side side,
                Rank firstRank, Layouts &layouts) {
  try {
    Mesh mesh = importPreset(model, text, side, firstRank, layouts);
    mesh.label = text;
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
  importer::Model model = importer::readModel(request.config);
  Layouts layouts{.model = request.modelName, .tensors = model.tensors};
  layouts.train =
      importer::importSide(model, request.train, Side::Train, 0, layouts);
  Rank firstRank =
      request.placement == Placement::Separate ? layouts.worldSize : 0;
  layouts.rollout = importer::importSide(model, request.rollout, Side::Rollout,
                                         firstRank, layouts);
  return layouts;
}

} // namespace reshard
