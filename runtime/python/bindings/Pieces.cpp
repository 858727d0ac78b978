// What a plan takes one rank's buffers to hold, for Python to compare with what
// the bound modules say of themselves.

#include "runtime/python/bindings/Bindings.h"

#include <map>
#include <set>

namespace reshard::python {
namespace {

py::tuple describe(const Tensor &tensor) {
  const char *role = tensor.role == TensorRole::LoraA   ? "lora_a"
                     : tensor.role == TensorRole::LoraB ? "lora_b"
                                                        : "";
  return py::make_tuple(tensor.name, py::tuple(py::cast(tensor.shape)),
                        tensor.experts, role, tensor.loraScale);
}

/// The tensors of which some engine takes a part.
class Taken {
public:
  explicit Taken(const Layouts &layouts) : layouts(layouts) {
    for (const Piece &piece : layouts.pieces)
      if (layouts.bufferOf(piece).side == Side::Rollout)
        members[piece.tensor].emplace(piece.box[Layer], piece.box[Expert]);
  }

  bool has(Id id, const Box &box) {
    const Tensor &tensor = layouts.tensors[id];
    bool isFactor =
        tensor.role == TensorRole::LoraA || tensor.role == TensorRole::LoraB;
    bool named = tensor.name.find(expertPlaceholder) != std::string::npos;
    auto overlaps = [&](const std::pair<Range, Range> &taken) {
      return !intersect(taken.first, box[Layer]).empty() &&
             !(named && intersect(taken.second, box[Expert]).empty());
    };
    return std::ranges::any_of(members[isFactor ? tensor.base : id], overlaps);
  }

private:
  const Layouts &layouts;
  std::map<Id, std::set<std::pair<Range, Range>>> members;
};

py::tuple placeOf(const Piece &piece, const Box &box, int64_t offset) {
  auto span = [&](Dim dim) { return py::make_tuple(box[dim].lo, box[dim].hi); };
  return py::make_tuple(py::make_tuple(span(Expert), span(Row), span(Col)),
                        offset,
                        py::make_tuple(piece.strides[Expert],
                                       piece.strides[Row], piece.strides[Col]));
}

} // namespace

py::list piecesByBuffer(const Plan &plan, std::string_view side, Rank rank) {
  const Layouts &layouts = plan.layouts;
  auto isMine = [&](const Buffer &buffer, Id ranks) {
    return sideName(buffer.side) == side && !buffer.isInbox() &&
           contains(layouts.rankSets[ranks], rank);
  };
  Taken taken(layouts);
  std::map<std::tuple<Id, int64_t, int64_t>, py::list> pieces;
  for (const Piece &piece : layouts.pieces) {
    const Buffer &buffer = layouts.bufferOf(piece);
    if (!isMine(buffer, piece.ranks))
      continue;
    py::tuple family = describe(layouts.tensors[piece.tensor]);
    Range layers = piece.box[Layer], experts = piece.box[Expert];
    int64_t step = buffer.perExpert() ? 1 : experts.size();
    for (int64_t layer = layers.lo; layer < layers.hi; ++layer)
      for (int64_t expert = experts.lo; expert < experts.hi; expert += step) {
        Box box = piece.box;
        box[Layer] = {layer, layer + 1};
        box[Expert] = {expert, expert + step};
        Address at = locate(buffer, piece, box);
        pieces[{piece.buffer, at.layer, at.expert}].append(
            py::make_tuple(family, layer, taken.has(piece.tensor, box),
                           placeOf(piece, box, at.offset)));
      }
  }

  py::list result;
  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (!isMine(buffer, buffer.ranks))
      continue;
    for (int64_t layer = buffer.layers.lo; layer < buffer.layers.hi; ++layer)
      for (int64_t e = buffer.experts.lo; e < buffer.experts.hi; ++e) {
        py::list aliases;
        for (const std::string &alias : buffer.aliases)
          aliases.append(instanceName(alias, layer, e));
        result.append(py::make_tuple(buffer.chunk,
                                     instanceName(buffer.name, layer, e),
                                     aliases, pieces[{id, layer, e}]));
      }
  }
  return result;
}

} // namespace reshard::python
