// Accessors of the ops, and the names of their results.

#include "dialect/Clusters.h"
#include "dialect/Dialect.h"
#include "dialect/LayoutAlgebra.h"
#include "runtime/plan/Mesh.h"
#include "runtime/plan/Slices.h"

using namespace mlir;

namespace reshard::ir {
namespace {

bool lists(ArrayAttr words, StringRef word) {
  return words && llvm::is_contained(words.getAsValueRange<StringAttr>(), word);
}

/// `model.layers.{layer}.mlp.up_proj.weight` gives `up_proj`.
std::string shortName(StringRef name) {
  name.consume_back(".weight");
  bool isBias = name.consume_back(".bias");
  std::string result = name.substr(name.rfind('.') + 1).str();
  llvm::erase_if(result, [](char c) { return c == '{' || c == '}'; });
  return isBias ? result + "_bias" : result;
}

} // namespace

Level TransitionOp::level() {
  return getLevel().value_or(levelAfter(getAfter().value_or(Stage::Import)));
}

std::vector<Rank> TransitionOp::servedRanks() {
  auto rollout = llvm::find_if(getOps<MeshOp>(), [](MeshOp mesh) {
    return mesh.getSide() == Side::Rollout;
  });
  return ranksOfEngines((*rollout).describe(),
                        getReplicas().value_or(ArrayRef<int32_t>()));
}

bool TransitionOp::enables(Optimization optimization) {
  return !lists(getDisabledAttr(), keywordOf(optimization));
}

bool TransitionOp::offloads(StateKind kind) {
  return lists(getOffloadedAttr(), keywordOf(kind));
}

Cluster TransitionOp::cluster() {
  auto clusters = getOps<ClusterOp>();
  return clusters.empty() ? defaultCluster() : (*clusters.begin()).describe();
}

Cluster ClusterOp::describe() {
  auto link = [](ArrayRef<double> pair) { return Link{pair[0], pair[1]}; };
  return {getLabel().str(),     /*chosen=*/true,       getRanksPerHost(),
          getNicsPerHost(),     getDeviceMemory(),     getHostMemory(),
          getLocalPeerMemory(), getRemotePeerMemory(), link(getDevice()),
          link(getPcie()),      link(getLocal()),      link(getNic())};
}

SyncMode TransitionOp::mode() {
  if (getDelta())
    return SyncMode::Delta;
  return getBackground() ? SyncMode::Background : SyncMode::Blocking;
}

Mesh MeshOp::describe() {
  Mesh mesh{getLabel().str(), {}, getRanks().vec(), getFlat()};
  for (auto [name, size] :
       llvm::zip(getAxes().getAsValueRange<StringAttr>(), getSizes()))
    mesh.axes.push_back({name.str(), size});
  return mesh;
}

Tensor TensorOp::describe() {
  Tensor tensor{.name = getLabel().str(),
                .shape = getShape().vec(),
                .experts = getExperts().value_or(1),
                .role = role(),
                .encoding = encoding()};
  if (auto ends = getLayers()) {
    tensor.layers.clear();
    for (size_t i = 0; i + 1 < ends->size(); i += 2)
      tensor.layers.push_back({(*ends)[i], (*ends)[i + 1]});
  }
  if (FloatAttr scale = getLoraScaleAttr())
    tensor.loraScale = scale.getValueAsDouble();
  return tensor;
}

Buffer BufferOp::describe() {
  Buffer buffer{.side = getSide(),
                .name = getLabel().str(),
                .dtype = getDtype(),
                .shape = getShape().vec(),
                .layers = getLayers().value_or(Range{}),
                .experts = getExperts().value_or(Range{}),
                .chunk = getChunk().value_or(0),
                .slack = getSlack().value_or(0),
                .kept = getKept().value_or(0),
                .batch = getBatch().value_or(0),
                .use = fromKeyword<BufferUse>(getUse().value_or(""))
                           .value_or(BufferUse::Direct)};
  if (std::optional<Id> id = getStorage())
    buffer.storage = {*id, getStorageBytes().value_or(0), getStoragePerLayer()};
  if (ArrayAttr aliases = getAliasesAttr())
    for (StringRef alias : aliases.getAsValueRange<StringAttr>())
      buffer.aliases.push_back(alias.str());
  return buffer;
}

TensorOp PieceOp::tensorOp() { return getTensor().getDefiningOp<TensorOp>(); }

BufferOp PieceOp::bufferOp() { return getBuffer().getDefiningOp<BufferOp>(); }

RanksAttr PieceOp::holders() {
  return getOnAttr() ? getOnAttr() : bufferOp().getRanksAttr();
}

Reading PieceOp::reading() {
  BufferOp buffer = bufferOp();
  Reading result{getLora().empty() ? buffer.getDtype() : DType::F32};
  if (Value scales = getScales())
    result.encoding = scales.getDefiningOp<PieceOp>().tensorOp().encoding();
  if (buffer.getSide() == Side::Workspace &&
      tensorOp().role() == TensorRole::BlockScale)
    result.scale = tensorOp().encoding().scale;
  return result;
}

Piece PieceOp::describe() {
  Piece piece = densePiece(bufferOp().describe(), getBox());
  piece.offset = getOffset().value_or(0);
  piece.firstLayer = getFirstLayer().value_or(piece.firstLayer);
  piece.firstExpert = getFirstExpert().value_or(piece.firstExpert);
  if (auto strides = getStrides())
    llvm::copy(*strides, piece.strides.begin());
  return piece;
}

PieceOp MoveOp::sourceOp() { return getSource().getDefiningOp<PieceOp>(); }

PieceOp MoveOp::targetOp() { return getTarget().getDefiningOp<PieceOp>(); }

MoveOp StreamOp::lead() { return getMoves().front().getDefiningOp<MoveOp>(); }

int64_t StreamOp::bytes() {
  int64_t total = 0;
  for (Value value : getMoves()) {
    auto op = value.getDefiningOp<MoveOp>();
    Move move{.box = op.getBox(), .wire = op.getWire()};
    total += streamBytes({&move, 1});
  }
  return total;
}

void TensorOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), shortName(getLabel()));
}

void BufferOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(),
          std::string(keywordOf(getSide())) + "." + shortName(getLabel()));
}

void PieceOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "piece");
}

void MoveOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "move");
}

void StreamOp::getAsmResultNames(OpAsmSetValueNameFn setName) {
  setName(getResult(), "stream");
}

} // namespace reshard::ir
