#include "tools/compiler/Report.h"

#include "dialect/Keywords.h"
#include "dialect/Quantities.h"
#include "passes/Compiler.h"
#include "passes/check/Checker.h"
#include "passes/check/HostBuffers.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Mesh.h"
#include "runtime/plan/Pipelining.h"
#include "tools/compiler/Replayed.h"

#include "llvm/Support/FormatVariadic.h"

#include <iomanip>

namespace json = llvm::json;

namespace reshard::cli {
namespace {

std::vector<ScheduledTensor> scheduledTensors(const Plan &plan) {
  std::map<std::pair<size_t, std::string_view>, int64_t> sizes;
  for (size_t phase = 0; phase < plan.phases.size(); ++phase) {
    for (const Stream &stream : plan.phases[phase].streams) {
      for (const Move &move : stream.moves) {
        const Buffer &buffer =
            plan.layouts.bufferOf(plan.layouts.pieces[move.target]);
        int64_t &bytes = sizes[{phase, buffer.name}];
        bytes = std::max(bytes, buffer.elements() * byteWidth(buffer.dtype));
      }
    }
  }
  std::vector<ScheduledTensor> tensors;
  tensors.reserve(sizes.size());
  for (auto [key, bytes] : sizes)
    tensors.push_back({std::string(key.second), bytes, key.first});
  std::ranges::stable_sort(tensors, {}, [](const ScheduledTensor &tensor) {
    return std::pair(tensor.phase, -tensor.bytes);
  });
  return tensors;
}

std::optional<double> simulateBlocking(const Plan &plan, bool gather) {
  try {
    return simulateRun(
        compileUnchecked(plan.layouts, {.staging = plan.stagingLimit,
                                        .cluster = plan.cluster,
                                        .gather = gather}));
  } catch (const Error &) {
    return std::nullopt;
  }
}

int64_t mostHostBytes(const Plan &plan, const Mesh &side) {
  std::vector<int64_t> byRank = hostBufferBytes(plan);
  int64_t most = 0;
  for (Rank rank : side.ranks)
    most = std::max(most, byRank[rank]);
  return most;
}

std::string ratio(double value, double reference) {
  return concat(std::fixed, std::setprecision(2),
                reference > 0 ? value / reference : 1.0, "x");
}

std::string counted(size_t count, const char *noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string joined(std::span<const Action> actions) {
  std::string text;
  for (Action action : actions)
    text += concat(text.empty() ? "" : ", ", describe(action));
  return text;
}

class TextWriter {
public:
  explicit TextWriter(const Report &report)
      : report(report), plan(report.plan) {}

  std::string write() {
    const Layouts &layouts = plan.layouts;
    out << layouts.model << ": " << layouts.train.label << " -> "
        << layouts.rollout.label << ", " << counted(layouts.worldSize, "rank")
        << " on " << plan.cluster.name
        << (plan.cluster.chosen ? "" : " (assumed)") << "\n\n";
    if (!layouts.replicas.empty())
      row("Engines") << "only replicas " << formatRanks(layouts.replicas)
                     << "\n";
    writeMemory();
    writeTime();
    writeTraffic();
    writeReplayed("Replayed", BufferUse::Replay);
    writeReplayed("By loader", BufferUse::Loader);
    writeOrder();
    return out.str();
  }

private:
  std::ostream &row(const char *label) {
    return out << std::left << std::setw(12) << label;
  }

  void writeMemory() {
    row("Fits") << (report.fits() ? "yes" : "NO") << ", with "
                << formatBytes(report.deviceLimit()) << " a rank and "
                << formatBytes(report.hostLimit()) << " a host\n";
    row("  device") << describe(report.memory) << "\n";
    row("  proved") << (plan.memory.device
                            ? concat("for ", keywordOf(*plan.memory.device))
                            : "for no stated device")
                    << "\n";
    row("  pinned") << formatBytes(report.memory.pinnedPerRank) << " a rank, "
                    << formatBytes(report.memory.pinnedPerHost) << " a host\n";
    if (plan.mode != SyncMode::Blocking)
      row("  buffers") << formatBytes(mostHostBytes(plan, plan.layouts.train))
                       << " on a trainer's rank, "
                       << formatBytes(mostHostBytes(plan, plan.layouts.rollout))
                       << " on an engine's\n";
    if (report.memory.pinnedPerHost > report.hostLimit() &&
        plan.mode != SyncMode::Blocking)
      row("  instead") << waysToPinLess(plan, report.hostLimit()).substr(2)
                       << "\n";
    row("  staging") << formatBytes(report.peakStaging()) << " of "
                     << formatBytes(plan.stagingLimit) << "\n";
  }

  void writeTime() {
    const Simulation &simulation = report.simulation;
    row("Time") << formatSeconds(simulation.seconds) << " (simulated)"
                << (plan.mode == SyncMode::Delta ? ", if all has changed" : "")
                << "\n";
    if (plan.mode != SyncMode::Blocking)
      row("  stalls") << "the trainer "
                      << formatSeconds(simulation.trainerStallSeconds)
                      << " in start, an engine "
                      << formatSeconds(simulation.enginePauseSeconds)
                      << " in commit\n";
    if (report.blockingSeconds)
      row("  blocking") << formatSeconds(*report.blockingSeconds)
                        << ", for which both sides would stall\n";
    row("  bound") << formatSeconds(report.bound.seconds) << ", "
                   << report.bound.cut << "; the plan takes "
                   << ratio(simulation.seconds, report.bound.seconds) << "\n";
    if (report.gatherSeconds)
      row("  gather") << formatSeconds(*report.gatherSeconds) << ", "
                      << ratio(*report.gatherSeconds, simulation.seconds)
                      << " this plan\n";
    if (simulation.splitSeconds != simulation.seconds)
      row("  split") << formatSeconds(simulation.splitSeconds)
                     << " with two processes on each GPU\n";
    row("Bottleneck") << resourceName(simulation.bottleneck.resource)
                      << " of rank " << simulation.bottleneck.rank << "\n";
    if (plan.memory.exit.size() == 1)
      return;
    row("Way in") << formatSeconds(simulation.enterSeconds) << ": "
                  << joined(plan.memory.enter) << "\n";
    row("  bound") << formatSeconds(report.enterBound) << "; the way in takes "
                   << ratio(simulation.enterSeconds, report.enterBound) << "\n";
    row("Way back") << formatSeconds(simulation.exitSeconds) << ": "
                    << joined(plan.memory.exit) << "\n";
  }

  void writeTraffic() {
    const Traffic &traffic = report.traffic;
    row("Moved") << formatBytes(traffic.bytesMoved) << ", "
                 << ratio(static_cast<double>(traffic.bytesMoved),
                          static_cast<double>(report.bound.bytes))
                 << " the least; " << formatBytes(traffic.bytesBetweenHosts)
                 << " between hosts\n";
    row("Schedule") << counted(report.rounds,
                               isPipelined(plan) ? "pipelined round" : "round")
                    << " in " << counted(plan.phases.size(), "phase") << ", "
                    << counted(plan.groups.size(), "collective group")
                    << ", at most " << counted(traffic.mostPeers, "peer")
                    << " a rank\n";
  }

  void writeReplayed(const char *label, BufferUse use) {
    for (const std::string &line : ReplayedTensors(plan.layouts, use).lines())
      row(std::exchange(label, "")) << line << "\n";
  }

  void writeOrder() {
    constexpr size_t shown = 5;
    const std::vector<ScheduledTensor> &tensors = report.tensors;
    for (size_t i = 0; i < std::min(shown, tensors.size()); ++i)
      row(i == 0 ? "First" : "")
          << std::setw(10) << formatBytes(tensors[i].bytes) << tensors[i].name
          << "\n";
  }

  const Report &report;
  const Plan &plan;
  std::ostringstream out;
};

json::Array actionsAsJson(std::span<const Action> actions) {
  json::Array list;
  for (Action action : actions)
    list.push_back(describe(action));
  return list;
}

json::Array phasesAsJson(const Report &report) {
  json::Array phases;
  for (size_t index = 0; index < report.plan.phases.size(); ++index) {
    const Phase &phase = report.plan.phases[index];
    json::Array tensors;
    for (const ScheduledTensor &tensor : report.tensors)
      if (tensor.phase == index)
        tensors.push_back(json::Object{{"name", jsonText(tensor.name)},
                                       {"bytes", tensor.bytes}});
    int64_t sends = 0;
    std::map<CollectiveKind, int64_t> collectives;
    for (const Step &step : phase.steps) {
      sends += std::ssize(step.sends) + std::ssize(step.forwards);
      for (const Collective &collective : step.collectives)
        ++collectives[collective.kind];
    }
    phases.push_back(
        json::Object{{"rounds", phase.rounds},
                     {"pipelined", phase.pipelined},
                     {"sends", sends},
                     {"broadcasts", collectives[CollectiveKind::Broadcast]},
                     {"all_gathers", collectives[CollectiveKind::AllGather]},
                     {"start_seconds", report.simulation.phases[index].start},
                     {"end_seconds", report.simulation.phases[index].end},
                     {"tensors", std::move(tensors)}});
  }
  return phases;
}

} // namespace

Report::Report(const Plan &plan) : plan(plan) {
  checkPlan(plan);
  traffic = measureTraffic(plan);
  bound = lowerBound(plan.layouts, plan.cluster);
  MemoryModel model(plan);
  enterBound = enterLowerBound(plan, model, bound);
  simulation = simulate(plan);
  memory = model.peaks(plan.memory.enter);
  tensors = scheduledTensors(plan);
  for (const Phase &phase : plan.phases)
    rounds += ticksOf(phase);
  if (plan.mode == SyncMode::Blocking)
    gatherSeconds = simulateBlocking(plan, /*gather=*/true);
  else
    blockingSeconds = simulateBlocking(plan, /*gather=*/false);
}

std::string describe(Action action) {
  constexpr std::array<std::string_view, 9> verbs{
      "offload",
      "release",
      "reload",
      "rebuild",
      "wake weights",
      "transfer",
      "transfer while offloading weights",
      "wake cache",
      "sleep"};
  std::string text(verbs[static_cast<size_t>(action.kind)]);
  if (action.kind <= ActionKind::Rebuild)
    text += concat(" ", stateKindName(action.state));
  return action.stays > 0 ? concat(text, " but ", formatBytes(action.stays))
                          : text;
}

std::string reportAsText(const Report &report) {
  return TextWriter(report).write();
}

json::Value jsonText(std::string_view text) {
  return json::isUTF8(text) ? std::string(text) : json::fixUTF8(text);
}

std::string printJson(const json::Value &value) {
  return llvm::formatv("{0:2}\n", value);
}

json::Object reportAsJson(const Report &report) {
  const Plan &plan = report.plan;
  json::Object parts;
  for (int use = 0; use < numMemoryUses; ++use)
    parts[std::string(memoryUseName(static_cast<MemoryUse>(use)))] =
        report.memory.device.device[use];
  bool background = plan.mode != SyncMode::Blocking;
  const Simulation &simulation = report.simulation;
  return json::Object{
      {"model", jsonText(plan.layouts.model)},
      {"train", jsonText(plan.layouts.train.label)},
      {"rollout", jsonText(plan.layouts.rollout.label)},
      {"train_ranks", plan.layouts.train.ranks},
      {"rollout_ranks", plan.layouts.rollout.ranks},
      {"served_ranks", servedRanks(plan.layouts)},
      {"cluster", jsonText(plan.cluster.name)},
      {"device", plan.memory.device ? jsonText(keywordOf(*plan.memory.device))
                                    : json::Value(nullptr)},
      {"ranks", plan.layouts.worldSize},
      {"bytes_moved", report.traffic.bytesMoved},
      {"bytes_between_hosts", report.traffic.bytesBetweenHosts},
      {"bytes_lower_bound", report.bound.bytes},
      {"most_peers", report.traffic.mostPeers},
      {"groups", plan.groups.size()},
      {"rounds", report.rounds},
      {"fits", report.fits()},
      {"peak_staging_bytes", report.peakStaging()},
      {"peak_device_bytes", report.memory.device.total()},
      {"peak_device_rank", report.memory.rank},
      {"peak_device_moment", report.memory.device.moment},
      {"peak_device_parts", std::move(parts)},
      {"rollout_device_bytes", report.memory.besideCache},
      {"peak_host_bytes", report.memory.pinnedPerRank},
      {"peak_bytes_per_host", report.memory.pinnedPerHost},
      {"estimated_seconds", report.simulation.seconds},
      {"split_seconds", report.simulation.splitSeconds},
      {"pipelined", isPipelined(plan)},
      {"background", background},
      {"delta", plan.mode == SyncMode::Delta},
      {"trainer_host_buffer_bytes", mostHostBytes(plan, plan.layouts.train)},
      {"engine_host_buffer_bytes", mostHostBytes(plan, plan.layouts.rollout)},
      {"trainer_stall_seconds",
       background ? simulation.trainerStallSeconds : simulation.seconds},
      {"engine_pause_seconds",
       background ? simulation.enginePauseSeconds : simulation.seconds},
      {"blocking_seconds", report.blockingSeconds},
      {"enter_lower_bound_seconds", report.enterBound},
      {"enter_seconds", report.simulation.enterSeconds},
      {"exit_seconds", report.simulation.exitSeconds},
      {"lower_bound_seconds", report.bound.seconds},
      {"lower_bound_cut", report.bound.cut},
      {"gather_seconds", report.gatherSeconds},
      {"bottleneck",
       jsonText(resourceName(report.simulation.bottleneck.resource))},
      {"replayed", ReplayedTensors(plan.layouts, BufferUse::Replay).json()},
      {"by_loader", ReplayedTensors(plan.layouts, BufferUse::Loader).json()},
      {"enter", actionsAsJson(plan.memory.enter)},
      {"exit", actionsAsJson(plan.memory.exit)},
      {"phases", phasesAsJson(report)}};
}

} // namespace reshard::cli
