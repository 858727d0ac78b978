#include "passes/cost/Simulator.h"

#include "passes/check/MemoryModel.h"
#include "passes/cost/Background.h"
#include "passes/cost/Copies.h"
#include "passes/cost/Wire.h"

namespace reshard {
namespace {

/// To wake a process that sleeps on shared memory. Assumed.
constexpr double wakeSeconds = 50e-6;
/// For a GPU to turn from one process to the other. Assumed.
constexpr double contextSwitchSeconds = 25e-6;
/// A host polls the store once in this time, for each host of the job.
constexpr double pollSecondsPerHost = 50e-6;

double barrierSecondsOf(const Plan &plan) {
  // In a background plan the trainer meets by itself, as does each engine.
  int64_t ranks = plan.mode == SyncMode::Blocking
                      ? plan.layouts.worldSize
                      : std::ssize(plan.layouts.train.ranks);
  int64_t hosts = ceilDiv(ranks, plan.cluster.ranksPerHost);
  if (hosts == 1)
    return wakeSeconds;
  return 2 * wakeSeconds + static_cast<double>(hosts) * pollSecondsPerHost;
}

/// The first and last ticks of a pipelined phase lack some of its steps.
Range lagsAt(const Phase &phase, int64_t tick) {
  return intersect(Range{tick - phase.rounds + 1, tick + 1},
                   Range{0, lagOf(phase) + 1});
}

/// By phase, and by the lags that a tick has.
using WireCosts = std::vector<std::map<Range, WireCost>>;

WireCosts costOfWire(const Plan &plan) {
  Links links(plan.cluster, plan.layouts.worldSize, isPipelined(plan));
  std::vector<Wire> wires;
  wires.reserve(plan.phases.size());
  for (const Phase &phase : plan.phases)
    wires.emplace_back(plan, phase, links);

  WireCosts costs(wires.size());
  for (size_t index = 0; index < wires.size(); ++index) {
    const Phase &phase = plan.phases[index];
    for (int64_t edge = 0; edge <= lagOf(phase); ++edge)
      for (int64_t tick : {edge, ticksOf(phase) - 1 - edge})
        if (Range lags = lagsAt(phase, tick); !costs[index].contains(lags))
          costs[index][lags] = wires[index].cost(lags);
  }
  return costs;
}

class Replay {
public:
  Replay(const Plan &plan, const WireCosts &wires, Circumstances circumstances)
      : plan(plan), wires(wires), circumstances(circumstances),
        drained(plan.slots) {
    run.phases.resize(plan.phases.size());
    run.barrierSeconds = hostFree = unpackFree = barrierSecondsOf(plan);
  }

  SimulatedRun finish() && {
    for (phase = 0; phase < plan.phases.size(); ++phase)
      if (!plan.phases[phase].background)
        addPhase(plan.phases[phase]);
    if (plan.mode != SyncMode::Blocking)
      addBackground();
    run.seconds = unpackFree + run.barrierSeconds;
    for (auto [resource, seconds] : totals)
      run.bottleneck.keepSlower({seconds, resource, longest[resource].rank});
    return std::move(run);
  }

private:
  void count(StageCost cost) {
    totals[cost.resource] += cost.seconds;
    longest[cost.resource].keepSlower(cost);
  }

  /// Returns when the work ends.
  double perform(SimulatedLane lane, double start, StageCost cost) {
    count(cost);
    if (cost.seconds > 0 && ticksDone < maxRecordedTicks)
      run.spans.push_back({lane, phase, tick, start, cost});
    return start + cost.seconds;
  }

  void addPhase(const Phase &current) {
    CopyCost copies = costOfCopies(plan, current, circumstances);
    if (current.waits)
      packFree = unpackFree;
    for (tick = 0; tick < ticksOf(current); ++tick, ++ticksDone) {
      const WireCost &wire = wires[phase].at(lagsAt(current, tick));
      double &slotFree = drained[ticksDone % drained.size()];
      packFree = std::max({packFree, slotFree, hostFree});
      if (tick == 0) {
        run.phases[phase].start = packFree;
        packFree = perform(SimulatedLane::Pack, packFree, copies.measure);
      }
      if (tick < current.rounds)
        packFree = perform(SimulatedLane::Pack, packFree, copies.pack);
      send(wire);
      slotFree = unpack(tick >= lagOf(current) ? copies.unpack : StageCost());
    }
    run.phases[phase].end = unpackFree;
  }

  /// All is packed before anything travels, and has arrived before anything is
  /// unpacked.
  void addBackground() {
    std::map<size_t, BackgroundCost> costs;
    for (phase = 0; phase < plan.phases.size(); ++phase)
      if (plan.phases[phase].background) {
        costs[phase] = costOfBackground(plan, plan.phases[phase]);
        run.phases[phase].start = unpackFree;
      }
    tick = 0;
    auto performAll = [&](SimulatedLane lane, StageCost BackgroundCost::*part) {
      for (const auto &[index, cost] : costs) {
        phase = index;
        run.phases[phase].end = unpackFree =
            perform(lane, unpackFree, cost.*part);
      }
    };
    performAll(SimulatedLane::Pack, &BackgroundCost::pack);
    run.trainerStallSeconds = unpackFree += run.barrierSeconds;
    performAll(SimulatedLane::Wire, &BackgroundCost::wire);
    double arrived = unpackFree;
    // An engine's ranks agree that they have a version, and on which.
    unpackFree += 2 * run.barrierSeconds;
    performAll(SimulatedLane::Unpack, &BackgroundCost::unpack);
    run.enginePauseSeconds = unpackFree + run.barrierSeconds - arrived;
  }

