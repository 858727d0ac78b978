// The whole compiler, for callers that do not want MLIR's headers. Everything
// here throws input errors.

#ifndef RESHARD_PASSES_COMPILER_H
#define RESHARD_PASSES_COMPILER_H

#include "dialect/Keywords.h"

#include <variant>

namespace reshard {

/// The text of a transition, hand-written or printed after any pass.
struct SourceIR {
  std::string text;
  /// For diagnostics.
  std::string fileName;
};

using CompileInput = std::variant<Layouts, SourceIR>;

/// What is not set keeps the IR's own value, or its default.
struct CompileOptions {
  std::optional<int64_t> staging;
  std::optional<Cluster> cluster;
  std::optional<std::vector<StateKind>> offload;
  /// Overrides `offload`.
  bool autoOffload = false;
  std::optional<RolloutMemory> rolloutMemory;
  std::optional<int64_t> kvCache;
  std::optional<int64_t> reserve;
  std::optional<TargetDevice> device;
  std::optional<int64_t> deviceMemory;
  std::optional<int64_t> hostMemory;
  /// The kinds of state, beside weights, that the trainer has.
  std::optional<std::vector<StateKind>> trainState;
  std::optional<bool> gather;
  std::optional<std::vector<Optimization>> disabled;
  /// The engines to serve; empty for all.
  std::optional<std::vector<int32_t>> replicas;
  std::optional<SyncMode> mode;
};

/// What a plan says of how it was compiled. Its strategy is not among that.
CompileOptions optionsOf(const Plan &plan);

/// The IR before any pass.
std::string emitIR(const CompileInput &input, const CompileOptions &options,
                   bool withLocations = false);

/// Runs the passes that have not run yet, exports the plan and checks it.
Plan compile(const CompileInput &input, const CompileOptions &options);

/// The same without the checker, for a plan that is only to be timed.
Plan compileUnchecked(const CompileInput &input, const CompileOptions &options);

} // namespace reshard

#endif // RESHARD_PASSES_COMPILER_H
