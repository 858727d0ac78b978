#include "passes/Passes.h"

#include "dialect/LayoutAlgebra.h"
#include "passes/Stages.h"
#include "runtime/plan/Error.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_INTERSECT
#include "passes/Passes.h.inc"

namespace {

/// Refusing here bounds the time and memory of every later pass.
constexpr int64_t maxMoves = 1'000'000;

DType wireType(PieceOp source, PieceOp target) {
  return source.reading().wireTo(target.bufferOp().getDtype(),
                                 source.tensorOp().getLabel());
}

bool sharesRank(PieceOp a, PieceOp b) {
  return llvm::any_of(a.holders().getValue(), [&](Rank rank) {
    return contains(b.holders().getValue(), rank);
  });
}

/// The pieces of one tensor family.
struct FamilyPieces {
  SmallVector<PieceOp> train;
  SmallVector<PieceOp> workspace;
  SmallVector<PieceOp> rollout;

  SmallVector<PieceOp> &on(Side side) {
    if (side == Side::Workspace)
      return workspace;
    return side == Side::Train ? train : rollout;
  }
};

class MoveBuilder {
public:
  explicit MoveBuilder(TransitionOp transition)
      : builder(OpBuilder::atBlockEnd(transition.getBody())),
        served(transition.servedRanks()) {}

  void connect(TensorOp tensor, const FamilyPieces &family) {
    // Scales are computed in workspace, unless the trainer has them already.
    bool computed =
        tensor.role() == TensorRole::BlockScale && !family.workspace.empty();
    ArrayRef<PieceOp> sources = computed ? family.workspace : family.train;
    std::vector<Box> boxes;
    for (PieceOp source : sources)
      boxes.push_back(source.getBox());
    BoxIndex index(std::move(boxes));
    auto overlapping = [&](PieceOp target) {
      return llvm::map_to_vector(index.overlapping(target.getBox()),
                                 [&](size_t i) { return sources[i]; });
    };

    for (PieceOp target : family.workspace) {
      if (computed)
        exchange(target, overlapping(target));
      else
        cover(target, overlapping(target));
    }
    for (PieceOp target : family.rollout)
      if (takersOf(target))
        cover(target, overlapping(target));
  }

private:
  /// Null if all the piece's engines are left out.
  RanksAttr takersOf(PieceOp target) {
    RanksAttr holders = target.holders();
    if (target.bufferOp().getSide() != Side::Rollout)
      return holders;
    auto [entry, isNew] = takers.try_emplace(holders);
    if (isNew) {
      SmallVector<Rank> ranks =
          llvm::filter_to_vector(holders.getValue(), [&](Rank rank) {
            return contains(served, rank);
          });
      if (!ranks.empty())
        entry->second = RanksAttr::get(builder.getContext(), ranks);
    }
    return entry->second;
  }

  void addMove(PieceOp source, PieceOp target, const Box &box) {
    if (++moves > maxMoves)
      refuse("the layouts overlap in more than ", maxMoves,
             " places, which is the limit; shard over fewer ranks and use "
             "replicas for the rest");
    MoveOp::create(
        builder, target.getLoc(), builder.getType<MoveType>(), source, target,
        BoxAttr::get(builder.getContext(), box),
        DTypeAttr::get(builder.getContext(), wireType(source, target)),
        takersOf(target), /*local=*/nullptr, /*from=*/nullptr,
        /*via=*/nullptr, /*over=*/nullptr);
  }

  /// A block's scale is the largest that any of its holders measured. The first
  /// of them hears from the others, and then tells them.
  void exchange(PieceOp table, ArrayRef<PieceOp> sharers) {
    std::vector<Box> left{table.getBox()};
    for (PieceOp first : sharers) {
      if (first == table || left.empty())
        return;
      for (const Box &part : carve(left, first.getBox())) {
        addMove(table, first, part);
        addMove(first, table, part);
      }
    }
  }

  void cover(PieceOp target, SmallVector<PieceOp> sources) {
    int64_t offered = 0;
    for (PieceOp source : sources)
      offered += intersect(source.getBox(), target.getBox()).volume();
    // Two buffers can hold one tensor, as with a tied head: prefer the nearer.
    if (offered > target.getBox().volume())
      std::ranges::stable_partition(
          sources, [&](PieceOp source) { return sharesRank(source, target); });

    std::vector<Box> missing{target.getBox()};
    for (PieceOp source : sources)
      for (const Box &part : carve(missing, source.getBox()))
        addMove(source, target, part);
    if (!missing.empty())
      throw LocatedError(target.getLoc(), "the rollout needs ",
                         target.tensorOp().getLabel().str(), " ",
                         missing.front(),
                         ", which no rank of the trainer holds");
  }

  OpBuilder builder;
  std::vector<Rank> served;
  DenseMap<RanksAttr, RanksAttr> takers;
  int64_t moves = 0;
};

void intersectLayouts(TransitionOp transition) {
  if (PieceOp piece = findLackingOperands(transition))
    throw LocatedError(
        piece.getLoc(), "this piece of ", piece.tensorOp().getLabel().str(),
        " lacks its scales or LoRA factors; run add_operands before intersect");
  llvm::MapVector<TensorOp, FamilyPieces> families;
  for (PieceOp piece : transition.getOps<PieceOp>())
    families[piece.tensorOp()].on(piece.bufferOp().getSide()).push_back(piece);
  MoveBuilder builder(transition);
  for (auto &[tensor, family] : families)
    builder.connect(tensor, family);
}

struct Intersect : impl::IntersectBase<Intersect> {
  void runOnOperation() override {
    if (failed(runStage(getOperation(), Stage::Intersect, intersectLayouts)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
