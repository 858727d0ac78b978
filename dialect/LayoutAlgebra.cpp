#include "dialect/LayoutAlgebra.h"

#include <numeric>
#include <set>

namespace reshard {

Piece densePiece(const Buffer &buffer, const Box &box) {
  Piece piece{.box = box};
  int64_t stride = 1;
  for (int dim = numDims - 1; dim >= 0; --dim) {
    if (dim == Layer && buffer.perLayer()) {
      piece.firstLayer = box[Layer].lo;
    } else if (dim == Expert && buffer.perExpert()) {
      piece.firstExpert = box[Expert].lo;
    } else {
      piece.strides[dim] = stride;
      stride *= box[dim].size();
    }
  }
  return piece;
}

std::vector<Box> carve(std::vector<Box> &boxes, const Box &hole) {
  std::vector<Box> kept;
  std::vector<Box> taken;
  for (Box rest : boxes) {
    Box common = intersect(rest, hole);
    if (common.empty()) {
      kept.push_back(rest);
      continue;
    }
    taken.push_back(common);
    for (int dim = 0; dim < numDims; ++dim) {
      for (Range side : {Range{rest[dim].lo, common[dim].lo},
                         Range{common[dim].hi, rest[dim].hi}})
        if (!side.empty())
          kept.emplace_back(rest)[dim] = side;
      rest[dim] = common[dim];
    }
  }
  boxes = std::move(kept);
  return taken;
}

int64_t volumeOutside(std::span<const Box> boxes, std::span<const Box> holes) {
  int64_t total = 0;
  for (size_t i = 0; i < boxes.size(); ++i) {
    std::vector<Box> rest{boxes[i]};
    for (std::span<const Box> others : {holes, boxes.first(i)})
      for (const Box &other : others)
        if (!intersect(boxes[i], other).empty())
          carve(rest, other);
    for (const Box &box : rest)
      total += box.volume();
  }
  return total;
}

BoxIndex::BoxIndex(std::vector<Box> all)
    : boxes(std::move(all)), order(boxes.size()) {
  size_t mostStarts = 0;
  for (int dim = 0; dim < numDims; ++dim) {
    std::set<int64_t> starts;
    for (const Box &box : boxes)
      starts.insert(box[dim].lo);
    if (starts.size() > mostStarts) {
      mostStarts = starts.size();
      sweep = dim;
    }
  }
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return boxes[i][sweep].lo; });
  for (size_t i : order)
    reach.push_back(
        std::max(boxes[i][sweep].hi, reach.empty() ? 0 : reach.back()));
}

std::vector<size_t> BoxIndex::overlapping(const Box &query) const {
  std::vector<size_t> found;
  size_t at = std::ranges::upper_bound(reach, query[sweep].lo) - reach.begin();
  for (; at < order.size() && boxes[order[at]][sweep].lo < query[sweep].hi;
       ++at)
    if (!intersect(boxes[order[at]], query).empty())
      found.push_back(order[at]);
  std::ranges::sort(found);
  return found;
}

} // namespace reshard
