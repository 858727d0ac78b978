// Evens out the NICs by which a pipelined phase leaves its origins' hosts.
//
// A message leaves on its receiver's rail. Where a host holds only a few kinds
// of piece, their takers sit on a few rails, and its other NICs would idle. A
// neighbour of the taker can relay just as well.

#ifndef RESHARD_PASSES_SUPPORT_RAILS_H
#define RESHARD_PASSES_SUPPORT_RAILS_H

#include "passes/support/Relays.h"

namespace reshard {

/// Moves relays to other `present` ranks of the same host.
void spreadOverRails(const Cluster &cluster, Ranks present,
                     std::span<const Demand> demands,
                     std::span<RelayedRows> parts);

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_RAILS_H
