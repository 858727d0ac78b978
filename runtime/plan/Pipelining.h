// When the steps of a phase run.
//
// A plain round takes all its steps in one tick. A pipelined one takes one in
// each, so its first travels together with the second of the round before, and
// all the hops of a relay are busy at once.
//
// That needs no more slots, because no byte waits. A rank packs a window in the
// tick that sends it off, unpacks what arrives in the same tick, and forwards
// it in the next. Only the tick after that writes the same place again.

#ifndef RESHARD_RUNTIME_PLAN_PIPELINING_H
#define RESHARD_RUNTIME_PLAN_PIPELINING_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// One round is on the wire while its neighbours are copied.
inline constexpr int32_t usualSlots = 2;

inline bool isPipelined(const Plan &plan) {
  return std::ranges::any_of(plan.phases, &Phase::pipelined);
}

/// How many ticks a round's last step comes after its first.
inline int64_t lagOf(const Phase &phase) {
  return phase.pipelined && !phase.steps.empty() ? std::ssize(phase.steps) - 1
                                                 : 0;
}

inline int64_t ticksOf(const Phase &phase) {
  return phase.rounds + lagOf(phase);
}

/// Bytes that a rank gets so many ticks after their round has begun.
struct Landing {
  Range bytes;
  int64_t lag = 0;
};

/// When one rank packs and unpacks each part of its slot.
class SlotTimes {
public:
  SlotTimes(const Layouts &layouts, const Phase &phase, Rank rank);

  int64_t packLag(Range window) const;
  /// Divides the window, counting from its start.
  std::vector<Landing> arrivals(Range window) const;

private:
  /// Ascending. In a plan that has been checked, ranges that overlap have the
  /// same lag.
  std::vector<Landing> sent;
  std::vector<Landing> received;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_PIPELINING_H
