#include "dialect/LayoutsIR.h"

#include "dialect/LayoutAlgebra.h"
#include "runtime/plan/PlanFile.h"

using namespace mlir;

namespace reshard::ir {
namespace {

IntegerAttr unlessDefault(Builder &builder, int64_t value, int64_t usual) {
  return value == usual ? nullptr : builder.getI64IntegerAttr(value);
}

RangeAttr unlessDefault(Builder &builder, Range range) {
  return range == Range{} ? nullptr
                          : RangeAttr::get(builder.getContext(), range);
}

/// What the user calls an op, within what they call its origin.
Location named(StringRef name, Location within) {
  return NameLoc::get(StringAttr::get(within.getContext(), name), within);
}

void buildMesh(OpBuilder &builder, Location loc, Side side, const Mesh &mesh) {
  SmallVector<StringRef> axes;
  SmallVector<int32_t> sizes;
  for (const MeshAxis &axis : mesh.axes) {
    axes.push_back(axis.name);
    sizes.push_back(axis.size);
  }
  MeshOp::create(builder, named(mesh.label, loc), side, mesh.label,
                 builder.getStrArrayAttr(axes), sizes, mesh.ranks,
                 mesh.flatStorage);
}

/// Builds each op just before its first use, so that the IR reads tensor by
/// tensor.
class LayoutsBuilder {
public:
  LayoutsBuilder(OpBuilder &builder, Location loc, const Layouts &layouts)
      : builder(builder), loc(loc), layouts(layouts),
        tensors(layouts.tensors.size()), buffers(layouts.buffers.size()),
        rankSets(layouts.rankSets.size()) {}

  void build() {
    std::vector<std::vector<const Piece *>> piecesOf(layouts.tensors.size());
    for (const Piece &piece : layouts.pieces)
      if (layouts.bufferOf(piece).side != Side::Workspace)
        piecesOf[piece.tensor].push_back(&piece);
    for (Id id = 0; id < std::ssize(tensors); ++id) {
      Value value = tensor(id);
      for (const Piece *piece : piecesOf[id])
        buildPiece(builder, *piece, value, buffer(piece->buffer),
                   ranks(piece->ranks));
    }
    for (Id id = 0; id < std::ssize(buffers); ++id)
      if (layouts.buffers[id].side != Side::Workspace)
        buffer(id);
    for (const Padding &padding : layouts.paddings)
      PadOp::create(builder, buffer(padding.buffer).getLoc(),
                    buffer(padding.buffer), padding.elements,
                    ranks(padding.ranks).getValue());
    for (const TrainState &state : layouts.states)
      StateOp::create(builder, named(layouts.train.label, loc), state.kind,
                      state.bytes, ranks(state.ranks).getValue());
  }

private:
  RanksAttr ranks(Id id) {
    Ranks set = layouts.rankSets[id];
    if (!rankSets[id])
      rankSets[id] =
          RanksAttr::get(builder.getContext(), {set.data(), set.size()});
    return rankSets[id];
  }

  BufferOp buffer(Id id) {
    const Buffer &plain = layouts.buffers[id];
    const Mesh &mesh =
        plain.side == Side::Train ? layouts.train : layouts.rollout;
    if (!buffers[id])
      buffers[id] =
          buildBuffer(builder, named(plain.name, named(mesh.label, loc)), plain,
                      ranks(plain.ranks));
    return buffers[id];
  }

  Value tensor(Id id) {
    if (tensors[id])
      return tensors[id];
    const Tensor &plain = layouts.tensors[id];
    bool derived = plain.role != TensorRole::Weight;
    SmallVector<int64_t> ends;
    for (Range run : plain.layers)
      ends.append({run.lo, run.hi});
    return tensors[id] = TensorOp::create(
               builder, named(plain.name, loc), builder.getType<TensorType>(),
               plain.name, plain.shape,
               plain.layers == std::vector{Range{}}
                   ? nullptr
                   : builder.getDenseI64ArrayAttr(ends),
               unlessDefault(builder, plain.experts, 1),
               derived ? RoleAttr::get(builder.getContext(), plain.role)
                       : nullptr,
               derived ? tensor(plain.base) : nullptr,
               plain.loraScale == 0 ? nullptr
                                    : builder.getF64FloatAttr(plain.loraScale),
               plain.encoding == Encoding()
                   ? nullptr
                   : EncodingAttr::get(builder.getContext(), plain.encoding));
  }

