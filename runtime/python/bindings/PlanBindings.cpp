// A plan's layouts, expanded to single tensors.

#include "runtime/plan/Files.h"
#include "runtime/plan/Mesh.h"
#include "runtime/plan/Names.h"
#include "runtime/plan/PlanFile.h"
#include "runtime/python/bindings/Bindings.h"

#include <map>

namespace reshard::python {
namespace {

struct LogicalTensor {
  std::string name;
  std::vector<int64_t> shape;
  std::string_view role;
  std::string base;
  std::optional<std::string_view> trainDType;
  std::optional<Encoding> encoding;
};

template <typename Visit>
void forEachMember(Range layers, Range experts, Visit visit) {
  for (int64_t layer = layers.lo; layer < layers.hi; ++layer)
    for (int64_t expert = experts.lo; expert < experts.hi; ++expert)
      visit(layer, expert);
}

std::string_view roleName(TensorRole role) {
  if (role == TensorRole::Weight)
    return "weight";
  return role == TensorRole::BlockScale ? "scale" : "lora";
}

std::vector<LogicalTensor> logicalTensors(const Plan &plan) {
  const Layouts &layouts = plan.layouts;
  std::vector<std::optional<std::string_view>> dtypes(layouts.tensors.size());
  for (const Piece &piece : layouts.pieces)
    if (layouts.bufferOf(piece).side == Side::Train)
      dtypes[piece.tensor] = dtypeName(layouts.bufferOf(piece).dtype);

  std::vector<LogicalTensor> result;
  for (size_t id = 0; id < layouts.tensors.size(); ++id) {
    const Tensor &tensor = layouts.tensors[id];
    std::string base =
        tensor.base == noId ? "" : layouts.tensors[tensor.base].name;
    std::optional<Encoding> encoding;
    if (tensor.role == TensorRole::BlockScale)
      encoding = tensor.encoding;
    for (Range layers : tensor.layers)
      forEachMember(layers, {0, tensor.experts}, [&](int64_t l, int64_t e) {
        result.push_back({instanceName(tensor.name, l, e), tensor.shape,
                          roleName(tensor.role), instanceName(base, l, e),
                          dtypes[id], encoding});
      });
  }
  return result;
}

std::map<std::string, Encoding> encodings(const Plan &plan) {
  std::map<std::string, Encoding> result;
  for (const Tensor &tensor : plan.layouts.tensors)
    if (tensor.role == TensorRole::BlockScale)
      result[plan.layouts.tensors[tensor.base].name] = tensor.encoding;
  return result;
}

bool isOn(const Layouts &layouts, const Buffer &buffer, Id ranks,
          std::string_view side, Rank rank) {
  return sideName(buffer.side) == side && !buffer.isInbox() &&
         contains(layouts.rankSets[ranks], rank);
}

py::list localTensors(const Plan &plan, std::string_view side, Rank rank) {
  const Layouts &layouts = plan.layouts;
  std::map<std::tuple<Id, int64_t, int64_t>, py::list> pieces;
  for (const Piece &piece : layouts.pieces) {
    const Buffer &buffer = layouts.bufferOf(piece);
    if (!isOn(layouts, buffer, piece.ranks, side, rank))
      continue;
    Box box = piece.box;
    forEachMember(box[Layer], box[Expert], [&](int64_t layer, int64_t expert) {
      box[Layer] = {layer, layer + 1};
      box[Expert] = {expert, expert + 1};
      Address at = locate(buffer, piece, box);
      pieces[{piece.buffer, at.layer, at.expert}].append(py::make_tuple(
          instanceName(layouts.tensors[piece.tensor].name, layer, expert),
          std::array{box[Row].lo, box[Row].hi, box[Col].lo, box[Col].hi},
          at.offset, std::array{piece.strides[Row], piece.strides[Col]}));
    });
  }

  py::list result;
  for (Id id = 0; id < std::ssize(layouts.buffers); ++id) {
    const Buffer &buffer = layouts.buffers[id];
    if (isOn(layouts, buffer, buffer.ranks, side, rank))
      forEachMember(buffer.layers, buffer.experts, [&](int64_t l, int64_t e) {
        result.append(py::make_tuple(
            buffer.chunk, instanceName(buffer.name, l, e),
            dtypeName(buffer.dtype), buffer.shape, pieces[{id, l, e}]));
      });
  }
  return result;
}

std::vector<StateKind> offloadedKinds(const Plan &plan) {
  std::vector<StateKind> kinds;
  for (Action action : plan.memory.enter)
    if (std::optional<StateKind> kind = leavingKind(action))
      kinds.push_back(*kind);
  return kinds;
}

} // namespace

void bindPlan(py::module_ &module) {
  module.def("unwrap_name", [](std::string_view name) {
    return unwrapName(name, /*exact=*/true);
  });
  py::enum_<NameKind>(module, "NameKind")
      .value("WEIGHT", NameKind::Weight)
      .value("CACHE", NameKind::Cache)
      .value("EXTRA", NameKind::Extra)
      .value("DERIVED", NameKind::Derived);
  module.def("classify_name", classifyName);
  module.def("refuse_sub_byte", refuseSubByte);
  module.def(
      "write_atomically",
      [](const std::string &path, std::string_view bytes) {
        writeFileAtomically(path, bytes);
      },
      py::call_guard<py::gil_scoped_release>());

  py::enum_<Side>(module, "Side")
      .value("train", Side::Train)
      .value("rollout", Side::Rollout);
  py::enum_<StateKind> kinds(module, "StateKind");
  for (int kind = 0; kind < numStateKinds; ++kind)
    kinds.value(
        std::string(stateKindName(static_cast<StateKind>(kind))).c_str(),
        static_cast<StateKind>(kind));

  py::class_<Mesh>(module, "Mesh")
      .def_readonly("label", &Mesh::label)
      .def_readonly("ranks", &Mesh::ranks)
      .def("ranks_along", ranksAlong)
      .def("rank_at", rankAt)
      .def_property_readonly("axes", [](const Mesh &mesh) {
        py::list axes;
        for (const MeshAxis &axis : mesh.axes)
          axes.append(py::make_tuple(axis.name, axis.size));
        return axes;
      });

  py::class_<Encoding>(module, "Encoding")
      .def_property_readonly("block",
                             [](const Encoding &encoding) {
                               return std::array{encoding.blockRows,
                                                 encoding.blockCols};
                             })
      .def_property_readonly("scale",
                             [](const Encoding &encoding) {
                               return scaleTypeName(encoding.scale);
                             })
      .def_readonly("floor", &Encoding::floor)
      .def_readonly("divides", &Encoding::divides);

  py::class_<LogicalTensor>(module, "LogicalTensor")
      .def_readonly("name", &LogicalTensor::name)
      .def_readonly("shape", &LogicalTensor::shape)
      .def_readonly("role", &LogicalTensor::role)
      .def_readonly("base", &LogicalTensor::base)
      .def_readonly("train_dtype", &LogicalTensor::trainDType)
      .def_readonly("encoding", &LogicalTensor::encoding);

  module.def("plan_checksum", planChecksum);
  py::class_<Plan, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init(&parsePlan))
      .def(py::init(&parsePlanFor))
      .def_property_readonly("replicas",
                             [](const Plan &p) { return p.layouts.replicas; })
      .def_readonly("staging_bytes", &Plan::stagingLimit)
      .def_property_readonly("model",
                             [](const Plan &p) { return p.layouts.model; })
      .def_property_readonly("world_size",
                             [](const Plan &p) { return p.layouts.worldSize; })
      .def_property_readonly("train",
                             [](const Plan &p) { return p.layouts.train; })
      .def_property_readonly("rollout",
                             [](const Plan &p) { return p.layouts.rollout; })
      .def_property_readonly("managed",
                             [](const Plan &p) {
                               return p.memory.rollout ==
                                      RolloutMemory::Managed;
                             })
      .def_property_readonly(
          "replayed",
          [](const Plan &p) { return p.layouts.replayScratch.has_value(); })
      .def_property_readonly(
          "background",
          [](const Plan &p) { return p.mode != SyncMode::Blocking; })
      .def_property_readonly("offloaded", offloadedKinds)
      .def("encodings", encodings)
      .def("tensors", logicalTensors)
      .def("local_tensors", localTensors)
      .def("pieces_by_buffer", piecesByBuffer);
}

} // namespace reshard::python
