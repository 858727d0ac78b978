// Compares what a run reads with what the rollout holds, by digests.

#ifndef RESHARD_RUNTIME_CORE_EXECUTION_VERIFY_H
#define RESHARD_RUNTIME_CORE_EXECUTION_VERIFY_H

#include "runtime/core/binding/Binding.h"
#include "runtime/core/execution/DigestExchange.h"

#include <set>

namespace reshard {

/// For one run or audit. Each origin hashes its sources as their targets should
/// hold them, and each taker hashes the targets. With a background plan, each
/// side compares those with its own image.
class Verifier {
public:
  explicit Verifier(Binding &binding) : binding(binding) {}

  /// Hashes a batch of inboxes now, or with 0 the engine's own tensors, before
  /// a replay can change them. No work may be in flight.
  void digestTargets(int32_t batch);

  /// Collective, after a transfer. If any target differs from its source, all
  /// ranks throw a Refusal that names it.
  void verify();
  /// Collective. All ranks throw a Refusal that names the engine's tensors that
  /// differ from their sources or have padding that is not zero, along with
  /// those in `changed`. Inboxes do not count.
  void audit(std::set<std::string> changed);

private:
  using Differences = std::map<std::string, std::vector<Rank>>;

  /// Keeps a lack of memory for all ranks to throw.
  void attempt(const std::function<void()> &work);
  /// Collective. The names of the targets that differ, and their origins;
  /// nothing if none does here.
  std::optional<Differences> compare(bool auditing);
  std::vector<SentDigests> digestSources(bool withInboxes);
  std::optional<Differences>
  compareWithImage(std::span<const SentDigests> sent);

  Binding &binding;
  std::set<int32_t> digested;
  std::vector<TakenDigests> taken;
  std::optional<Error> refusal;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_EXECUTION_VERIFY_H
