#include "runtime/plan/Codec.h"

#include "runtime/plan/Plan_generated.h"

namespace reshard {
namespace {

template <typename Enum> int32_t code(Enum value) {
  return static_cast<int32_t>(value);
}

fb::Range flatten(Range range) { return {range.lo, range.hi}; }
fb::Link flatten(Link link) { return {link.bandwidth, link.latency}; }
fb::Box flatten(const Box &box) {
  return {flatten(box[Layer]), flatten(box[Expert]), flatten(box[Row]),
          flatten(box[Col])};
}
fb::Move flatten(const Move &move) {
  return {flatten(move.box), move.source, move.target, code(move.wire)};
}
fb::Padding flatten(const Padding &padding) {
  return {flatten(padding.elements), padding.buffer, padding.ranks};
}
fb::TrainState flatten(const TrainState &state) {
  return {state.bytes, code(state.kind), state.ranks};
}
fb::HostBuffer flatten(const HostBuffer &buffer) {
  return {buffer.image, buffer.spare, buffer.ranks};
}
fb::Collective flatten(const Collective &collective) {
  return {collective.offset, collective.bytes, code(collective.kind),
          collective.group, collective.root};
}
fb::Action flatten(Action action) {
  return {code(action.kind), code(action.state)};
}

/// Children are written in statements of their own: the order in which
/// arguments are evaluated differs between compilers, and the bytes must not.
class Encoder {
  template <typename T> using Offset = flatbuffers::Offset<T>;

  template <typename T> auto structs(const std::vector<T> &values) {
    std::vector<decltype(flatten(values[0]))> flat;
    flat.reserve(values.size());
    for (const T &value : values)
      flat.push_back(flatten(value));
    return out.CreateVectorOfStructs(flat);
  }

  template <typename T> auto tables(const std::vector<T> &values) {
    std::vector<decltype(write(values[0]))> offsets;
    offsets.reserve(values.size());
    for (const T &value : values)
      offsets.push_back(write(value));
    return out.CreateVector(offsets);
  }

  Offset<flatbuffers::String> write(const std::string &text) {
    return out.CreateString(text);
  }

  Offset<fb::RankSet> write(Ranks ranks) {
    return fb::CreateRankSet(out, out.CreateVector(ranks.data(), ranks.size()));
  }

  Offset<fb::Encoding> write(const Encoding &encoding) {
    if (encoding == Encoding())
      return {};
    return fb::CreateEncoding(out, encoding.blockRows, encoding.blockCols,
                              code(encoding.element), code(encoding.scale),
                              encoding.floor, encoding.divides);
  }

  Offset<fb::Tensor> write(const Tensor &tensor) {
    auto name = write(tensor.name);
    auto shape = out.CreateVector(tensor.shape);
    auto layers = structs(tensor.layers);
    auto encoding = write(tensor.encoding);
    return fb::CreateTensor(out, name, shape, layers, tensor.experts,
                            code(tensor.role), tensor.base, tensor.loraScale,
                            encoding);
  }

  Offset<fb::Buffer> write(const Buffer &buffer) {
    auto name = write(buffer.name);
    auto shape = out.CreateVector(buffer.shape);
    auto aliases = tables(buffer.aliases);
    fb::Range layers = flatten(buffer.layers);
    fb::Range experts = flatten(buffer.experts);
    SharedStorage storage = buffer.storage.value_or(SharedStorage());
    return fb::CreateBuffer(out, code(buffer.side), name, code(buffer.dtype),
                            shape, buffer.ranks, &layers, &experts,
                            buffer.chunk, buffer.slack, aliases, buffer.kept,
                            buffer.batch, code(buffer.use), storage.id,
                            storage.bytes, storage.perLayer);
  }

  Offset<fb::Piece> write(const Piece &piece) {
    auto strides = out.CreateVector(piece.strides.data(), piece.strides.size());
    fb::Box box = flatten(piece.box);
    return fb::CreatePiece(out, piece.buffer, piece.tensor, piece.ranks, &box,
                           piece.firstLayer, piece.firstExpert, piece.offset,
                           strides, piece.scales, piece.loraA, piece.loraB);
  }

  Offset<fb::MeshAxis> write(const MeshAxis &axis) {
    return fb::CreateMeshAxis(out, write(axis.name), axis.size);
  }

  Offset<fb::Mesh> write(const Mesh &mesh) {
    auto label = write(mesh.label);
    auto axes = tables(mesh.axes);
    auto ranks = out.CreateVector(mesh.ranks);
    return fb::CreateMesh(out, label, axes, ranks, mesh.flatStorage);
  }

