// Coordinates in a family of logical tensors.

#ifndef RESHARD_RUNTIME_PLAN_BOX_H
#define RESHARD_RUNTIME_PLAN_BOX_H

#include <algorithm>
#include <array>
#include <compare>
#include <cstdint>
#include <iosfwd>

namespace reshard {

constexpr int64_t ceilDiv(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

constexpr int64_t roundUp(int64_t value, int64_t multiple) {
  return ceilDiv(value, multiple) * multiple;
}

/// The half-open interval [lo, hi).
struct Range {
  int64_t lo = 0;
  int64_t hi = 1;

  constexpr int64_t size() const { return hi - lo; }
  constexpr bool empty() const { return hi <= lo; }
  constexpr bool contains(int64_t index) const {
    return lo <= index && index < hi;
  }
  constexpr bool contains(Range other) const {
    return lo <= other.lo && other.hi <= hi;
  }
  auto operator<=>(const Range &) const = default;
};

constexpr Range intersect(Range a, Range b) {
  return {std::max(a.lo, b.lo), std::min(a.hi, b.hi)};
}

/// Every family has these four dimensions; one that it lacks has size 1. A
/// vector is one column, and dimensions past the first are flattened into Col.
enum Dim : uint8_t { Layer, Expert, Row, Col };
inline constexpr int numDims = 4;

struct Box {
  std::array<Range, numDims> ranges;

  Range &operator[](int dim) { return ranges[dim]; }
  const Range &operator[](int dim) const { return ranges[dim]; }

  bool empty() const { return std::ranges::any_of(ranges, &Range::empty); }
  /// Elements in one layer.
  int64_t layerVolume() const {
    return ranges[Expert].size() * ranges[Row].size() * ranges[Col].size();
  }
  int64_t volume() const { return ranges[Layer].size() * layerVolume(); }
  bool contains(const Box &other) const {
    for (int dim = 0; dim < numDims; ++dim)
      if (!ranges[dim].contains(other[dim]))
        return false;
    return true;
  }
  auto operator<=>(const Box &) const = default;
};

inline Box intersect(const Box &a, const Box &b) {
  Box result;
  for (int dim = 0; dim < numDims; ++dim)
    result[dim] = intersect(a[dim], b[dim]);
  return result;
}

/// Prints `3:7`.
std::ostream &operator<<(std::ostream &out, Range range);
/// Prints `layers 0:2 experts 4:8 [0:16, 0:32]`, less any part that is 0:1.
std::ostream &operator<<(std::ostream &out, const Box &box);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_BOX_H
