#include "runtime/plan/Box.h"

#include <ostream>

namespace reshard {

std::ostream &operator<<(std::ostream &out, Range range) {
  return out << range.lo << ':' << range.hi;
}

std::ostream &operator<<(std::ostream &out, const Box &box) {
  if (box[Layer] != Range{})
    out << "layers " << box[Layer] << ' ';
  if (box[Expert] != Range{})
    out << "experts " << box[Expert] << ' ';
  out << '[' << box[Row];
  if (box[Col] != Range{})
    out << ", " << box[Col];
  return out << ']';
}

} // namespace reshard