  Offset<fb::Layouts> write(const Layouts &layouts) {
    std::vector<Ranks> sets;
    sets.reserve(layouts.rankSets.size());
    for (Id id = 0; id < layouts.rankSets.size(); ++id)
      sets.push_back(layouts.rankSets[id]);
    auto model = write(layouts.model);
    auto train = write(layouts.train);
    auto rollout = write(layouts.rollout);
    auto rankSets = tables(sets);
    auto tensors = tables(layouts.tensors);
    auto buffers = tables(layouts.buffers);
    auto pieces = tables(layouts.pieces);
    auto paddings = structs(layouts.paddings);
    auto states = structs(layouts.states);
    Offset<flatbuffers::Vector<int32_t>> replicas;
    if (!layouts.replicas.empty())
      replicas = out.CreateVector(layouts.replicas);
    return fb::CreateLayouts(out, model, layouts.worldSize, train, rollout,
                             rankSets, tensors, buffers, pieces, paddings,
                             states, layouts.replayScratch.value_or(-1),
                             replicas);
  }

  Offset<fb::Cluster> write(const Cluster &cluster) {
    std::array links{flatten(cluster.device), flatten(cluster.pcie),
                     flatten(cluster.local), flatten(cluster.nic)};
    return fb::CreateCluster(out, write(cluster.name), cluster.chosen,
                             cluster.ranksPerHost, cluster.nicsPerHost,
                             cluster.deviceMemory, cluster.hostMemory,
                             cluster.localPeerMemory, cluster.remotePeerMemory,
                             &links[0], &links[1], &links[2], &links[3]);
  }

  Offset<fb::MemoryPlan> write(const MemoryPlan &memory) {
    auto enter = structs(memory.enter);
    auto exit = structs(memory.exit);
    Offset<flatbuffers::Vector<int64_t>> stays;
    if (std::ranges::any_of(memory.enter, &Action::stays))
      stays = out.CreateVector<int64_t>(
          memory.enter.size(), [&](size_t i) { return memory.enter[i].stays; });
    return fb::CreateMemoryPlan(
        out, code(memory.rollout), memory.kvCache, memory.reserve,
        memory.deviceLimit.value_or(-1), memory.hostLimit.value_or(-1), enter,
        exit, memory.device ? code(*memory.device) : -1, stays);
  }

  Offset<fb::Places> write(const Places &places) {
    return fb::CreatePlaces(out, places.ranks,
                            out.CreateVector(places.offsets));
  }

  Offset<fb::Stream> write(const Stream &stream) {
    auto moves = structs(stream.moves);
    auto pack = write(stream.pack);
    auto unpack = write(stream.unpack);
    return fb::CreateStream(out, moves, stream.window, pack, unpack);
  }

  Offset<fb::Send> write(const Send &send) {
    return fb::CreateSend(out, send.stream, send.from, send.offset,
                          write(send.to));
  }

  Offset<fb::Forward> write(const Forward &forward) {
    return fb::CreateForward(out, forward.from, forward.offset, forward.bytes,
                             write(forward.to));
  }

  Offset<fb::Step> write(const Step &step) {
    auto sends = tables(step.sends);
    auto collectives = structs(step.collectives);
    Offset<flatbuffers::Vector<Offset<fb::Forward>>> forwards;
    if (!step.forwards.empty())
      forwards = tables(step.forwards);
    return fb::CreateStep(out, sends, collectives, forwards);
  }

  Offset<fb::Phase> write(const Phase &phase) {
    auto measures = out.CreateVector(phase.measures);
    auto streams = tables(phase.streams);
    auto steps = tables(phase.steps);
    auto relayed = out.CreateVector(phase.relayed);
    return fb::CreatePhase(out, phase.rounds, phase.waits, measures, streams,
                           steps, relayed, phase.pipelined, phase.background);
  }

  flatbuffers::FlatBufferBuilder out;

public:
  std::string finish(const Plan &plan) {
    auto layouts = write(plan.layouts);
    auto cluster = write(plan.cluster);
    auto memory = write(plan.memory);
    auto slotBytes = out.CreateVector(plan.slotBytes);
    auto groups = out.CreateVector(plan.groups);
    auto phases = tables(plan.phases);
    Offset<flatbuffers::Vector<const fb::HostBuffer *>> hostBuffers;
    if (!plan.hostBuffers.empty())
      hostBuffers = structs(plan.hostBuffers);
    out.Finish(fb::CreatePlan(out, layouts, cluster, memory, plan.stagingLimit,
                              plan.slots, slotBytes, groups, phases,
                              code(plan.mode), hostBuffers));
    return {reinterpret_cast<const char *>(out.GetBufferPointer()),
            out.GetSize()};
  }
};

} // namespace

std::string encodePlan(const Plan &plan) { return Encoder().finish(plan); }

} // namespace reshard
