// Offloading of torch's storages, through the process's one registry.

#ifndef RESHARD_RUNTIME_TORCH_TORCHMEMORY_H
#define RESHARD_RUNTIME_TORCH_TORCHMEMORY_H

#include "runtime/memory/Registry.h"

namespace at {
class TensorBase;
} // namespace at

namespace reshard {

/// It is never destroyed, so host copies outlive every executor.
Registry &registry();

Storage::Key storageKey(const at::TensorBase &tensor);

/// The tensor's whole storage. While that is detached it has no bytes, and any
/// use of its data throws.
std::shared_ptr<Storage> storageOf(const at::TensorBase &tensor);

/// What the tensor's memory is, if that rules out offloading it; else null.
const char *whyImmovable(const at::TensorBase &tensor);

/// Where an offloaded tensor's first element is in host memory; else null.
std::byte *hostCopyOf(const at::TensorBase &tensor);

} // namespace reshard

#endif // RESHARD_RUNTIME_TORCH_TORCHMEMORY_H
