// Replays a plan's rounds over the links of its cluster, as the CUDA back end
// runs them.
//
// Ranks advance from tick to tick together, so packing, the wire and unpacking
// each take as long as their slowest rank or link. The three overlap as far as
// the staging slots allow.

#ifndef RESHARD_PASSES_COST_SIMULATOR_H
#define RESHARD_PASSES_COST_SIMULATOR_H

#include "passes/cost/Links.h"

namespace reshard {

enum class SimulatedLane : uint8_t { Pack, Wire, Unpack };

/// One stage of one tick.
struct SimulatedSpan {
  SimulatedLane lane = SimulatedLane::Pack;
  size_t phase = 0;
  int64_t tick = 0;
  double start = 0;
  StageCost cost;
};

struct PhaseTimes {
  /// When its first round starts packing and its last is unpacked.
  double start = 0;
  double end = 0;
};

/// One run, as `Executor.run` does it.
struct SimulatedRun {
  double seconds = 0;
  /// Of which the barrier before the rounds takes this, as does the one after.
  double barrierSeconds = 0;
  /// What holds the rounds up for longest, in total.
  StageCost bottleneck;
  std::vector<PhaseTimes> phases;
  /// Those of the first `maxRecordedTicks` ticks.
  std::vector<SimulatedSpan> spans;
  /// Of a background plan: how long `start` holds the trainer, and `commit` an
  /// engine whose weights have arrived.
  double trainerStallSeconds = 0;
  double enginePauseSeconds = 0;
};

struct Simulation : SimulatedRun {
  /// The run if trainer and engine are two processes on each GPU.
  double splitSeconds = 0;
  /// The way in and the way back, with their copies over PCIe but without the
  /// engine's own waking and sleeping.
  double enterSeconds = 0;
  double exitSeconds = 0;
  /// When each action of the way in ends.
  std::vector<double> actionEnds;
};

inline constexpr int64_t maxRecordedTicks = 20000;

/// The time of a run alone, which is quicker to work out than all of it.
double simulateRun(const Plan &plan);

Simulation simulate(const Plan &plan);

} // namespace reshard

#endif // RESHARD_PASSES_COST_SIMULATOR_H
