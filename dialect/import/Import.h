// From a model's config and two layout strings to the layouts of both sides.
// Nothing in this folder needs MLIR.

#ifndef RESHARD_DIALECT_IMPORT_IMPORT_H
#define RESHARD_DIALECT_IMPORT_IMPORT_H

#include "runtime/plan/Layouts.h"

#include <string>

namespace reshard {

enum class Placement { Colocated, Separate };

struct ImportRequest {
  /// The text of a Hugging Face config.json. It may be empty when both layouts
  /// come from files.
  std::string config;

  /// `name:key=value,...`, or `file:PATH`.
  std::string train;
  std::string rollout;
  Placement placement = Placement::Colocated;
};

/// Throws an input error that names the bad value and what would work.
Layouts importLayouts(const ImportRequest &request);

} // namespace reshard

#endif // RESHARD_DIALECT_IMPORT_IMPORT_H