  OpBuilder &builder;
  Location loc;
  const Layouts &layouts;
  std::vector<Value> tensors;
  std::vector<BufferOp> buffers;
  std::vector<RanksAttr> rankSets;
};

} // namespace

TransitionOp buildTransition(OpBuilder &builder, Location loc,
                             const Layouts &layouts) {
  auto transition = TransitionOp::create(
      builder, loc, TypeRange(), ValueRange(), ArrayRef<NamedAttribute>());
  transition.setVersion(planFormatVersion);
  transition.setLevel(Level::Layouts);
  transition.setModel(layouts.model);
  transition.setWorldSize(layouts.worldSize);
  transition.setReplayScratch(layouts.replayScratch);
  if (!layouts.replicas.empty())
    transition.setReplicas(ArrayRef(layouts.replicas));
  OpBuilder body =
      OpBuilder::atBlockEnd(&transition.getContents().emplaceBlock());
  buildMesh(body, loc, Side::Train, layouts.train);
  buildMesh(body, loc, Side::Rollout, layouts.rollout);
  LayoutsBuilder(body, loc, layouts).build();
  return transition;
}

void setCluster(TransitionOp transition, const Cluster &cluster) {
  for (ClusterOp old :
       llvm::make_early_inc_range(transition.getOps<ClusterOp>()))
    old.erase();
  auto pair = [](Link link) {
    return std::array{link.bandwidth, link.latency};
  };
  OpBuilder builder = OpBuilder::atBlockBegin(transition.getBody());
  ClusterOp::create(
      builder, transition.getLoc(), cluster.name, cluster.ranksPerHost,
      cluster.nicsPerHost, cluster.deviceMemory, cluster.hostMemory,
      cluster.localPeerMemory, cluster.remotePeerMemory, pair(cluster.device),
      pair(cluster.pcie), pair(cluster.local), pair(cluster.nic));
}

BufferOp buildBuffer(OpBuilder &builder, Location loc, const Buffer &buffer,
                     RanksAttr ranks) {
  SmallVector<StringRef> aliases(buffer.aliases.begin(), buffer.aliases.end());
  const std::optional<SharedStorage> &storage = buffer.storage;
  return BufferOp::create(
      builder, loc, builder.getType<BufferType>(), buffer.side, buffer.name,
      buffer.shape, buffer.dtype, ranks.getValue(),
      unlessDefault(builder, buffer.layers),
      unlessDefault(builder, buffer.experts),
      buffer.chunk == 0 ? nullptr : builder.getI32IntegerAttr(buffer.chunk),
      unlessDefault(builder, buffer.slack, 0),
      aliases.empty() ? nullptr : builder.getStrArrayAttr(aliases),
      unlessDefault(builder, buffer.kept, 0),
      buffer.isInbox() ? builder.getI32IntegerAttr(buffer.batch) : nullptr,
      buffer.use == BufferUse::Direct
          ? nullptr
          : builder.getStringAttr(keywordOf(buffer.use)),
      storage ? builder.getI32IntegerAttr(storage->id) : nullptr,
      storage ? builder.getI64IntegerAttr(storage->bytes) : nullptr,
      storage && storage->perLayer);
}

PieceOp buildPiece(OpBuilder &builder, const Piece &piece, Value tensor,
                   BufferOp buffer, RanksAttr ranks) {
  Buffer plain = buffer.describe();
  Piece usual = densePiece(plain, piece.box);
  // The stride of a dimension of size 1 means nothing.
  bool dense = llvm::all_of(llvm::seq(numDims), [&](int dim) {
    return piece.box[dim].size() == 1 ||
           piece.strides[dim] == usual.strides[dim];
  });
  return PieceOp::create(
      builder, buffer.getLoc(), builder.getType<PieceType>(), tensor, piece.box,
      buffer, ranks == buffer.getRanksAttr() ? nullptr : ranks,
      unlessDefault(builder, piece.offset, 0),
      dense ? nullptr : builder.getDenseI64ArrayAttr(piece.strides),
      plain.perLayer()
          ? unlessDefault(builder, piece.firstLayer, usual.firstLayer)
          : nullptr,
      plain.perExpert()
          ? unlessDefault(builder, piece.firstExpert, usual.firstExpert)
          : nullptr,
      /*scales=*/nullptr, /*lora=*/ValueRange());
}

LayoutsReader::LayoutsReader(TransitionOp transition) {
  layouts.model = transition.getModel().str();
  layouts.worldSize = transition.getWorldSize();
  layouts.replayScratch = transition.getReplayScratch();
  layouts.replicas =
      transition.getReplicas().value_or(ArrayRef<int32_t>()).vec();
  makeSet(layouts.replicas);
  for (Operation &op : *transition.getBody()) {
    if (auto piece = dyn_cast<PieceOp>(op)) {
      read(piece);
    } else if (auto tensor = dyn_cast<TensorOp>(op)) {
      ids[tensor] = std::ssize(layouts.tensors);
      layouts.tensors.emplace_back(tensor.describe()).base =
          idOf(tensor.getBase());
    } else if (auto buffer = dyn_cast<BufferOp>(op)) {
      ids[buffer] = std::ssize(layouts.buffers);
      layouts.buffers.emplace_back(buffer.describe()).ranks =
          intern(buffer.getRanksAttr());
    } else if (auto mesh = dyn_cast<MeshOp>(op)) {
      (mesh.getSide() == Side::Train ? layouts.train : layouts.rollout) =
          mesh.describe();
    } else if (auto pad = dyn_cast<PadOp>(op)) {
      layouts.paddings.push_back({idOf(pad.getBuffer()),
                                  intern(pad.getRanksAttr()),
                                  pad.getElements()});
    } else if (auto state = dyn_cast<StateOp>(op)) {
      layouts.states.push_back(
          {state.getKind(), intern(state.getRanksAttr()), state.getBytes()});
    }
  }
}

void LayoutsReader::read(PieceOp op) {
  ids[op] = std::ssize(layouts.pieces);
  Piece &piece = layouts.pieces.emplace_back(op.describe());
  piece.buffer = idOf(op.getBuffer());
  piece.tensor = idOf(op.getTensor());
  piece.ranks = intern(op.holders());
  piece.scales = idOf(op.getScales());
  if (!op.getLora().empty()) {
    piece.loraA = idOf(op.getLora()[0]);
    piece.loraB = idOf(op.getLora()[1]);
  }
}

Id LayoutsReader::intern(RanksAttr ranks) {
  auto [entry, isNew] = rankSets.try_emplace(ranks);
  if (isNew)
    entry->second = layouts.rankSets.intern(ranks.getValue().vec());
  return entry->second;
}

} // namespace reshard::ir
