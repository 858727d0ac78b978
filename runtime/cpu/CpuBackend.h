// The CPU back end.

#ifndef RESHARD_RUNTIME_CPU_CPUBACKEND_H
#define RESHARD_RUNTIME_CPU_CPUBACKEND_H

#include "runtime/cpu/Network.h"

namespace reshard {

/// A device that copies with `threads` threads, the calling one included. Only
/// its Wire lane is asynchronous: other work is done when the call returns.
std::shared_ptr<Device> makeCpuDevice(int threads);

/// Such a device, with shared memory as the transport within a host and
/// `network` between hosts. Without a network, ranks must share one host.
Backend makeCpuBackend(int threads, NetworkFactory network = nullptr);

} // namespace reshard

#endif // RESHARD_RUNTIME_CPU_CPUBACKEND_H
