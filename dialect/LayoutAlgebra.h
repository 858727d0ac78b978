// Operations on boxes and pieces. They hold for any framework's layout.

#ifndef RESHARD_DIALECT_LAYOUTALGEBRA_H
#define RESHARD_DIALECT_LAYOUTALGEBRA_H

#include "runtime/plan/Layouts.h"

namespace reshard {

/// `box` laid out row-major from the start of `buffer`, with its layers and
/// experts keeping their numbers.
Piece densePiece(const Buffer &buffer, const Box &box);

/// Takes `hole` out of the disjoint `boxes`, and returns the parts taken.
std::vector<Box> carve(std::vector<Box> &boxes, const Box &hole);

/// The elements that are in one of `boxes` and in none of `holes`.
int64_t volumeOutside(std::span<const Box> boxes, std::span<const Box> holes);

/// Finds overlaps by sweeping the dimension that best tells boxes apart.
class BoxIndex {
public:
  explicit BoxIndex(std::vector<Box> boxes);

  /// The indices of the boxes that meet `query`, ascending.
  std::vector<size_t> overlapping(const Box &query) const;

private:
  std::vector<Box> boxes;
  int sweep = Row;
  /// Indices by where their boxes start, and the furthest end up to each.
  std::vector<size_t> order;
  std::vector<int64_t> reach;
};

} // namespace reshard

#endif // RESHARD_DIALECT_LAYOUTALGEBRA_H
