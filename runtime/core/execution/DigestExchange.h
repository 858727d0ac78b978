// Compares the digests of sources and destinations across ranks, with a number
// of requests to the store that is linear in the ranks.

#ifndef RESHARD_RUNTIME_CORE_EXECUTION_DIGESTEXCHANGE_H
#define RESHARD_RUNTIME_CORE_EXECUTION_DIGESTEXCHANGE_H

#include "runtime/core/meeting/Coordinator.h"
#include "runtime/plan/Slices.h"

namespace reshard {

/// One for each fragment of a stream.
using Digests = std::vector<int64_t>;

struct SentDigests {
  StreamKey stream;
  std::vector<Rank> takers;
  Digests digests;
};

struct TakenDigests {
  StreamKey stream;
  Rank origin = 0;
  Digests digests;
  /// The fragments whose targets the engine lacks, ascending. Their digests are
  /// not compared.
  std::vector<size_t> skipped;
};

struct DigestVerdict {
  /// Whether this process holds anything that differs from its source.
  bool differs = false;
  /// Which: an index into the taken streams, and a fragment. Unless all are to
  /// explain, only the first few ranks that differ find that out.
  std::vector<std::pair<size_t, size_t>> fragments;
};

/// Collective. `sent` is null in a process that owns no rank's train side, and
/// `taken` in one without a rollout side. If any gives a refusal, all throw it.
DigestVerdict
exchangeDigests(Coordinator &coordinator, const Roles &roles,
                const std::vector<SentDigests> *sent,
                const std::vector<TakenDigests> *taken,
                const std::optional<Error> &refusal = std::nullopt,
                bool explainAll = false);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_EXECUTION_DIGESTEXCHANGE_H
