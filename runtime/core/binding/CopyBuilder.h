// Turns boxes of moves into copies between bases.

#ifndef RESHARD_RUNTIME_CORE_BINDING_COPYBUILDER_H
#define RESHARD_RUNTIME_CORE_BINDING_COPYBUILDER_H

#include "runtime/core/Device.h"
#include "runtime/core/binding/TensorTable.h"
#include "runtime/plan/Slices.h"

namespace reshard {

/// The tensors of one side of some rank, whose entries are consecutive bases.
struct TensorBases {
  const TensorTable *table = nullptr;
  int32_t firstBase = 0;

  bool has(int32_t base) const {
    return table && firstBase <= base && base < firstBase + table->size();
  }
};

inline constexpr int32_t stagingBase = 0;
inline constexpr int32_t workspaceBase = 1;
inline constexpr int32_t imageBase = 2;
inline constexpr int32_t firstTensorBase = 3;

/// Where a rank's workspace buffers lie in one allocation.
struct WorkspaceMap {
  WorkspaceMap() = default;
  WorkspaceMap(const Layouts &layouts, Rank rank);

  std::map<Id, int64_t> offsets;
  int64_t bytes = 0;
};

/// A part of a slice that is one strided box on both sides.
struct Fragment {
  const Move *move = nullptr;
  Box box;
  /// Where it starts in the stream.
  int64_t offset = 0;

  int64_t bytes() const { return box.volume() * byteWidth(move->wire); }
};

/// Whether either end of a move has a tensor for each expert.
bool splitsExperts(const Layouts &layouts, const Move &move);

/// Appends the fragments of the bytes of `slice` that lie in `window`.
void cutSlice(const Layouts &layouts, const Slice &slice, Range window,
              std::vector<Fragment> &fragments);

/// The fragments of a stream's slices in `window`. It moves `next` on to the
/// first slice that a later window may have a part of.
using SliceIterator = std::vector<Slice>::const_iterator;
std::vector<Fragment> cutSlices(const Layouts &layouts, SliceIterator &next,
                                SliceIterator end, Range window);

class CopyBuilder {
public:
  /// `train` or `rollout` is empty where this process lacks the side.
  CopyBuilder(const Layouts &layouts, TensorBases train, TensorBases rollout,
              const WorkspaceMap &workspace, CopyTable &table)
      : layouts(layouts), train(train), rollout(rollout), workspace(workspace),
        table(table) {}

  /// False where the engine lacks the fragment's target.
  bool hasTarget(const Fragment &fragment) const;
  /// From the source to `offset` in staging, as the wire's dtype.
  Copy pack(const Fragment &fragment, int64_t offset);
  /// From `offset` in staging to the target.
  Copy unpack(const Fragment &fragment, int64_t offset) const;
  /// From the target to `offset` in staging, unconverted.
  Copy readBack(const Fragment &fragment, int64_t offset) const;
  /// From the source in `origin` to the target.
  Copy transfer(const Fragment &fragment, const TensorBases &origin) const;
  /// The copies that compute the scales of a train piece.
  std::vector<Copy> measure(const Piece &piece);
  /// The copies that fill a padding, in every member of its buffer.
  std::vector<Copy> fill(const Padding &padding) const;
  Copy clearWorkspace() const;

private:
  Operand operandOf(const Piece &piece, const Box &box,
                    const TensorBases &tensors) const;
  Copy readSource(const Piece &piece, const Box &box, bool withScales);

  const Layouts &layouts;
  TensorBases train;
  TensorBases rollout;
  const WorkspaceMap &workspace;
  CopyTable &table;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_COPYBUILDER_H
