// Plans written by hand, so that tests control every window and step.

#ifndef RESHARD_TEST_RUNTIME_PLANS_H
#define RESHARD_TEST_RUNTIME_PLANS_H

#include "runtime/plan/Plan.h"

namespace reshard::test {

class PlanBuilder {
public:
  /// Both sides have `replicas` = 1 unless the rollout is given more.
  PlanBuilder(std::vector<Rank> train, std::vector<Rank> rollout,
              int32_t replicas = 1);

  /// A family of matrices. Its name has `{layer}` if there are several.
  Id tensor(const std::string &name, int64_t rows, int64_t cols,
            int64_t layers = 1);
  /// A buffer that holds just those rows and columns, then `padding` rows.
  Id piece(Side side, Id tensor, std::vector<Rank> ranks, Range rows,
           Range cols, DType dtype, int64_t padding = 0);
  /// The overlap of two pieces, in the narrower of their dtypes.
  Move move(Id source, Id target) const;
  /// A stream of the last phase, at one offset on all ranks, with no steps.
  Id stream(std::vector<Move> moves, int64_t window, Rank origin,
            std::vector<Rank> takers);
  void send(size_t step, Id stream, Rank from, std::vector<Rank> to);
  /// A stream that goes straight to its takers.
  void direct(std::vector<Move> moves, int64_t window, Rank origin,
              std::vector<Rank> takers);
  /// A collective over `ranks` that starts at the stream's window.
  void collective(size_t step, CollectiveKind kind, Id stream,
                  std::vector<Rank> ranks, Rank root = 0);

  Plan plan;

private:
  Id setOf(std::vector<Rank> ranks);
  Step &stepAt(size_t index);
};

struct Shuffle {
  DType train = DType::BF16;
  DType rollout = DType::BF16;
  int64_t rows = 10;
  int64_t cols = 24;
  int64_t window = 64;
  int32_t slots = 2;
};

/// Four trainers hold uneven runs of the rows of `layers.{layer}.weight`, in
/// three layers. Two engines on the same ranks split its columns over two ranks
/// each, and add a row of padding. `embed`, alias `head`, goes whole from rank
/// 3 to all, in a second phase.
Plan shufflePlan(const Shuffle &shuffle = {});

enum class Spread : uint8_t { Relay, Broadcast, AllGather };

/// Rank 0 gives one tensor to engines on ranks 2 to 4. A relay passes through
/// rank 1, which has no side, and then from engine to engine.
Plan spreadPlan(Spread spread);

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_PLANS_H
