// One side's tensors on one rank, in device memory, as a framework would hold
// them. Each tensor is a storage of its own, numbered by its index.

#ifndef RESHARD_TEST_RUNTIME_MODEL_H
#define RESHARD_TEST_RUNTIME_MODEL_H

#include "runtime/core/Device.h"
#include "runtime/core/LocalTensor.h"
#include "test/runtime/Oracle.h"

namespace reshard::test {

enum class Strides : uint8_t {
  Contiguous,
  /// The last two dimensions are swapped in memory.
  Transposed,
  /// Every other element of a larger tensor.
  Gapped,
};

/// Copies and waits.
void copyNow(Device &device, std::byte *target, const std::byte *source,
             int64_t bytes);

class Model {
public:
  Model(const Layouts &layouts, Side side, Rank rank, Device &device,
        Strides strides);

  SideTensors describe();
  /// Gives a train side the values of `version`, and poison elsewhere.
  void fill(int version);
  void poison();
  /// The tensors that do not hold `version`, byte for byte. Paddings should be
  /// zero, and gaps still poisoned.
  std::vector<std::string> faults(int version);
  bool isPoisoned();

  /// Poisons a tensor's memory and stops using it.
  void release(size_t index);
  /// Gives it new, poisoned memory.
  void allocate(size_t index);
  /// Moves it to host memory.
  void offload(size_t index);

  std::vector<LocalTensor> tensors;

private:
  using Bytes = std::vector<std::byte>;
  struct Member {
    Id buffer = noId;
    int64_t layer = 0;
    int64_t expert = 0;
    int64_t bytes = 0;
    std::unique_ptr<Memory> memory;
  };

  void add(Id buffer, int64_t layer, int64_t expert, Strides strides);
  int64_t byteOf(size_t index, int64_t position) const;
  void paint(size_t index, const Piece &piece, const Oracle &oracle,
             Bytes &image) const;
  Bytes imageOf(size_t index, const Oracle &oracle) const;
  Bytes poisonFor(size_t index) const;
  Bytes read(size_t index);
  void write(size_t index, const Bytes &image);

  const Layouts &layouts;
  const Side side;
  const Rank rank;
  Device &device;
  std::vector<Member> members;
  /// Kept, so that a late read finds poison and no address comes back.
  std::vector<std::unique_ptr<Memory>> released;
  std::unique_ptr<Memory> bounce;
};

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_MODEL_H
