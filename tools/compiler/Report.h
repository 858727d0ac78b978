// Everything that `reshard explain` knows about a plan, and its plain forms.

#ifndef RESHARD_TOOLS_COMPILER_REPORT_H
#define RESHARD_TOOLS_COMPILER_REPORT_H

#include "passes/check/MemoryModel.h"
#include "passes/cost/LowerBound.h"
#include "passes/cost/Simulator.h"
#include "passes/cost/Traffic.h"

#include "llvm/Support/JSON.h"

namespace reshard::cli {

/// Rollout buffers of one name, as a phase writes them.
struct ScheduledTensor {
  std::string name;
  /// Of the largest one.
  int64_t bytes = 0;
  size_t phase = 0;
};

struct Report {
  /// Checks the plan first, so that no figure describes a wrong one.
  explicit Report(const Plan &plan);

  /// The plan's limit, or else the cluster's memory.
  int64_t deviceLimit() const {
    return plan.memory.deviceLimit.value_or(plan.cluster.deviceMemory);
  }
  int64_t hostLimit() const {
    return plan.memory.hostLimit.value_or(plan.cluster.hostMemory);
  }
  bool fits() const {
    return memory.device.total() <= deviceLimit() &&
           memory.pinnedPerHost <= hostLimit();
  }
  int64_t peakStaging() const {
    return plan.slots * std::ranges::max(plan.slotBytes);
  }

  const Plan &plan;
  Traffic traffic;
  LowerBound bound;
  double enterBound = 0;
  Simulation simulation;
  MemoryPeaks memory;
  /// In the order in which they move.
  std::vector<ScheduledTensor> tensors;
  int64_t rounds = 0;
  /// The classic algorithm on the same layouts, if it is within the limits.
  std::optional<double> gatherSeconds;
  /// For a background plan, the same of a blocking one.
  std::optional<double> blockingSeconds;
};

/// Such as `offload optimizer`.
std::string describe(Action action);

std::string reportAsText(const Report &report);
llvm::json::Object reportAsJson(const Report &report);

/// Any bytes as a JSON string; names come from files.
llvm::json::Value jsonText(std::string_view text);
std::string printJson(const llvm::json::Value &value);

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_REPORT_H
