// Resolves the caller's names and checks the tensors against the plan.

#include "runtime/core/binding/TensorTable.h"

#include "runtime/core/binding/IdleEnds.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Names.h"

#include <numeric>
#include <unordered_map>

namespace reshard {
namespace {

std::string formatList(std::span<const int64_t> values) {
  std::string text;
  for (int64_t value : values)
    text += concat(text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

bool sameMemory(const LocalTensor &a, const LocalTensor &b) {
  return a.storage == b.storage && a.storageOffset == b.storageOffset &&
         a.dtype == b.dtype && a.shape == b.shape &&
         Geometry::of(a) == Geometry::of(b);
}

/// Whether two elements may be at one address, as after `expand`.
bool overlapsItself(const Geometry &geometry) {
  std::vector<std::pair<int64_t, int64_t>> dims;
  dims.reserve(geometry.sizes.size());
  for (size_t dim = 0; dim < geometry.sizes.size(); ++dim)
    dims.emplace_back(geometry.strides[dim], geometry.sizes[dim]);
  std::ranges::sort(dims);
  int64_t span = 1;
  for (auto [stride, size] : dims) {
    if (stride < span)
      return true;
    span += stride * (size - 1);
  }
  return false;
}

} // namespace

class Matcher {
public:
  Matcher(TensorTable &table, const std::vector<LocalTensor> &tensors)
      : table(table), layouts(table.layouts), tensors(tensors) {}

  std::vector<std::string> run();

private:
  template <typename... Parts> void complain(const Parts &...parts) {
    problems.push_back(concat(sideName(table.side), ' ', parts...));
  }
  /// As above for the first tensor with `fault`. Later ones only add their
  /// names.
  template <typename... Parts>
  void complainOnce(const std::string &fault, const std::string &name,
                    const Parts &...parts) {
    auto [known, isNew] = faults.try_emplace(fault, Fault{problems.size()});
    if (isNew)
      complain(name.find(" and ") == name.npos ? "tensor " : "tensors ", name,
               parts...);
    else
      known->second.others.push_back(name);
  }
  static std::string keyOf(int32_t chunk, const std::string &name) {
    return std::to_string(chunk) + ':' + name;
  }

  void listNames();
  void assign(Id tensor);
  void check(Id entry);
  void checkPieces();
  void checkOverlaps();
  void listStrangers();
  void listOthers();
  void addTwins(Id read, Id other);

  struct Fault {
    size_t problem = 0;
    std::vector<std::string> others;
  };

  TensorTable &table;
  const Layouts &layouts;
  const std::vector<LocalTensor> &tensors;
  std::unordered_map<std::string, Id> entriesByName;
  std::vector<Id> strangers;
  std::vector<std::string> problems;
  std::map<std::string, Fault> faults;
  /// Tensors that stand for an entry that has another one.
  std::vector<std::pair<Id, Id>> spares;
};

void Matcher::listNames() {
  for (auto [id, first] : table.firstEntries) {
    const Buffer &buffer = layouts.buffers[id];
    if (buffer.isInbox()) {
      table.entries.push_back({id});
      continue;
    }
    std::vector<std::string> names{unwrapName(buffer.name)};
    for (const std::string &alias : buffer.aliases)
      names.push_back(unwrapName(alias));
    for (int64_t layer = buffer.layers.lo; layer < buffer.layers.hi; ++layer)
      for (int64_t e = buffer.experts.lo; e < buffer.experts.hi; ++e) {
        for (const std::string &name : names)
          entriesByName.emplace(
              keyOf(buffer.chunk, instanceName(name, layer, e)),
              table.entries.size());
        table.entries.push_back({id});
      }
  }
}

void Matcher::assign(Id index) {
  const LocalTensor &tensor = tensors[index];
  if ((!tensor.strides.empty() &&
       tensor.strides.size() != tensor.shape.size()) ||
      std::ranges::any_of(tensor.strides, [](int64_t s) { return s < 0; }))
    return complainOnce("strides", tensor.name, " has strides ",
                        formatList(tensor.strides), " for shape ",
                        formatList(tensor.shape),
                        "; expected one for each dimension, none negative");
  auto found = entriesByName.find(keyOf(tensor.chunk, unwrapName(tensor.name)));
  if (found == entriesByName.end()) {
    // What is trained is no cache, whatever its name.
    bool trained = table.side == Side::Train && tensor.trained;
    if (!tensor.optional && (trained || !needsNoSync(tensor.name)))
      strangers.push_back(index);
    return;
  }
  TensorEntry &entry = table.entries[found->second];
  if (entry.tensor == noId) {
    entry.tensor = index;
    return;
  }
  const LocalTensor &first = tensors[entry.tensor];
  if (Geometry::of(tensor).span() == 0)
    return;
  // A checkpoint may hold a tied weight twice. The plan reads it by its own
  // name, but it would write only one of a rollout's two copies, and two that
  // are trained drift apart.
  std::string own = unwrapName(layouts.buffers[entry.buffer].name);
  if (!sameMemory(first, tensor) &&
      (table.side == Side::Rollout || first.trained || tensor.trained ||
       unwrapName(first.name) == unwrapName(tensor.name)))
    return complainOnce(
        "copies", concat(first.name, " and ", tensor.name),
        " are one tensor in the plan but separate copies here, so one "
        "would go stale; tie them or pass only one");
  bool isOwn = table.side == Side::Train && unwrapName(tensor.name) == own;
  spares.emplace_back(found->second,
                      isOwn ? std::exchange(entry.tensor, index) : index);
}

void Matcher::addTwins(Id read, Id other) {
  if (table.side == Side::Train)
    table.twins.push_back(
        {read, other,
         concat(tensors[read].name, " and ", tensors[other].name)});
}

void Matcher::check(Id index) {
  TensorEntry &entry = table.entries[index];
  const Buffer &buffer = layouts.buffers[entry.buffer];
  const LocalTensor &tensor = tensors[entry.tensor];
  Geometry geometry = Geometry::of(tensor);
  entry.storage = tensor.storage;
  // Frameworks disagree on the shape of a shard with no elements.
  if (buffer.elements() == 0 && geometry.span() == 0)
    return;
  if (tensor.shape != buffer.shape)
    return complainOnce("shape", tensor.name, " has shape ",
                        formatList(tensor.shape), " but the plan expects ",
                        formatList(buffer.shape));
  if (tensor.dtype != buffer.dtype) {
    std::string fault = concat(
        " is ", tensor.dtype ? dtypeName(*tensor.dtype) : tensor.otherDType,
        " but the plan expects ", dtypeName(buffer.dtype));
    return complainOnce(fault, tensor.name, fault,
                        "; convert it, set dtype= in the layout, or read the "
                        "layout from the live model");
  }
  if (table.side == Side::Rollout && overlapsItself(geometry))
    return complainOnce("overlap", tensor.name, " has strides ",
                        formatList(tensor.strides),
                        ", so its elements overlap; make it contiguous");
  entry.bytes = geometry.span() * byteWidth(buffer.dtype);
  if (!geometry.contiguous())
    table.strided[index] = std::move(geometry);
}

void Matcher::checkPieces() {
  for (const Piece &piece : layouts.pieces) {
    if (!table.firstEntries.contains(piece.buffer) ||
        !contains(layouts.rankSets[piece.ranks], table.rank))
      continue;
    const Buffer &buffer = layouts.bufferOf(piece);
    forEachMember(buffer, piece, [&](const Box &box) {
      Address address = locate(buffer, piece, box);
      Id entry = table.entryOf(piece.buffer, address.layer, address.expert);
      const Geometry *geometry = table.geometryOf(entry);
      Operand operand = contiguousOperand(buffer, piece, box);
      if (!geometry || geometry->unravel(operand, box))
        return;
      const LocalTensor &tensor = tensors[table.entries[entry].tensor];
      complainOnce("spacing", tensor.name, " has strides ",
                   formatList(tensor.strides), ", under which its part of ",
                   layouts.tensors[piece.tensor].name,
                   " is not evenly spaced; make it contiguous");
      table.strided.erase(entry);
    });
  }
}

/// Finds tensors that the plan writes separately but that share memory. Strided
/// ones may interleave, so for them only equal starts count.
void Matcher::checkOverlaps() {
  auto placeOf = [&](Id entry) {
    const LocalTensor &tensor = tensors[table.entries[entry].tensor];
    return std::pair(tensor.storage, tensor.storageOffset);
  };
  std::vector<Id> order(table.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order,
                [&](Id entry) { return table.entries[entry].bytes == 0; });
  std::ranges::stable_sort(order, {}, placeOf);
  for (size_t i = 1; i < order.size(); ++i) {
    auto [storage, offset] = placeOf(order[i - 1]);
    int64_t dense =
        table.geometryOf(order[i - 1]) ? 1 : table.entries[order[i - 1]].bytes;
    if (placeOf(order[i]) < std::pair(storage, offset + dense))
      complainOnce(
          "sharing",
          concat(table.nameOf(order[i - 1]), " and ", table.nameOf(order[i])),
          " share memory, but the plan writes them separately; untie "
          "them, or compile for a model that ties them");
  }
}

void Matcher::listStrangers() {
  std::string names;
  for (Id index : strangers) {
    const LocalTensor &tensor = tensors[index];
    auto twin =
        std::ranges::find_if(table.entries, [&](const TensorEntry &entry) {
          return entry.bytes > 0 && entry.storage == tensor.storage &&
                 sameMemory(tensors[entry.tensor], tensor);
        });
    if (twin != table.entries.end())
      addTwins(twin->tensor, index);
    else
      names +=
          concat(names.empty() ? "" : ", ", tensor.name,
                 tensor.chunk ? concat(" (chunk ", tensor.chunk, ')') : "");
  }
  if (!names.empty())
    complain("tensors that the plan does not know: ", names);
}

void Matcher::listOthers() {
  constexpr size_t shown = 3;
  for (auto &[key, fault] : faults) {
    size_t count = fault.others.size();
    if (count > shown + 1) {
      fault.others.resize(shown);
      fault.others.push_back(concat(count - shown, " more"));
    }
    if (count > 0)
      problems[fault.problem] +=
          concat(" (likewise ", listOf(fault.others, "and"), ')');
  }
}

std::vector<std::string> Matcher::run() {
  listNames();
  for (Id index = 0; index < std::ssize(tensors); ++index)
    assign(index);
  std::string missing;
  for (Id entry = 0; entry < table.size(); ++entry) {
    if (table.entries[entry].tensor != noId)
      check(entry);
    else if (const Buffer &buffer =
                 layouts.buffers[table.entries[entry].buffer];
             buffer.elements() > 0 && !buffer.isInbox() &&
             !isIdleEnd(layouts, buffer, table.rank))
      missing += (missing.empty() ? "" : ", ") + table.nameOf(entry);
  }
  if (!missing.empty())
    complain("tensors that the plan needs are missing: ", missing);
  listStrangers();
  for (auto [entry, spare] : spares)
    addTwins(table.entries[entry].tensor, spare);
  if (!table.strided.empty())
    checkPieces();
  if (table.side == Side::Rollout)
    checkOverlaps();
  listOthers();
  return problems;
}

std::vector<std::string>
TensorTable::match(const std::vector<LocalTensor> &tensors) {
  return Matcher(*this, tensors).run();
}

} // namespace reshard
