#include "runtime/cuda/NcclGroups.h"

namespace reshard::cuda {

NcclGrouper::NcclGrouper(Ranks members, Ranks hostMates, Rank rank,
                         bool overlapsLinks)
    : members(members), hostMates(hostMates), self(indexOf(rank)),
      overlapsLinks(overlapsLinks) {}

int NcclGrouper::indexOf(Rank rank) const {
  return std::ranges::lower_bound(members, rank) - members.begin();
}

void NcclGrouper::add(std::span<const Message> messages, bool sending,
                      bool manyPeers) {
  int size = members.size();
  repeats.assign(size, 0);
  for (const Message &message : messages) {
    int peer = indexOf(message.peer);
    if (peer == self)
      continue;
    bool local = std::ranges::binary_search(hostMates, message.peer);
    // A host's few ranks all fit one group, however far apart they are.
    bool fits = local && std::ssize(hostMates) <= peersPerNcclGroup;
    int band = fits || !manyPeers
                   ? 0
                   : bandOf(sending ? self : peer, sending ? peer : self, size);
    calls.push_back(
        {{repeats[peer]++, local && !overlapsLinks, band}, sending, &message});
  }
}

std::span<const NcclGroup> NcclGrouper::group(const WireStep &step) {
  calls.clear();
  add(step.sends, true, step.manyPeers);
  add(step.receives, false, step.manyPeers);
  std::ranges::sort(calls, {}, &NcclCall::key);
  groups.clear();
  for (auto first = calls.begin(); first != calls.end();) {
    auto end = std::ranges::upper_bound(calls, first->key, {}, &NcclCall::key);
    groups.emplace_back(first, end);
    first = end;
  }
  return groups;
}

} // namespace reshard::cuda
