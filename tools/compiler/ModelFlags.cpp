#include "tools/compiler/ModelFlags.h"

#include "dialect/Clusters.h"
#include "dialect/import/Spellings.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Files.h"

#include "llvm/ADT/StringExtras.h"

namespace cl = llvm::cl;
namespace fs = std::filesystem;

namespace reshard::cli {
namespace {

/// Reads `none`, `all` or a list with commas.
template <typename Enum>
std::optional<std::vector<Enum>> parseList(const TextFlag &flag,
                                           const char *otherwise = "none") {
  if (!flag.given())
    return std::nullopt;
  std::vector<Enum> values;
  if (flag.word() == "all")
    for (std::string_view word : keywords<Enum>())
      values.push_back(*fromKeyword<Enum>(word));
  if (flag.word() == "none" || flag.word() == "all")
    return values;
  llvm::StringRef list = llvm::StringRef(flag).trim();
  list.consume_back(",");
  for (llvm::StringRef word : llvm::split(list, ',')) {
    std::optional<Enum> value =
        fromKeyword<Enum>(respell(Vocabulary::FlagValue, word.trim()));
    if (!value)
      refuse(flag.spelling(), " lists '", word.str(), "'; expected ", otherwise,
             ", or any of ", listOf(keywords<Enum>()), " with commas, or all");
    values.push_back(*value);
  }
  return values;
}

} // namespace

ModelFlags::ModelFlags(cl::SubCommand &command)
    : model(command, "MODEL", cl::Optional),
      train(command, "train", "layout", "The trainer's layout, as fsdp2:dp=8"),
      placement(command, "placement", "colocated|separate",
                "Whether the rollout shares the trainer's ranks (the default) "
                "or follows them"),
      staging(command, "staging", "size",
              "The most staging memory on a rank (default 256MiB)"),
      cluster(command, "cluster", "name|file", "The machines to plan for"),
      offload(command, "offload", "none|all|auto|kinds",
              "What leaves the device for rollout: any of "
              "grads,master,optimizer,weights"),
      rolloutMemory(command, "rollout-memory", "resident|engine|managed",
                    "Who owns the rollout's weights between rollouts"),
      kvCache(command, "kv-cache", "size", "The KV cache on each rollout rank"),
      reserve(command, "reserve", "size",
              "Memory on each rank for other models and activations"),
      device(command, "device", "cpu|cuda",
             "What the memory peaks are proved for (default: cuda with a "
             "cluster, and else what this machine has)"),
      deviceMemory(command, "device-memory", "size", "The limit for one rank"),
      hostMemory(command, "host-memory", "size",
                 "The limit on one host's pinned memory"),
      trainState(command, "train-state", "none|kinds",
                 "What the trainer has beside weights (default "
                 "grads,master,optimizer)"),
      strategy(command, "strategy", "overlap|gather",
               "Send only overlaps (the default), or gather whole tensors"),
      disable(command, "disable", "list",
              "Optimisations to turn off: any of "
              "balance,relay,collectives,merge,pipeline"),
      background(command, "background",
                 "Sync through host memory, while both sides work"),
      delta(command, "delta",
            "Send only what has changed; implies --background") {}

ImportRequest ModelFlags::request(const std::string &rollout) const {
  if (!train.given())
    throw UsageError("--train is missing; give a layout such as fsdp2:dp=8");
  constexpr std::string_view placements[] = {"colocated", "separate"};
  ImportRequest request{.train = train,
                        .rollout = rollout,
                        .placement = static_cast<Placement>(
                            placement.choice(placements).value_or(0))};
  if (model.empty()) {
    if (!request.train.starts_with("file:") && !rollout.starts_with("file:"))
      throw UsageError("MODEL is missing; give a config.json, its folder or a "
                       "hub id");
    return request;
  }
  std::error_code unknown;
  fs::path path = model.getValue();
  // The model's name is left to the config: with a path in it, the same input
  // in two folders would give different plans.
  request.config =
      readFile(fs::is_directory(path, unknown) ? path / "config.json" : path);
  if (request.config.empty())
    refuse(path.string(), " is empty; expected a model's config.json");
  return request;
}

CompileOptions ModelFlags::options(CompileOptions defaults) const {
  CompileOptions options = std::move(defaults);
  for (auto [option, given] :
       {std::pair(&options.staging, staging.bytes()),
        std::pair(&options.kvCache, kvCache.largeBytes()),
        std::pair(&options.reserve, reserve.largeBytes()),
        std::pair(&options.deviceMemory, deviceMemory.largeBytes()),
        std::pair(&options.hostMemory, hostMemory.largeBytes())})
    if (given)
      *option = given;
  options.trainState = parseList<StateKind>(trainState);
  options.disabled = parseList<Optimization>(disable);
  if (cluster.given())
    options.cluster = loadCluster(cluster);
  if (offload.given())
    options.autoOffload = offload.word() == "auto";
  if (offload.given() && !options.autoOffload)
    options.offload = parseList<StateKind>(offload, "none, auto");
  if (auto index = rolloutMemory.choice(keywords<RolloutMemory>()))
    options.rolloutMemory = static_cast<RolloutMemory>(*index);
  if (auto index = device.choice(keywords<TargetDevice>()))
    options.device = static_cast<TargetDevice>(*index);
  constexpr std::string_view strategies[] = {"overlap", "gather"};
  if (auto index = strategy.choice(strategies))
    options.gather = *index == 1;
  // Either may be given as false, to take it from a plan that has it.
  if (delta.getNumOccurrences() > 0 || background.getNumOccurrences() > 0) {
    bool stays =
        background.getNumOccurrences() == 0 &&
        options.mode.value_or(SyncMode::Blocking) != SyncMode::Blocking;
    options.mode = delta                 ? SyncMode::Delta
                   : background || stays ? SyncMode::Background
                                         : SyncMode::Blocking;
  }
  return options;
}

} // namespace reshard::cli
