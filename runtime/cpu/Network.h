// The byte transport that the CPU back end uses between hosts.

#ifndef RESHARD_RUNTIME_CPU_NETWORK_H
#define RESHARD_RUNTIME_CPU_NETWORK_H

#include "runtime/core/Transport.h"

namespace reshard {

/// Calls come from one thread at a time, though not the one that made it. The
/// destructor waits for no peer, and no posted buffer is touched after it.
class Network {
public:
  virtual ~Network() = default;

  /// Starts all of the messages and returns. Their peers are on other hosts.
  virtual void post(std::span<const Message> sends,
                    std::span<const Message> receives) = 0;
  /// Waits for everything posted, checking a Deadline as it goes. If it throws,
  /// the network is destroyed next.
  virtual void wait(const WaitPolicy &policy) = 0;
};

/// Called by all members at once, and only if they are on several hosts.
using NetworkFactory =
    std::function<std::unique_ptr<Network>(const TransportSetup &)>;

} // namespace reshard

#endif // RESHARD_RUNTIME_CPU_NETWORK_H
