// Where both sides keep a model: which pieces of which logical tensors lie
// where in which local buffers. Import produces this, and a plan carries it.

#ifndef RESHARD_RUNTIME_PLAN_LAYOUTS_H
#define RESHARD_RUNTIME_PLAN_LAYOUTS_H

#include "runtime/plan/Box.h"
#include "runtime/plan/DType.h"
#include "runtime/plan/Encoding.h"
#include "runtime/plan/RankSets.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace reshard {

/// Placeholders in the names of tensors and buffers.
inline constexpr std::string_view layerPlaceholder = "{layer}";
inline constexpr std::string_view expertPlaceholder = "{expert}";

/// Replaces the placeholders in `pattern`.
std::string instanceName(std::string_view pattern, int64_t layer,
                         int64_t expert);

enum class TensorRole : uint8_t {
  /// Checkpoint values.
  Weight,
  /// One scale for each block of `base`, as `encoding` says.
  BlockScale,
  /// The factors of `base` + `loraScale` x B @ A; A is [r, cols], B [rows, r].
  LoraA,
  LoraB,
};

/// A family of logical tensors: one per layer and expert, all of one shape.
struct Tensor {
  /// The checkpoint name, with placeholders.
  std::string name;
  /// The checkpoint shape of one member.
  std::vector<int64_t> shape;
  /// The layers that have it, ascending.
  std::vector<Range> layers = {Range{}};
  int64_t experts = 1;
  TensorRole role = TensorRole::Weight;
  /// For the other roles, the weight they belong to.
  Id base = noId;
  /// Set on LoraB.
  double loraScale = 0;
  /// Set on BlockScale.
  Encoding encoding;

  int64_t rows() const { return shape.empty() ? 1 : shape.front(); }
  int64_t cols() const;
  /// The smallest box around the family.
  Box bounds() const;
};

/// Workspace buffers belong to the runtime. Passes add them, to hold the
/// operands of FP8 and LoRA transforms next to the trainer's weights.
enum class Side : uint8_t { Train, Rollout, Workspace };

std::string_view sideName(Side side);

/// How values reach the engine's tensors.
enum class BufferUse : uint8_t {
  /// The plan writes them in place.
  Direct,
  /// The caller repeats what the engine's loader computes.
  Replay,
  /// The caller hands checkpoint tensors to the engine's own loader.
  Loader,
};

/// `direct`, `replay` or `loader`.
std::string_view bufferUseName(BufferUse use);

/// An allocation that several local tensors are views of.
struct SharedStorage {
  /// On each rank, buffers of one side with the same number share it.
  Id id = noId;
  int64_t bytes = 0;
  /// There is one for each value of the buffers' layer placeholder.
  bool perLayer = false;

  bool operator==(const SharedStorage &) const = default;
};

/// A family of local tensors, as a framework names and shapes them. Buffers
/// may share a name, provided that no rank has the same local tensor twice.
struct Buffer {
  Side side = Side::Train;
  /// The framework's name, with placeholders for its own numbering.
  std::string name;
  DType dtype = DType::BF16;
  /// The local shape of one member. It may have no elements.
  std::vector<int64_t> shape;
  Id ranks = noId;
  /// The values that the placeholders take; 0:1 for one that the name lacks.
  Range layers;
  Range experts;
  /// The virtual pipeline chunk whose module has it.
  int32_t chunk = 0;
  /// Elements allocated beyond the shape, as FSDP2 pads an uneven shard.
  int64_t slack = 0;
  /// Other names of the same memory, such as a tied head.
  std::vector<std::string> aliases;
  /// Elements of each member of a rollout buffer that are in no piece and no
  /// padding. They keep their values, unless `use` says who writes them.
  int64_t kept = 0;
  /// From 1 up in an inbox: a rollout buffer that the runtime owns, and hands
  /// to the caller together with the others of its batch.
  int32_t batch = 0;
  BufferUse use = BufferUse::Direct;
  /// Without one, each member is an allocation of its own.
  std::optional<SharedStorage> storage;

