#include "runtime/plan/Error.h"
#include "runtime/plan/Mesh.h"
#include "runtime/plan/Validate.h"

#include <cmath>

namespace reshard {
namespace {

/// True if no size is below `least` and their product is within the limit.
bool isBounded(std::span<const int64_t> sizes, int64_t factor, int64_t least) {
  for (int64_t size : sizes) {
    if (size < least || size > maxFamilyElements / factor)
      return false;
    factor *= std::max<int64_t>(size, 1);
  }
  return true;
}

bool isWithin(Range range, int64_t limit) {
  return !range.empty() && Range{0, limit}.contains(range);
}

void validateDerivation(const Layouts &layouts, const Tensor &tensor) {
  if (tensor.role == TensorRole::Weight)
    return;
  validateId(tensor.base, layouts.tensors.size(), "tensor");
  const Tensor &base = layouts.tensors[tensor.base];
  Box expected = base.bounds();
  if (tensor.role == TensorRole::BlockScale)
    expected = blocksOf(expected, tensor.encoding);
  else if (tensor.role == TensorRole::LoraA)
    expected[Row] = {0, tensor.rows()};
  else
    expected[Col] = {0, tensor.cols()};
  // An adapter may be on some of the layers only.
  if (tensor.role != TensorRole::BlockScale &&
      expected[Layer].contains(tensor.bounds()[Layer]))
    expected[Layer] = tensor.bounds()[Layer];
  if (base.role != TensorRole::Weight || tensor.bounds() != expected)
    refuse("tensor ", tensor.name, " is ", tensor.bounds(), ", but to go with ",
           base.name, " it must be ", expected);
}

void validateHolders(const Layouts &layouts, Id ranks, Id holders,
                     const Buffer &buffer) {
  validateId(ranks, layouts.rankSets.size(), "rank set");
  if (!layouts.rankSets.includes(holders, ranks))
    refuse("ranks ", formatRanks(layouts.rankSets[ranks]), " use buffer ",
           buffer.name, ", which only ", formatRanks(layouts.rankSets[holders]),
           " have");
}

/// Checks a workspace piece that a train piece's transform reads.
void validateOperand(const Layouts &layouts, const Piece &piece, Id id,
                     TensorRole role) {
  if (id == noId)
    return;
  validateId(id, layouts.pieces.size(), "piece");
  const Piece &operand = layouts.pieces[id];
  const Tensor &tensor = layouts.tensors[operand.tensor];
  const Buffer &buffer = layouts.bufferOf(operand);
  Box needed = piece.box;
  if (role == TensorRole::BlockScale)
    needed = blocksOf(needed, tensor.encoding);
  else if (role == TensorRole::LoraA)
    needed[Row] = {0, tensor.rows()};
  else
    needed[Col] = {0, tensor.cols()};
  if (buffer.side != Side::Workspace || tensor.role != role ||
      tensor.base != piece.tensor || !operand.box.contains(needed) ||
      layouts.bufferOf(piece).side != Side::Train ||
      !isCastable(layouts.bufferOf(piece).dtype))
    refuse("a piece of ", layouts.tensors[piece.tensor].name, " needs ", needed,
           " of its operand in workspace, but has ", tensor.name, " ",
           operand.box);
  validateHolders(layouts, piece.ranks, operand.ranks, buffer);
}

void validateOperands(const Layouts &layouts, const Piece &piece) {
  validateOperand(layouts, piece, piece.scales, TensorRole::BlockScale);
  validateOperand(layouts, piece, piece.loraA, TensorRole::LoraA);
  validateOperand(layouts, piece, piece.loraB, TensorRole::LoraB);
  if (piece.loraA == noId && piece.loraB == noId)
    return;
  if (piece.loraA == noId || piece.loraB == noId ||
      layouts.pieces[piece.loraA].box[Row] !=
          layouts.pieces[piece.loraB].box[Col])
    refuse("a piece of ", layouts.tensors[piece.tensor].name,
           " needs two LoRA factors of one rank");
}

void validateUse(const Buffer &buffer) {
  bool isDirect = buffer.use == BufferUse::Direct;
  if (buffer.side != Side::Rollout &&
      (buffer.kept != 0 || buffer.batch != 0 || !isDirect))
    refuse(
        "buffer ", buffer.name,
        " has `kept`, `batch` or `use`, which are only for the rollout side");
  if (buffer.kept < 0 || buffer.kept > buffer.elements())
    refuse("buffer ", buffer.name, " cannot keep ", buffer.kept, " of its ",
           buffer.elements(), " elements");
  if (buffer.batch != 0 &&
      (buffer.batch < 0 || isDirect || buffer.kept != 0 || buffer.storage ||
       buffer.perLayer() || buffer.perExpert()))
    refuse("inbox ", buffer.name,
           " needs a batch from 1 up, a `use` of replay or loader, and no kept "
           "elements, storage or placeholder");
}

void validateStorage(const Buffer &buffer, const SharedStorage &storage) {
  if (buffer.side == Side::Workspace || storage.id < 0 || storage.bytes < 0 ||
      storage.bytes > maxFamilyElements)
    refuse("buffer ", buffer.name, " cannot be in storage ", storage.id, " of ",
           storage.bytes, " bytes");
  if (storage.perLayer && !buffer.perLayer())
    refuse("buffer ", buffer.name, " has a storage for each layer, but no ",
           layerPlaceholder, " in its name");
}

/// What buffers must agree on, with each other and with the layouts.
void validateSharing(const Layouts &layouts) {
  int64_t scratch = layouts.replayScratch.value_or(0);
  if (scratch < 0 || scratch > maxFamilyElements)
    refuse("a replay cannot take ", scratch, " bytes of scratch");
  std::map<std::pair<Side, Id>, const Buffer *> firsts;
  for (const Buffer &buffer : layouts.buffers) {
    if (buffer.use != BufferUse::Direct && !layouts.replayScratch)
      refuse("buffer ", buffer.name, " is for the ", bufferUseName(buffer.use),
             ", but the layout has no replay; give it one, with its scratch");
    if (!buffer.storage)
      continue;
    const Buffer &first =
        *firsts.try_emplace({buffer.side, buffer.storage->id}, &buffer)
             .first->second;
    if (first.storage != buffer.storage)
      refuse("buffers ", first.name, " and ", buffer.name,
             " disagree on storage ", buffer.storage->id);
  }
}

} // namespace

void validateId(Id id, size_t count, const char *what) {
  if (id < 0 || static_cast<size_t>(id) >= count)
    refuse("malformed plan: ", what, " ", id, " does not exist");
}

void validate(const Mesh &mesh, int32_t worldSize) {
  std::vector<Rank> ranks = mesh.ranks;
  std::ranges::sort(ranks);
  if (ranks.empty() || ranks.front() < 0 || ranks.back() >= worldSize ||
      std::ranges::adjacent_find(ranks) != ranks.end())
    refuse("layout ", mesh.label, " needs distinct ranks below ", worldSize);
  int64_t positions = 1;
  for (const MeshAxis &axis : mesh.axes)
    positions = std::clamp<int64_t>(positions * axis.size, 0, maxRanks + 1);
  if (positions != std::ssize(ranks))
    refuse("the axes of layout ", mesh.label, " do not multiply to its ",
           ranks.size(), " ranks");
}

void validate(const Tensor &tensor) {
  int64_t next = 0;
  for (Range layers : tensor.layers) {
    if (layers.lo < next || !isWithin(layers, maxLayers))
      refuse("the layers of ", tensor.name, " must ascend from 0 to at most ",
             maxLayers, ", but include ", layers);
    next = layers.hi;
  }
  if (next == 0 || !isWithin({0, tensor.experts}, maxExperts))
    refuse("tensor ", tensor.name, " needs at least one layer and from 1 to ",
           maxExperts, " experts");
  if (!isBounded(tensor.shape, next * tensor.experts, 1))
    refuse("tensor ", tensor.name, " needs positive sizes and at most ",
           maxFamilyElements, " elements");
  if (!std::isfinite(tensor.loraScale))
    refuse("the LoRA scale of ", tensor.name, " must be finite");
  validate(tensor.encoding);
}

void validate(const Buffer &buffer) {
  if (!isWithin(buffer.layers, maxLayers) ||
      !isWithin(buffer.experts, maxExperts) ||
      (!buffer.perLayer() && buffer.layers != Range{}) ||
      (!buffer.perExpert() && buffer.experts != Range{}))
    refuse("buffer ", buffer.name, " cannot have layers ", buffer.layers,
           " and experts ", buffer.experts,
           "; each needs its placeholder in the name");
  if (buffer.members() > maxMembers)
    refuse("buffer ", buffer.name, " stands for ", buffer.members(),
           " tensors; the limit is ", maxMembers);
  if (!isBounded(buffer.shape, buffer.members(), 0) ||
      !isBounded({&buffer.slack, 1}, buffer.members(), 0) || buffer.chunk < 0)
    refuse("buffer ", buffer.name, " needs sizes from 0 up and at most ",
           maxFamilyElements, " elements");
  if (buffer.side == Side::Workspace &&
      (buffer.dtype != DType::F32 || buffer.members() != 1))
    refuse("workspace buffer ", buffer.name, " must be one float32 tensor");
  validateUse(buffer);
  if (buffer.storage)
    validateStorage(buffer, *buffer.storage);
}

void validate(const Box &box, const Tensor &tensor) {
  auto hasLayers = [&](Range run) { return run.contains(box[Layer]); };
  if (box.empty() || !tensor.bounds().contains(box) ||
      std::ranges::none_of(tensor.layers, hasLayers))
    refuse("piece ", box, " is not a part of ", tensor.name, " ",
           tensor.bounds());
}

void validate(const Piece &piece, const Tensor &tensor, const Buffer &buffer) {
  validate(piece.box, tensor);
  auto picksMembers = [&](Dim dim, int64_t first, Range members) {
    if (!members.contains(first) ||
        piece.box[dim].size() > members.hi - first || piece.strides[dim] != 0)
      refuse("piece ", piece.box, " of ", tensor.name, ", numbered from ",
             first, " with stride ", piece.strides[dim], ", does not fit ",
             members, " of ", buffer.name, " with stride 0");
  };
  if (buffer.perLayer())
    picksMembers(Layer, piece.firstLayer, buffer.layers);
  if (buffer.perExpert())
    picksMembers(Expert, piece.firstExpert, buffer.experts);

  __int128_t last = piece.offset;
  bool bounded = piece.offset >= 0;
  for (int dim = 0; dim < numDims; ++dim) {
    bounded &= Range{0, maxFamilyElements}.contains(piece.strides[dim]);
    last += __int128_t{piece.box[dim].size() - 1} * piece.strides[dim];
  }
  if (!bounded || last >= buffer.elements())
    refuse("piece ", piece.box, " of ", tensor.name, " at offset ",
           piece.offset, " reaches outside the ", buffer.elements(),
           " elements of ", buffer.name);
}

void validate(const Layouts &layouts) {
  if (!isWithin({0, layouts.worldSize}, maxRanks))
    refuse("a plan has from 1 to ", maxRanks, " ranks, not ",
           layouts.worldSize);
  for (Id id = 0; id < layouts.rankSets.size(); ++id) {
    Ranks ranks = layouts.rankSets[id];
    if (!ranks.empty() &&
        (ranks.front() < 0 || ranks.back() >= layouts.worldSize))
      refuse("ranks ", formatRanks(ranks), " are not all below ",
             layouts.worldSize);
  }
  validate(layouts.train, layouts.worldSize);
  validate(layouts.rollout, layouts.worldSize);
  ranksOfEngines(layouts.rollout, layouts.replicas);

  for (const Tensor &tensor : layouts.tensors)
    validate(tensor);
  for (const Tensor &tensor : layouts.tensors)
    validateDerivation(layouts, tensor);

  std::vector<uint8_t> sides(layouts.worldSize);
  for (Rank rank : layouts.train.ranks)
    sides[rank] |= 1;
  for (Rank rank : layouts.rollout.ranks)
    sides[rank] |= 2;
  int64_t totalElements = 0;
  for (const Buffer &buffer : layouts.buffers) {
    validate(buffer);
    validateId(buffer.ranks, layouts.rankSets.size(), "rank set");
    for (Rank rank : layouts.rankSets[buffer.ranks]) {
      if (!(sides[rank] & (buffer.side == Side::Rollout ? 2 : 1)))
        refuse("buffer ", buffer.name, " is on rank ", rank,
               ", which its side does not have");
      totalElements += buffer.members() * (buffer.elements() + buffer.slack);
      if (const auto &storage = buffer.storage)
        totalElements +=
            (storage->perLayer ? buffer.layers.size() : 1) * storage->bytes / 8;
      if (totalElements > maxBytes)
        refuse("the layouts hold more than ", maxBytes, " elements");
    }
  }
  validateSharing(layouts);

  for (const Piece &piece : layouts.pieces) {
    validateId(piece.buffer, layouts.buffers.size(), "buffer");
    validateId(piece.tensor, layouts.tensors.size(), "tensor");
    const Buffer &buffer = layouts.bufferOf(piece);
    validate(piece, layouts.tensors[piece.tensor], buffer);
    validateHolders(layouts, piece.ranks, buffer.ranks, buffer);
  }
  for (const Piece &piece : layouts.pieces)
    validateOperands(layouts, piece);

  for (const Padding &padding : layouts.paddings) {
    validateId(padding.buffer, layouts.buffers.size(), "buffer");
    const Buffer &buffer = layouts.buffers[padding.buffer];
    if (buffer.side != Side::Rollout ||
        !isWithin(padding.elements, buffer.elements()))
      refuse("padding ", padding.elements, " of ", buffer.name,
             " must lie in a rollout buffer");
    validateHolders(layouts, padding.ranks, buffer.ranks, buffer);
  }
  for (const TrainState &state : layouts.states) {
    validateId(state.ranks, layouts.rankSets.size(), "rank set");
    if (state.kind == StateKind::Weights || state.bytes < 0 ||
        state.bytes > maxFamilyElements)
      refuse("cannot have ", state.bytes, " bytes of ",
             stateKindName(state.kind), " as training state");
  }
}

} // namespace reshard