  /// The host enqueues ahead of the device, unless rounds are short.
  void send(const WireCost &wire) {
    double enqueuing =
        roundHostSeconds + static_cast<double>(wire.calls) * callHostSeconds;
    count({enqueuing, Resource::Host});
    hostFree += enqueuing;
    wireFree = std::max({wireFree, packFree, hostFree});
    for (StageCost turn : wire.turns)
      wireFree = perform(SimulatedLane::Wire, wireFree, turn);
  }

  double unpack(StageCost cost) {
    unpackFree = std::max(unpackFree, wireFree);
    if (!circumstances.split || cost.seconds == 0)
      return unpackFree = perform(SimulatedLane::Unpack, unpackFree, cost);
    // The trainer wakes the engine, which takes the GPU from it to unpack.
    unpackFree = perform(SimulatedLane::Unpack,
                         unpackFree + wakeSeconds + contextSwitchSeconds, cost);
    wireFree += 2 * contextSwitchSeconds + cost.seconds;
    return unpackFree + wakeSeconds;
  }

  const Plan &plan;
  const WireCosts &wires;
  Circumstances circumstances;
  SimulatedRun run;
  size_t phase = 0;
  int64_t tick = 0;
  int64_t ticksDone = 0;
  double hostFree = 0;
  double packFree = 0;
  double wireFree = 0;
  double unpackFree = 0;
  /// When each of the last ticks had been unpacked.
  std::vector<double> drained;
  std::map<Resource, double> totals;
  std::map<Resource, StageCost> longest;
};

/// Follows the way in. Copies to the host queue on each rank's PCIe link.
class SwitchTimer {
public:
  SwitchTimer(const Plan &plan, const WireCosts &wires, Simulation &simulation)
      : plan(plan), wires(wires), simulation(simulation), model(plan) {}

  void run() {
    std::span<const Action> enter = plan.memory.enter;
    // The processes meet at both ends, and before the engine wakes anything
    // into memory that the trainer has just left.
    now = simulation.barrierSeconds;
    bool trainerAhead = false;
    startCopies(enter);
    for (size_t index = 0; index < enter.size(); ++index) {
      Action action = enter[index];
      if (action.kind == ActionKind::Offload) {
        now = std::max(now, copiesEnd);
        weightsOnHost |= action.state == StateKind::Weights;
      } else if (action.transfers()) {
        startCopies(enter.subspan(index + 1));
        now += transferSeconds(action);
      } else if (action.kind != ActionKind::Release &&
                 (trainerAhead || offloadsLater(enter.subspan(index)))) {
        now += simulation.barrierSeconds;
      }
      trainerAhead = action.kind == ActionKind::Offload ||
                     action.kind == ActionKind::Release;
      simulation.actionEnds.push_back(now);
    }
    simulation.enterSeconds = now + simulation.barrierSeconds;
    for (Action action : enter)
      if (action.kind == ActionKind::Offload ||
          action.kind == ActionKind::TransferAndOffload)
        simulation.exitSeconds += copySeconds({&action, 1});
  }

private:
  /// The trainer may choose to do such an offload before a wake.
  static bool offloadsLater(std::span<const Action> actions) {
    return std::ranges::any_of(actions, [](Action action) {
      return action.kind == ActionKind::Offload &&
             action.state != StateKind::Weights;
    });
  }

  double copySeconds(std::span<const Action> offloads) const {
    int64_t most = 0;
    for (Rank rank : plan.layouts.train.ranks) {
      int64_t bytes = 0;
      for (Action offload : offloads)
        bytes += model.copiedBytes(rank, offload);
      most = std::max(most, bytes);
    }
    return plan.cluster.pcie.latency +
           static_cast<double>(most) / plan.cluster.pcie.bandwidth;
  }

  /// Those of the offloads that come before the next transfer, if any.
  void startCopies(std::span<const Action> actions) {
    std::vector<Action> offloads;
    std::copy_if(
        actions.begin(), std::ranges::find_if(actions, &Action::transfers),
        std::back_inserter(offloads),
        [](Action action) { return action.kind == ActionKind::Offload; });
    copiesEnd = now + copySeconds(offloads);
  }

  double transferSeconds(Action transfer) const {
    // A round allocates only after the offloads of the one before.
    if (transfer.kind == ActionKind::TransferAndOffload)
      return simulation.seconds + copySeconds({&transfer, 1});
    return weightsOnHost
               ? Replay(plan, wires, {.weightsOnHost = true}).finish().seconds
               : simulation.seconds;
  }

  const Plan &plan;
  const WireCosts &wires;
  Simulation &simulation;
  MemoryModel model;
  double now = 0;
  double copiesEnd = 0;
  bool weightsOnHost = false;
};

} // namespace

double simulateRun(const Plan &plan) {
  return Replay(plan, costOfWire(plan), {}).finish().seconds;
}

Simulation simulate(const Plan &plan) {
  WireCosts wires = costOfWire(plan);
  Simulation simulation{Replay(plan, wires, {}).finish()};
  std::vector<Rank> trainers = plan.layouts.train.ranks;
  makeSet(trainers);
  bool sharesRanks =
      std::ranges::any_of(plan.layouts.rollout.ranks,
                          [&](Rank rank) { return contains(trainers, rank); });
  simulation.splitSeconds =
      sharesRanks ? Replay(plan, wires, {.split = true}).finish().seconds
                  : simulation.seconds;
  SwitchTimer(plan, wires, simulation).run();
  return simulation;
}

} // namespace reshard
