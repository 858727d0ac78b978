#include "runtime/cuda/Waves.h"

namespace reshard::cuda {

WaveSorter::WaveSorter(Ranks members, Rank rank)
    : members(members), self(indexOf(rank)) {}

int WaveSorter::indexOf(Rank rank) const {
  return std::ranges::lower_bound(members, rank) - members.begin();
}

void WaveSorter::add(std::span<const Message> messages, bool sending) {
  int size = members.size();
  repeats.assign(size, 0);
  for (const Message &message : messages) {
    int peer = indexOf(message.peer);
    int distance = ((sending ? peer - self : self - peer) + size) % size;
    postings.push_back(
        {{repeats[peer]++, distance / peersPerWave}, sending, peer, &message});
  }
}

std::span<const std::span<const Posting>>
WaveSorter::sort(const WireStep &step) {
  postings.clear();
  add(step.sends, true);
  add(step.receives, false);
  std::ranges::sort(postings, {}, &Posting::wave);
  waves.clear();
  for (auto first = postings.begin(); first != postings.end();) {
    auto end =
        std::ranges::upper_bound(postings, first->wave, {}, &Posting::wave);
    waves.emplace_back(first, end);
    first = end;
  }
  return waves;
}

} // namespace reshard::cuda
