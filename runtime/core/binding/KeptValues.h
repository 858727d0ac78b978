// A host copy of the rollout's values that no run writes, for a plan under
// which the rollout gives up its memory.

#ifndef RESHARD_RUNTIME_CORE_BINDING_KEPTVALUES_H
#define RESHARD_RUNTIME_CORE_BINDING_KEPTVALUES_H

#include "runtime/core/Device.h"
#include "runtime/core/binding/TensorTable.h"
#include "runtime/plan/Plan.h"

namespace reshard {

class KeptValues {
public:
  /// Takes the first copy. Throws if the values are not there.
  KeptValues(const Plan &plan, const TensorTable &table,
             const SideTensors &tensors, Device &device,
             const WaitPolicy &policy);

  /// Takes a new copy of those that have memory, after the caller's work.
  void save(CallerStream stream, const WaitPolicy &policy);
  /// Puts back those of `storages`, or else all. Since it writes their
  /// neighbours too, it comes before a run does.
  void restore(std::optional<std::span<const int64_t>> storages,
               const WaitPolicy &policy);

  /// The engine is known to have its values, which may be newer than the copy.
  bool inPlace = false;

private:
  struct Part {
    Id entry = noId;
    /// In bytes, from the tensor's first element.
    Range bytes;
    int64_t hostOffset = 0;
  };

  /// Null while the tensor has no memory.
  std::byte *addressOf(const Part &part) const;
  void copyOut(const WaitPolicy &policy);
  void await(const WaitPolicy &policy);

  const TensorTable &table;
  const SideTensors &tensors;
  Device &device;
  /// By storage.
  std::multimap<int64_t, Part> parts;
  std::unique_ptr<Memory> host;
  std::unique_ptr<Event> copied;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_KEPTVALUES_H