  bool isInbox() const { return batch > 0; }
  bool perLayer() const { return name.find(layerPlaceholder) != name.npos; }
  bool perExpert() const { return name.find(expertPlaceholder) != name.npos; }
  /// Elements in one member.
  int64_t elements() const;
  int64_t members() const { return layers.size() * experts.size(); }
};

/// A box of a tensor family as it lies in a buffer, on each of `ranks`.
///
/// Write d for an element's coordinates less the box's corner. The element is
/// at `offset + dot(d, strides)`, counted as if the member were contiguous. If
/// the buffer's name has a layer placeholder, d[Layer] picks member
/// `firstLayer + d[Layer]` and its stride is 0; experts work alike.
struct Piece {
  Id buffer = noId;
  Id tensor = noId;
  Id ranks = noId;
  Box box;
  int64_t firstLayer = 0;
  int64_t firstExpert = 0;
  int64_t offset = 0;
  std::array<int64_t, numDims> strides{};

  /// Workspace pieces on the same ranks, which passes attach to train pieces:
  /// the scales of the blocks that the box touches, and the LoRA factors of
  /// its columns and rows. With factors, the piece reads as merged, in fp32.
  Id scales = noId;
  Id loraA = noId;
  Id loraB = noId;
};

/// Elements of every member of a rollout buffer that no piece covers. Each run
/// fills them with zeros.
struct Padding {
  Id buffer = noId;
  Id ranks = noId;
  Range elements;
};

struct MeshAxis {
  /// `tp`, `pp`, `dp`, `cp` or `replicas`, or another that the framework has.
  std::string name;
  int32_t size = 1;
};

struct Mesh {
  /// The layout as the user wrote it, such as `vllm:tp=2`.
  std::string label;
  /// Fastest first. The sizes multiply to the number of ranks.
  std::vector<MeshAxis> axes;
  /// The rank at each position.
  std::vector<Rank> ranks;
  /// The framework keeps a rank's weights in shared flat storage, which cannot
  /// be freed until the last of them has been read.
  bool flatStorage = false;
};

/// Kinds of training state, in the order in which they leave the device.
enum class StateKind : uint8_t { Grads, Master, Optimizer, Weights };
inline constexpr int numStateKinds = 4;

/// `grads`, `master`, `optimizer` or `weights`.
std::string_view stateKindName(StateKind kind);

/// Training state other than weights, whose size follows from the buffers.
struct TrainState {
  StateKind kind = StateKind::Grads;
  Id ranks = noId;
  /// On each of `ranks`.
  int64_t bytes = 0;
};

struct Layouts {
  /// What to call the model in reports.
  std::string model;
  int32_t worldSize = 0;
  Mesh train;
  Mesh rollout;
  RankSets rankSets;
  std::vector<Tensor> tensors;
  std::vector<Buffer> buffers;
  std::vector<Piece> pieces;
  std::vector<Padding> paddings;
  std::vector<TrainState> states;
  /// Set if the caller has to finish each sync with a replay: the bytes of the
  /// temporaries that it needs, on each rollout rank.
  std::optional<int64_t> replayScratch;
  /// The engines that get the weights, ascending, by their place on the
  /// rollout's `replicas` axis. Empty if all do.
  std::vector<int32_t> replicas;

  const Buffer &bufferOf(const Piece &piece) const {
    return buffers[piece.buffer];
  }
};

/// Where one element of a piece is.
struct Address {
  /// The member, in the buffer's own numbering.
  int64_t layer = 0;
  int64_t expert = 0;
  /// In elements, as if the member were contiguous.
  int64_t offset = 0;
};

/// Locates the corner of `box`, which lies inside the piece's own.
Address locate(const Buffer &buffer, const Piece &piece, const Box &box);

/// The default encoding's blocks, for programs written before there were
/// others.
inline constexpr int64_t quantBlock = Encoding().blockRows;
inline Box blocksOf(const Box &box) { return blocksOf(box, Encoding()); }

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_LAYOUTS_H
