// What the passes that route moves have in common.

#ifndef RESHARD_PASSES_SUPPORT_ROUTING_H
#define RESHARD_PASSES_SUPPORT_ROUTING_H

#include "dialect/Dialect.h"
#include "passes/support/Balancer.h"
#include "passes/support/Route.h"
#include "runtime/plan/Pipelining.h"

#include "llvm/ADT/MapVector.h"

namespace reshard::ir {

/// Moves into rollout buffers of one name, which are scheduled together.
mlir::StringAttr familyOf(MoveOp move);

llvm::SmallVector<MoveOp> unroutedMoves(TransitionOp transition);

/// The trainer's ranks and those of the engines that take part, ascending.
std::vector<Rank> presentRanks(TransitionOp transition);

/// Inserts a copy of `move` before it.
MoveOp cloneMove(MoveOp move);

/// The move itself if `rows` are its last, and otherwise a copy before it.
MoveOp splitOff(MoveOp move, Range rows);

/// Levels moves over sets of ranks. It does so family by family, because any
/// one family may get a phase to itself.
class MoveLeveller {
public:
  void add(MoveOp move, RanksAttr ranks) {
    batches[{ranks, familyOf(move)}].push_back(move);
  }

  /// Splits the moves by rows and tells `assign` the rank of each part. A move
  /// that already has a source prefers that rank.
  void run(llvm::function_ref<void(MoveOp, Rank, RanksAttr)> assign);

private:
  llvm::MapVector<std::pair<RanksAttr, mlir::StringAttr>,
                  llvm::SmallVector<MoveOp>>
      batches;
};

/// Routes every move as the classic algorithm does: each copy of the trainer
/// gathers whole tensors on all its ranks, and the first copy also serves the
/// ranks that only roll out.
void routeAsGather(TransitionOp transition);

Route routeOf(StreamOp stream);

/// One route for each way that some of `moves` take.
std::vector<Route> routesOf(llvm::ArrayRef<MoveOp> moves);

} // namespace reshard::ir

#endif // RESHARD_PASSES_SUPPORT_ROUTING_H
