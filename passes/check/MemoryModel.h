// What a plan keeps on each device and in pinned memory, moment by moment.

#ifndef RESHARD_PASSES_CHECK_MEMORYMODEL_H
#define RESHARD_PASSES_CHECK_MEMORYMODEL_H

#include "passes/check/Allowances.h"
#include "passes/check/Lifetimes.h"

namespace reshard {

/// The first four are the StateKinds.
enum class MemoryUse : uint8_t {
  Grads,
  Master,
  Optimizer,
  TrainWeights,
  RolloutWeights,
  KvCache,
  Staging,
  Workspace,
  Connections,
  Tables,
  Reserve,
  /// Taken from the driver, in the unused parts of blocks and pages.
  Allocator,
};
inline constexpr int numMemoryUses = 12;

/// Such as `rollout_weights`.
std::string_view memoryUseName(MemoryUse use);

/// One rank's memory at one moment.
struct MemoryState {
  /// Such as `while training`.
  const char *moment = "";
  /// The index of the last action of the way in that has begun, or -1.
  int action = -1;
  /// Within a transfer, the round, counted through the whole plan; or -1.
  int64_t round = -1;
  std::array<int64_t, numMemoryUses> device{};
  int64_t pinned = 0;

  int64_t &operator[](MemoryUse use) {
    return device[static_cast<size_t>(use)];
  }
  int64_t operator[](MemoryUse use) const {
    return device[static_cast<size_t>(use)];
  }
  int64_t total() const;
};

struct MemoryPeaks {
  /// The fullest device, at its fullest.
  Rank rank = 0;
  MemoryState device;
  /// The most that a rollout rank holds during rollout, less its KV cache.
  int64_t besideCache = 0;
  int64_t pinnedPerRank = 0;
  int64_t pinnedPerHost = 0;
};

/// `rank 3 needs 9 GiB while training (optimizer 6 GiB, ...)`.
std::string describe(const MemoryPeaks &peaks);

/// The way back is left out: it sleeps first and then only restores, so it
/// never holds more than the trainer did.
class MemoryModel {
public:
  explicit MemoryModel(const Plan &plan);

  MemoryPeaks peaks(std::span<const Action> enter);

  /// Every change in one rank's memory, from training to rollout.
  std::vector<MemoryState> timeline(Rank rank, std::span<const Action> enter);

  /// All that the rank ever holds, as if at once.
  const MemoryState &sizes(Rank rank) const { return everything[rank]; }

  /// The most that an offload copies from the rank. It moves whole storages, so
  /// up to one more than it has to.
  int64_t copiedBytes(Rank rank, Action offload) const;

private:
  std::vector<MemoryState> walk(Rank rank, std::span<const Action> enter,
                                bool everyRound);
  std::vector<LiveWeights> liveWeights(Rank rank, bool everyRound);
  int64_t unusedBytes(Rank rank, const MemoryState &now,
                      int64_t reloaded) const;
  void addReplay(Rank rank, MemoryState &state) const;

  const Plan &plan;
  std::vector<MemoryState> everything;
  std::vector<Rounding> roundings;
  std::vector<int64_t> arenas;
  /// By rank, of the train weights.
  std::vector<int64_t> largestStorages;
  /// These are worked out only for plans that allocate or free as they go.
  std::optional<Lifetimes> lifetimes;
  std::map<Rank, LiveWeights> fullestRounds;
};

} // namespace reshard

#endif // RESHARD_PASSES_CHECK_MEMORYMODEL_H
