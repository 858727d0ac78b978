// Hashes a rank's tensors, by copying them through a small buffer to the host.

#ifndef RESHARD_RUNTIME_CORE_EXECUTION_DIGESTER_H
#define RESHARD_RUNTIME_CORE_EXECUTION_DIGESTER_H

#include "runtime/core/binding/Binding.h"
#include "runtime/core/execution/DigestExchange.h"

namespace reshard {

/// Appends the fragments of `slice`, each small enough for one digest and cut
/// alike on every rank.
void cutForDigests(const Layouts &layouts, const Slice &slice,
                   std::vector<Fragment> &fragments);

/// No work may be in flight on the binding's lanes. Each `add` gives one
/// digest.
class Digester {
public:
  explicit Digester(Binding &binding);

  bool hasTarget(const Fragment &fragment) const {
    return builder.hasTarget(fragment);
  }
  /// A fragment's source, as its target should hold it.
  void addSource(const Fragment &fragment);
  /// A fragment's target, which is on `side`, as it is.
  void addTarget(const Fragment &fragment, Side side = Side::Rollout);
  /// At once, the digest that `addSource` gives of a fragment that has been
  /// packed into a stream at `stream` in host memory.
  int64_t ofPacked(const Fragment &fragment, const std::byte *stream);
  /// Those since the last call.
  Digests finish();

  /// The rollout's entries in which `padding` is not zero.
  std::vector<Id> findUnfilled(const Padding &padding);

private:
  /// A box in the scratch buffer, and the type to hash it as.
  struct Segment {
    int64_t offset = 0;
    int64_t elements = 0;
    DType held = DType::U8;
    DType hashed = DType::U8;
  };

  /// Returns where the next copy should put the elements.
  int64_t reserve(int64_t elements, DType held, DType hashed);
  void flush();
  int64_t hash(const Segment &segment, const std::byte *scratch);

  Binding &binding;
  const Layouts &layouts;
  Device &device;
  CopyTable table;
  CopyBuilder builder;
  /// Takes the train tensors for its targets.
  CopyBuilder trainReader;
  std::vector<Segment> segments;
  int64_t used = 0;
  Digests digests;
  std::vector<std::byte> converted;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_EXECUTION_DIGESTER_H
