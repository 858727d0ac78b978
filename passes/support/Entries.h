// Chooses the ranks by which relayed bytes enter each host. A message leaves
// its host on the receiver's rail, so that settles the NICs at both ends.

#ifndef RESHARD_PASSES_SUPPORT_ENTRIES_H
#define RESHARD_PASSES_SUPPORT_ENTRIES_H

#include "passes/cost/Links.h"

namespace reshard {

/// Bytes of a lane that enter a host by one rank.
struct Portion {
  Rank entry = 0;
  int64_t bytes = 0;
};

/// A relay's lane on its way to one audience.
struct Flow {
  Rank relay = 0;
  int64_t bytes = 0;
  std::vector<Portion> portions;
};

/// Ranks of one host that take the same bytes.
struct Audience {
  Ranks takers;
  /// The ranks that may take bytes in for them: they themselves, and helpers.
  std::vector<Rank> entries;
  /// In the order of their relays' rails.
  std::vector<Flow> flows;
};

class EntryChooser {
public:
  explicit EntryChooser(const Links &links);

  /// Notes a message that goes its way regardless.
  void addFixed(Rank from, Rank to, int64_t bytes);

  /// Gives every flow its portions. Takers share them evenly, rail by rail, and
  /// other ranks help only where a NIC would hold all hosts up.
  void choose(std::span<Audience> audiences);

private:
  /// What each entry is to take in for one audience.
  using Quotas = std::map<Rank, double>;

  bool isRemote(const Audience &audience, const Flow &flow) const {
    return links.isRemote(flow.relay, audience.takers.front());
  }
  void add(Rank from, Rank to, double bytes);
  double remoteBytes(const Audience &audience) const;
  double evenLoad(std::span<const Audience> audiences) const;
  void dismissBusyHelpers(Audience &audience) const;
  std::vector<Quotas> takersFirst(std::span<const Audience> audiences) const;
  std::vector<Quotas> allAlike(std::span<const Audience> audiences) const;
  /// Returns the load of the busiest NIC.
  double assign(std::span<Audience> audiences, std::span<const Quotas> quotas);
  void share(Audience &audience, const Quotas &quotas, bool remoteOnly);
  void shareOwnFlows(Audience &audience, const Quotas &quotas);
  bool relieve(const Audience &audience, Flow &flow, size_t portion,
               std::map<Rank, int> &cuts);
  bool isFree(const Audience &audience, const Flow &flow, Rank entry) const;

  const Links &links;
  /// Bytes by link.
  std::vector<double> loads;
  /// By pair of ranks, whether one sends to the other. A second message would
  /// have to wait for the whole tick.
  std::vector<bool> paired;
  size_t repeats = 0;
  size_t tries = 0;
  /// What the busiest NIC carries at the least.
  double level = 0;
};

} // namespace reshard

#endif // RESHARD_PASSES_SUPPORT_ENTRIES_H
