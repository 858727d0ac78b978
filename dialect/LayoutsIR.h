// Between plain layouts and the ops that describe them.

#ifndef RESHARD_DIALECT_LAYOUTSIR_H
#define RESHARD_DIALECT_LAYOUTSIR_H

#include "dialect/Dialect.h"

namespace reshard::ir {

/// Creates a transition with `layouts` and default options. Its ops are located
/// by their names, within `loc`.
TransitionOp buildTransition(mlir::OpBuilder &builder, mlir::Location loc,
                             const Layouts &layouts);

/// Replaces the transition's cluster.
void setCluster(TransitionOp transition, const Cluster &cluster);

/// These leave out every attribute that has its default value. They ignore the
/// indices in their plain argument.
BufferOp buildBuffer(mlir::OpBuilder &builder, mlir::Location loc,
                     const Buffer &buffer, RanksAttr ranks);
PieceOp buildPiece(mlir::OpBuilder &builder, const Piece &piece,
                   mlir::Value tensor, BufferOp buffer, RanksAttr ranks);

/// Reads a transition's layouts, and numbers its values as a plan does.
class LayoutsReader {
public:
  explicit LayoutsReader(TransitionOp transition);

  /// The index of a tensor, buffer or piece; `noId` for no value.
  Id idOf(mlir::Value value) const { return value ? ids.at(value) : noId; }
  Id intern(RanksAttr ranks);

  Layouts layouts;

private:
  void read(PieceOp op);

  llvm::DenseMap<mlir::Value, Id> ids;
  llvm::DenseMap<RanksAttr, Id> rankSets;
};

} // namespace reshard::ir

#endif // RESHARD_DIALECT_LAYOUTSIR_H
