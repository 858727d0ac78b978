// Sorts the moves of a transition into the groups that become its phases.

#ifndef RESHARD_PASSES_SUPPORT_GROUPS_H
#define RESHARD_PASSES_SUPPORT_GROUPS_H

#include "dialect/Dialect.h"

namespace reshard::ir {

using Moves = llvm::SmallVector<MoveOp>;

/// By what they write.
struct SortedMoves {
  explicit SortedMoves(TransitionOp transition);

  /// The workspace.
  Moves factors;
  Moves scales;
  /// The engine's own tensors, a family at a time, the largest first.
  std::vector<Moves> families;
  /// The inboxes, in the order of their batches.
  std::vector<Moves> batches;
};

/// Whether families may share a phase even if they are large.
bool mergesLarge(TransitionOp transition);

/// The phases of a pipelined plan that write the rollout, in order. A rank
/// takes only one kind of piece in each, so that two ranks exchange one message
/// a tick; only what is tiny goes together regardless. Relays make no
/// difference.
std::vector<Moves> groupForPipeline(TransitionOp transition,
                                    const SortedMoves &sorted);

/// Whether any of the moves leaves its origin's host.
bool crossesHosts(const Cluster &cluster, llvm::ArrayRef<MoveOp> moves);

} // namespace reshard::ir

#endif // RESHARD_PASSES_SUPPORT_GROUPS_H
