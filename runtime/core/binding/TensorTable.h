// One side of one rank: the plan's buffers, matched to the caller's tensors.

#ifndef RESHARD_RUNTIME_CORE_BINDING_TENSORTABLE_H
#define RESHARD_RUNTIME_CORE_BINDING_TENSORTABLE_H

#include "runtime/core/Copy.h"
#include "runtime/core/LocalTensor.h"
#include "runtime/plan/Layouts.h"

#include <optional>

namespace reshard {

/// How a tensor lies in memory, with neighbouring dimensions merged where they
/// can be. Slowest first, in elements.
struct Geometry {
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;

  static Geometry of(const LocalTensor &tensor);
  bool contiguous() const { return sizes.size() == 1 && strides[0] == 1; }
  /// Elements from the first to just past the last.
  int64_t span() const;
  /// Moves a box from contiguous numbering to this geometry. `operand` counts
  /// elements. Returns false if the box is no longer a strided one.
  bool unravel(Operand &operand, const Box &box) const;

  bool operator==(const Geometry &) const = default;
};

/// One member of a buffer.
struct TensorEntry {
  Id buffer = noId;
  /// An index into the caller's tensors; noId for an inbox, and for an empty
  /// one or an idle end that is left out.
  Id tensor = noId;
  int64_t storage = 0;
  /// From the first element to just past the last.
  int64_t bytes = 0;
};

/// Two of the caller's train tensors, of which the plan reads only the first.
struct Twins {
  Id read = noId;
  Id other = noId;
  /// Their names, as `a and b`.
  std::string names;
};

/// Numbers the members of the buffers that a rank has on one side. The numbers
/// follow from the plan alone, so a rank can also number those of a peer.
class TensorTable {
public:
  TensorTable(const Layouts &layouts, Rank rank, Side side);

  Id size() const { return count; }
  Id entryOf(Id buffer, int64_t layer, int64_t expert) const;
  /// Null if the entry is contiguous.
  const Geometry *geometryOf(Id entry) const;
  std::string nameOf(Id entry) const;
  /// Whether the caller has left the entry out. Nothing is copied to it.
  bool lacks(Id entry) const;

  /// Fills `entries`. Returns everything that is wrong, a line each.
  std::vector<std::string> match(const std::vector<LocalTensor> &tensors);

  /// What a peer needs to read these tensors, other than their addresses.
  std::string encodeGeometries() const;
  void decodeGeometries(std::string bytes);

  const Layouts &layouts;
  const Rank rank;
  const Side side;
  std::vector<TensorEntry> entries;
  std::vector<Twins> twins;

private:
  friend class Matcher;

  std::map<Id, Id> firstEntries;
  std::map<Id, Geometry> strided;
  Id count = 0;
};

/// The place of `box` as if the member were contiguous, in elements. The box
/// has one layer, and one expert if the buffer has a member for each.
Operand contiguousOperand(const Buffer &buffer, const Piece &piece,
                          const Box &box);

/// Calls `visit` with each such box of a piece.
template <typename Visit>
void forEachMember(const Buffer &buffer, const Piece &piece, Visit visit) {
  const Box &whole = piece.box;
  if (whole.empty())
    return;
  int64_t step = buffer.perExpert() ? 1 : whole[Expert].size();
  for (int64_t layer = whole[Layer].lo; layer < whole[Layer].hi; ++layer)
    for (int64_t e = whole[Expert].lo; e < whole[Expert].hi; e += step)
      visit(Box{{Range{layer, layer + 1}, Range{e, e + step}, whole[Row],
                 whole[Col]}});
}

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_TENSORTABLE_H
