// Meeting and talking through torch.distributed.

#ifndef RESHARD_RUNTIME_TORCH_C10D_H
#define RESHARD_RUNTIME_TORCH_C10D_H

#include "runtime/cpu/Network.h"

#include <c10/util/intrusive_ptr.h>

namespace c10d {
class Backend;
class Store;
} // namespace c10d

namespace reshard {

std::shared_ptr<Store> wrapStore(c10::intrusive_ptr<c10d::Store> store);

/// Constructs a c10d::ProcessGroupGloo. That is left to the caller because
/// torch's wheels lack the Gloo headers that the class needs.
using GlooFactory = std::function<c10::intrusive_ptr<c10d::Backend>(
    const c10::intrusive_ptr<c10d::Store> &store, int rank, int size,
    std::chrono::milliseconds timeout)>;

/// Carries CPU tensors between hosts. Each binding opens a group of its own,
/// since one failure closes all of a group's connections.
NetworkFactory glooNetwork(GlooFactory openGroup);

} // namespace reshard

#endif // RESHARD_RUNTIME_TORCH_C10D_H
