// Chooses the relays of a pipelined phase, so that all NICs carry alike.
//
// A relay sends its bytes to every other host that takes them, so relaying
// falls to hosts whose NICs have time to spare. An origin's own host comes
// first, which spares it taking in what it has.

#ifndef RESHARD_PASSES_SUPPORT_RELAYS_H
#define RESHARD_PASSES_SUPPORT_RELAYS_H

#include "runtime/plan/Box.h"
#include "runtime/plan/Cluster.h"

namespace reshard {

/// A move that has an origin. Equal sets of ranks must be the same array.
struct Demand {
  Rank from = 0;
  Ranks to;
  /// All that hold its target. Other moves may serve those that are not in
  /// `to`.
  Ranks holders;
  Range rows;
  int64_t rowBytes = 0;
};

/// Some rows of a demand, and their way.
struct RelayedRows {
  size_t demand = 0;
  Range rows;
  Rank via = 0;
};

/// The parts of each demand divide its rows, in order.
std::vector<RelayedRows> chooseRelays(const Cluster &cluster,
                                      std::span<const Demand> demands);

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_RELAYS_H
