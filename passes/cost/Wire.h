// Times the messages and collectives of a phase, as the CUDA back end issues
// them.

#ifndef RESHARD_PASSES_COST_WIRE_H
#define RESHARD_PASSES_COST_WIRE_H

#include "passes/cost/Links.h"
#include "runtime/plan/Pipelining.h"

namespace reshard {

/// What one rank sends to another in a round.
struct Parcel {
  Rank from = 0;
  Rank to = 0;
  int64_t bytes = 0;
};

struct WireCost {
  /// What each step adds to the length of the tick. Those of a pipeline are
  /// one.
  std::vector<StageCost> turns;
  /// The most NCCL groups and collectives that one rank issues.
  int64_t calls = 0;

  double seconds() const;
};

class Wire {
public:
  Wire(const Plan &plan, const Phase &phase, const Links &links);

  /// A tick, which in a pipelined phase has only the steps in `lags`.
  WireCost cost(Range lags) const;

private:
  bool hasManyPeers() const;

  const Plan &plan;
  const Phase &phase;
  const Links &links;
  /// By step, and then in the order of their pairs of ranks.
  std::vector<std::vector<Parcel>> messages;
  /// Whether some rank has more peers than one NCCL group takes.
  bool manyPeers = false;
};

} // namespace reshard

#endif // RESHARD_PASSES_COST_WIRE_H
