#include "runtime/plan/Images.h"

namespace reshard {

int64_t spareBytes(SyncMode mode, Side side, int64_t image) {
  if (mode != SyncMode::Delta)
    return 0;
  return side == Side::Train ? image : image / deltaShare;
}

HostBuffer hostBufferOf(const Plan &plan, Rank rank) {
  for (const HostBuffer &buffer : plan.hostBuffers)
    if (contains(plan.layouts.rankSets[buffer.ranks], rank))
      return buffer;
  return {};
}

std::vector<Rank> suppliersOf(Rank origin, Ranks takers, int64_t turn,
                              const std::function<int64_t(Rank)> &hostOf) {
  std::map<int64_t, std::vector<size_t>> byHost;
  for (size_t index = 0; index < takers.size(); ++index)
    byHost[hostOf(takers[index])].push_back(index);
  byHost.erase(hostOf(origin));

  std::vector<Rank> suppliers(takers.size(), origin);
  if (byHost.empty())
    return suppliers;
  auto host = std::next(byHost.begin(), turn % std::ssize(byHost));
  Rank previous = origin;
  for (size_t left = byHost.size(); left > 0; --left) {
    const std::vector<size_t> &members = host->second;
    size_t entry = members[turn % std::ssize(members)];
    for (size_t index : members)
      suppliers[index] = index == entry ? previous : takers[entry];
    previous = takers[entry];
    if (++host == byHost.end())
      host = byHost.begin();
  }
  return suppliers;
}

} // namespace reshard
