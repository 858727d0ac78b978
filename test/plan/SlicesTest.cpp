#include "runtime/plan/Slices.h"

#include <gmock/gmock.h>

namespace reshard {
namespace {

Move moveInto(Id target, Range layers, int64_t rows, DType wire) {
  return {0, target, {{layers, Range{}, Range{0, rows}, Range{}}}, wire};
}

TEST(Slices, MovesIntoOneBufferAdvanceLayerByLayer) {
  Layouts layouts;
  layouts.pieces = {{.buffer = 0}, {.buffer = 0}, {.buffer = 1}};
  std::vector<Move> moves{moveInto(0, {0, 2}, 3, DType::BF16),
                          moveInto(1, {0, 2}, 5, DType::F32),
                          moveInto(2, {0, 1}, 1, DType::F32)};
  std::vector<std::pair<Id, Range>> order;
  for (const Slice &slice : slicesOf(layouts, moves))
    order.emplace_back(slice.move->target, slice.bytes);

  using Entry = std::pair<Id, Range>;
  EXPECT_THAT(order,
              testing::ElementsAre(Entry{0, {0, 6}}, Entry{1, {16, 36}},
                                   Entry{0, {48, 54}}, Entry{1, {64, 84}},
                                   Entry{2, {96, 100}}));
  EXPECT_EQ(streamBytes(moves), 112);
  EXPECT_EQ(payloadBytes(moves), 56);
}

TEST(RankSets, PrintAsRuns) {
  EXPECT_EQ(formatRanks(std::vector<Rank>{0, 1, 2, 3, 8, 16, 18, 20}),
            "0-3, 8, 16-20:2");
}

} // namespace
} // namespace reshard
