#include "runtime/plan/Inboxes.h"

namespace reshard {

int64_t inboxBytes(const Buffer &inbox) {
  constexpr int64_t alignment = 256;
  return roundUp(inbox.elements() * byteWidth(inbox.dtype), alignment);
}

std::vector<int64_t> arenaBytes(const Layouts &layouts) {
  std::map<int32_t, std::map<Id, int64_t>> batches;
  for (const Buffer &buffer : layouts.buffers)
    if (buffer.isInbox())
      batches[buffer.batch][buffer.ranks] += inboxBytes(buffer);
  std::vector<int64_t> most(layouts.worldSize), now(layouts.worldSize);
  for (const auto &[batch, bytesBySet] : batches) {
    std::ranges::fill(now, 0);
    for (auto [ranks, bytes] : bytesBySet)
      for (Rank rank : layouts.rankSets[ranks])
        most[rank] = std::max(most[rank], now[rank] += bytes);
  }
  return most;
}

std::vector<Id> targetsOf(const Layouts &layouts, const Phase &phase) {
  std::vector<Id> buffers = phase.otherTargets;
  for (const Stream &stream : phase.streams)
    for (const Move &move : stream.moves)
      if (Id buffer = layouts.pieces[move.target].buffer;
          buffers.empty() || buffers.back() != buffer)
        buffers.push_back(buffer);
  makeSet(buffers);
  return buffers;
}

std::optional<int32_t> batchOf(const Layouts &layouts, const Phase &phase) {
  std::optional<int32_t> batch;
  for (Id id : targetsOf(layouts, phase))
    if (const Buffer &target = layouts.buffers[id];
        target.side == Side::Rollout)
      batch = std::max(batch.value_or(0), target.batch);
  return batch;
}

} // namespace reshard
