// LoRA adapters as PEFT keeps them.

#ifndef RESHARD_DIALECT_IMPORT_FRAMEWORKS_LORA_H
#define RESHARD_DIALECT_IMPORT_FRAMEWORKS_LORA_H

#include "dialect/import/frameworks/Frameworks.h"

namespace reshard::importer {

struct Adapter {
  Id a = noId;
  Id b = noId;
};

/// Adds the tensors that the layout's `lora` keys ask for. Returns them by the
/// checkpoint name of their module.
std::map<std::string, Adapter> addAdapters(const Job &job, bool fusedExperts);

} // namespace reshard::importer

#endif // RESHARD_DIALECT_IMPORT_FRAMEWORKS_LORA_H
