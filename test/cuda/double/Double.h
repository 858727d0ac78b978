// The controls of the test double, which stands in for the CUDA runtime and
// NCCL at link time. Ranks may be threads or processes.

#ifndef RESHARD_TEST_CUDA_DOUBLE_DOUBLE_H
#define RESHARD_TEST_CUDA_DOUBLE_DOUBLE_H

#include <cstddef>
#include <cstdint>

namespace reshard::fake {

/// A fault in the code under test, or around it, for the double to act out.
enum class Fault : uint8_t {
  None,
  /// Ignores the event waits of the `faultyStream`-th stream of each device.
  DropEventWaits,
  /// Swaps the peers of the first two sends in each group.
  SwapSends,
  /// Transfers never finish, and communicators report a remote error.
  LinkDown,
};

/// Settings and counters of this process. RESHARD_DOUBLE_SEED and
/// RESHARD_DOUBLE_FAULT give the first settings.
struct Controls {
  /// Chooses the order in which streams run.
  uint32_t seed = 0;
  Fault fault = Fault::None;
  int faultyStream = 0;

  int64_t launches = 0;
  int64_t allocations = 0;
  /// Streams, events, allocations, registrations and communicators.
  int64_t liveObjects = 0;
  int64_t pinnedBytes = 0;
  /// Handshakes that NCCL made on first use of a peer or a collective.
  int64_t connections = 0;
};

Controls &controls();

/// Takes the backing from one whole allocation, or gives it back, and keeps
/// its addresses, as a sleeping engine does.
void setMapped(void *allocation, bool mapped);

} // namespace reshard::fake

#endif // RESHARD_TEST_CUDA_DOUBLE_DOUBLE_H
