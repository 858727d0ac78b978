#include "runtime/delta/Delta.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <numbers>
#include <random>

namespace reshard {
namespace {

using Array = std::vector<std::byte>;

struct Versions {
  /// A share of the elements move by up to `bits` bits, in either direction.
  Versions(int64_t count, int width, double share, int bits)
      : before(count * width), width(width) {
    std::mt19937_64 random(count);
    for (std::byte &byte : before)
      byte = static_cast<std::byte>(random());
    after = before;
    std::geometric_distribution<int64_t> gap(share);
    for (int64_t at = gap(random); at < count; at += 1 + gap(random)) {
      auto step = static_cast<uint32_t>(1 + random() % (uint64_t{1} << bits));
      move(at, random() % 2 ? step : -step);
    }
  }

  void move(int64_t index, uint32_t step) {
    uint32_t value = 0;
    std::memcpy(&value, &after[index * width], width);
    value += step;
    std::memcpy(&after[index * width], &value, width);
  }

  std::optional<Array> encode(const Scans &scans = bestScans()) const {
    Array delta(2 * after.size() + 16);
    std::optional<int64_t> size =
        encodeDelta(before, after, width, delta, scans);
    if (!size)
      return std::nullopt;
    delta.resize(*size);
    return delta;
  }

  void expectExact() const {
    Array delta = encode().value();
    EXPECT_EQ(encode(scalarScans()), delta);
    Array patched = before, listed = before;
    std::vector<Change> changes(after.size());
    changes.resize(applyDelta(delta, patched, width, changes).value());
    EXPECT_EQ(patched, after);
    for (Change change : changes)
      std::memcpy(&listed[change.offset], &change.value, width);
    EXPECT_EQ(listed, after);
  }

  Array before, after;
  int width;
};

TEST(Delta, IsExactForEveryWidthLengthAndSizeOfStep) {
  for (int width : {1, 2, 4})
    for (int64_t count : {0, 1, 63, 640, 32767, 32768, 70001})
      for (double share : {1e-4, 0.01, 0.12})
        for (int bits : {0, 5, 8 * width - 1}) {
          SCOPED_TRACE(
              testing::PrintToString(std::tuple(width, count, share, bits)));
          Versions versions(count, width, count < 640 ? 1e-9 : share, bits);
          versions.expectExact();
        }
}

TEST(Delta, IsExactForClustersAndTheLongestSteps) {
  for (int width : {1, 2, 4}) {
    Versions versions(3 * blockElements, width, 1e-9, 0);
    for (int64_t at = blockElements - 300; at < blockElements + 300; ++at)
      versions.move(at, uint32_t{1} << (8 * width - 1));
    versions.move(3 * blockElements - 1, 1);
    versions.expectExact();
  }
}

TEST(Delta, IsCloseToTheEntropyOfSingleSteps) {
  constexpr int64_t count = 1 << 18;
  for (double share : {0.002, 0.05}) {
    Versions versions(count, 2, share, 0);
    Array patched = versions.before, delta = versions.encode().value();
    auto changes = static_cast<double>(applyDelta(delta, patched, 2).value());
    double bits =
        changes * (std::log2(count / changes) + std::numbers::log2e + 1);
    EXPECT_LT(8.0 * delta.size(), 1.2 * bits);
  }
}

TEST(Delta, GivesWayToWholeArrays) {
  for (int64_t count : {1000, 100000})
    EXPECT_FALSE(Versions(count, 2, 0.4, 0).encode());

  Versions versions(10000, 2, 0.1, 8);
  size_t needed = versions.encode().value().size();
  for (size_t room : {size_t{0}, size_t{7}, needed / 2, needed - 1}) {
    Array delta(room);
    EXPECT_FALSE(encodeDelta(versions.before, versions.after, 2, delta));
  }
}

TEST(Delta, RefusesWhatIsCutShortOrTooLongOrForALongerArray) {
  Versions versions(40000, 2, 0.01, 3);
  Array delta = versions.encode().value(), array = versions.before;
  for (size_t size = 0; size < delta.size(); ++size)
    EXPECT_FALSE(applyDelta(std::span(delta).first(size), array, 2)) << size;
  EXPECT_FALSE(applyDelta(delta, std::span(array).first(2 * 39000), 2));
  delta.push_back({});
  EXPECT_FALSE(applyDelta(delta, array, 2));
}

TEST(Digest, IsTheSameInEverySetAndInPieces) {
  // XXH3-64 of no bytes, from its specification.
  EXPECT_EQ(digestOf({}), 0x2D06800538D394C2U);
  Array array = Versions(5000, 1, 1e-9, 0).before;
  for (size_t size : {1, 17, 240, 241, 1024, 5000})
    for (const Scans *scans : {&scalarScans(), avx2Scans(), avx512Scans()}) {
      if (!scans)
        continue;
      Bytes all = std::span(array).first(size), left = all;
      auto next = [&] {
        Bytes piece = left.first(std::min<size_t>(left.size(), 300));
        left = left.subspan(piece.size());
        return piece;
      };
      EXPECT_EQ(scans->digest(all), scalarScans().digest(all));
      EXPECT_EQ(scans->digestPieces(next), scalarScans().digest(all));
    }
}

} // namespace
} // namespace reshard
