// Where each piece of a rollout tensor comes from.

#ifndef RESHARD_TOOLS_COMPILER_PROVENANCE_H
#define RESHARD_TOOLS_COMPILER_PROVENANCE_H

#include "runtime/plan/Plan.h"

#include "llvm/Support/JSON.h"

namespace reshard::cli {

struct Origin {
  /// The rollout's name for the tensor, and the ranks that get this piece.
  std::string target;
  std::string ranks;
  /// The checkpoint's name, and the part of it.
  std::string tensor;
  Box box;
  /// The trainer's name. No rank means that each reads its own.
  std::string source;
  std::optional<Rank> from;
  bool relayed = false;
  size_t phase = 0;
};

/// `name` is a whole rollout or checkpoint name, or any part of one; empty
/// matches all. Throws an input error if nothing matches.
std::vector<Origin> findOrigins(const Plan &plan, const std::string &name,
                                std::optional<int64_t> rank);

std::string originsAsText(std::span<const Origin> origins);
llvm::json::Array originsAsJson(std::span<const Origin> origins);

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_PROVENANCE_H
