// What the ops' verifiers share. They enforce local rules, taking those that a
// plan file shares from its validation; whether the whole does the right thing
// is for the checker.

#ifndef RESHARD_DIALECT_VERIFY_RULES_H
#define RESHARD_DIALECT_VERIFY_RULES_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// Turns a refusal into a diagnostic on `op`.
inline mlir::LogicalResult diagnose(mlir::Operation *op,
                                    llvm::function_ref<void()> check) {
  try {
    check();
    return mlir::success();
  } catch (const Error &error) {
    return mlir::emitError(op->getLoc()) << error.what();
  }
}

/// Accessors may follow an operand only once its op has been verified.
template <typename Op>
void requireDefinedAbove(mlir::Operation *user, mlir::Value value) {
  auto definition = value.getDefiningOp<Op>();
  mlir::Operation *ancestor =
      definition ? definition->getBlock()->findAncestorOpInBlock(*user)
                 : nullptr;
  if (!ancestor || !definition->isBeforeInBlock(ancestor))
    refuse("an operand must come from an earlier ",
           Op::getOperationName().str());
}

inline void requireAmong(Ranks ranks, Ranks all, const char *what) {
  // Attributes are uniqued, so equal sets are one array.
  if (ranks.data() == all.data())
    return;
  for (Rank rank : ranks)
    if (!contains(all, rank))
      refuse("rank ", rank, " is not among ", what, ": ", formatRanks(all));
}

inline TransitionOp transitionOf(mlir::Operation *op) {
  return op->getParentOfType<TransitionOp>();
}

inline void requireInWorld(mlir::Operation *op, Ranks ranks) {
  if (ranks.empty())
    refuse("expected one or more ranks");
  int32_t world = transitionOf(op).getWorldSize();
  for (Rank rank : {ranks.front(), ranks.back()})
    if (rank < 0 || rank >= world)
      refuse("rank ", rank, " does not exist; the transition has ranks 0 to ",
             world - 1);
}

/// Version 1 kept all annotations, whether or not anything still read them.
inline void requireSpentGone(mlir::Operation *op, bool isThere,
                             const char *what) {
  auto transition = mlir::isa<TransitionOp>(op) ? mlir::cast<TransitionOp>(op)
                                                : transitionOf(op);
  if (isThere && transition.getLevel() == Level::Rounds)
    refuse(what, " means nothing here any more; leave it out");
}

} // namespace reshard::ir

#endif // RESHARD_DIALECT_VERIFY_RULES_H
