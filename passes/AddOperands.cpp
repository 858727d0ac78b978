#include "passes/Passes.h"

#include "dialect/LayoutAlgebra.h"
#include "dialect/LayoutsIR.h"
#include "passes/Stages.h"
#include "runtime/plan/Error.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_ADDOPERANDS
#include "passes/Passes.h.inc"

namespace {

class OperandBuilder {
public:
  explicit OperandBuilder(TransitionOp transition) {
    DenseSet<Value> inRollout;
    for (PieceOp piece : transition.getOps<PieceOp>())
      if (piece.bufferOp().getSide() == Side::Rollout)
        inRollout.insert(piece.getTensor());
    for (TensorOp tensor : transition.getOps<TensorOp>()) {
      // The rollout wants scales if it has them, and merged weights if it has
      // no adapters of its own.
      bool isScale = tensor.role() == TensorRole::BlockScale;
      if (tensor.getBase() && inRollout.contains(tensor) == isScale)
        derived[{tensor.getBase(), tensor.role()}].push_back(tensor);
    }
  }

  bool lacksOperands(PieceOp piece) {
    BufferOp buffer = piece.bufferOp();
    return !derived.empty() && buffer.getSide() == Side::Train &&
           isCastable(buffer.getDtype()) && !piece.getScales() &&
           piece.getLora().empty() &&
           (find(piece, TensorRole::BlockScale) ||
            find(piece, TensorRole::LoraA) || find(piece, TensorRole::LoraB));
  }

  void addTo(PieceOp piece) {
    Box box = piece.getBox();
    if (TensorOp scales = find(piece, TensorRole::BlockScale))
      piece.getScalesMutable().assign(
          workspace(piece, scales, blocksOf(box, scales.encoding())));

    TensorOp a = find(piece, TensorRole::LoraA);
    TensorOp b = find(piece, TensorRole::LoraB);
    if (!a && !b)
      return;
    if (!a || !b)
      refuse(piece.tensorOp().getLabel().str(), " has one LoRA factor; it ",
             "needs both A and B");
    Box boxOfA = box;
    Box boxOfB = box;
    boxOfA[Row] = boxOfB[Col] = {0, a.describe().rows()};
    piece.getLoraMutable().assign(
        {factor(piece, a, boxOfA), factor(piece, b, boxOfB)});
  }

  void placeFactors() {
    for (auto &[piece, holders] : llvm::make_second_range(factors)) {
      makeSet(holders);
      piece.bufferOp().setRanksAttr(
          RanksAttr::get(piece.getContext(), holders));
    }
  }

private:
  /// A weight's layers may differ in their adapters, but a piece's may not.
  TensorOp find(PieceOp piece, TensorRole role) {
    TensorOp found;
    Range layers = piece.getBox()[Layer];
    for (TensorOp tensor : derived.lookup({piece.getTensor(), role}))
      for (Range has : tensor.describe().layers) {
        if (intersect(has, layers).empty())
          continue;
        if (found || !has.contains(layers))
          refuse("layers ", layers, " of ", piece.tensorOp().getLabel().str(),
                 " are one piece, so one ", keywordOf(role),
                 " tensor must span them");
        found = tensor;
      }
    return found;
  }

  static PieceOp workspace(PieceOp user, TensorOp tensor, const Box &box) {
    if (user->isBeforeInBlock(tensor))
      tensor->moveAfter(user.tensorOp());
    OpBuilder builder(user);
    Buffer plain{.side = Side::Workspace,
                 .name = std::string(keywordOf(tensor.role())),
                 .dtype = DType::F32,
                 .shape = {box.volume()}};
    BufferOp buffer =
        buildBuffer(builder, user.getLoc(), plain, user.holders());
    return buildPiece(builder, densePiece(plain, box), tensor, buffer,
                      user.holders());
  }

  /// All that need the same part of a factor share one piece, so that its bytes
  /// can be spread to them together.
  Value factor(PieceOp user, TensorOp tensor, const Box &box) {
    Factor &factor = factors[{tensor, BoxAttr::get(user.getContext(), box)}];
    if (!factor.piece)
      factor.piece = workspace(user, tensor, box);
    llvm::append_range(factor.holders, user.holders().getValue());
    return factor.piece;
  }

  struct Factor {
    PieceOp piece;
    std::vector<Rank> holders;
  };

  DenseMap<std::pair<Value, TensorRole>, SmallVector<TensorOp, 1>> derived;
  DenseMap<std::pair<Value, BoxAttr>, Factor> factors;
};

void addOperands(TransitionOp transition) {
  OperandBuilder builder(transition);
  for (PieceOp piece : llvm::to_vector(transition.getOps<PieceOp>()))
    if (builder.lacksOperands(piece))
      builder.addTo(piece);
  builder.placeFactors();
}

struct AddOperands : impl::AddOperandsBase<AddOperands> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::AddOperands, addOperands)))
      signalPassFailure();
  }
};

} // namespace

PieceOp findLackingOperands(TransitionOp transition) {
  OperandBuilder builder(transition);
  for (PieceOp piece : transition.getOps<PieceOp>())
    if (builder.lacksOperands(piece))
      return piece;
  return nullptr;
}

} // namespace reshard::ir
