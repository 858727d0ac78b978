// One process's part of a plan, expanded into copies and messages by round.

#ifndef RESHARD_RUNTIME_CORE_BINDING_SCHEDULE_H
#define RESHARD_RUNTIME_CORE_BINDING_SCHEDULE_H

#include "runtime/core/Transport.h"
#include "runtime/core/binding/CopyBuilder.h"
#include "runtime/core/binding/Routes.h"

namespace reshard {

/// A message that starts or ends in a tensor, whose address is known late.
struct InPlace {
  /// An index into the schedule's messages.
  int64_t message = 0;
  int32_t base = 0;
  int64_t offset = 0;
};

/// Ranges of the schedule's messages and collectives.
struct ScheduledStep {
  Range sends;
  Range receives;
  Range collectives;
};

/// One tick. In a pipelined phase, it has parts of several rounds.
struct Round {
  int32_t phase = 0;
  /// Earlier rounds must be unpacked before this one starts.
  bool waits = false;
  /// The round's slot has something for a rollout that is in the rank's other
  /// process. Both processes know that.
  bool handsOver = false;
  /// Batches, or noId. Packing includes the copies from tensor to tensor.
  Id measure = noId;
  Id pack = noId;
  Id unpack = noId;
  /// Ranges of the schedule's tables.
  Range steps{0, 0};
  Range inPlace{0, 0};
};

/// When a storage is first written or last read.
struct StorageUse {
  int64_t round = 0;
  int64_t storage = 0;

  auto operator<=>(const StorageUse &) const = default;
};

/// The inboxes that go to the caller in one call.
struct InboxBatch {
  /// 0 for the last call, which has none.
  int32_t number = 0;
  /// They are complete before this round, which may overwrite them.
  int64_t round = 0;
  std::vector<Id> buffers;
  /// The copies that fill their paddings, or noId.
  Id fillPaddings = noId;
};

struct Schedule {
  CopyTable table;
  std::vector<Round> rounds;
  std::vector<ScheduledStep> steps;
  std::vector<Message> messages;
  std::vector<GroupCall> collectives;
  std::vector<InPlace> inPlace;
  /// The batches before and after the rounds.
  Id clearWorkspace = noId;
  Id fillPaddings = noId;
  /// In order. Empty unless this process has a replay to call.
  std::vector<InboxBatch> inboxBatches;
  /// For each phase, what batchOf says.
  std::vector<std::optional<int32_t>> phaseBatches;

  /// In order. A storage that no round writes counts as written just after the
  /// last round before the inboxes, and one that nobody reads as read just
  /// before the first round.
  std::vector<StorageUse> firstWrites;
  std::vector<StorageUse> lastReads;

  int64_t bytesSent = 0;
  int64_t bytesReceived = 0;
};

/// What a process has to work with.
struct ScheduleInputs {
  const Plan &plan;
  Rank rank = 0;
  std::span<const PhasePart> parts;
  /// Set in the process that owns the rank's staging, even with no train side.
  TensorBases train;
  TensorBases rollout;
  /// The train sides that this process pulls from.
  std::map<Rank, TensorBases> origins;
  WorkspaceMap workspace;
  bool hasPartner = false;

  bool owns() const { return train.table != nullptr; }
  bool writes(Side side) const {
    return side == Side::Rollout ? rollout.table != nullptr : owns();
  }
};

/// `transport` is null if this process has no messages.
Schedule expand(const ScheduleInputs &inputs, std::byte *staging,
                const Transport *transport);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_SCHEDULE_H
