// Finds out whether every process has the same plan for a subset of engines.
// One without a compiler has none, and then all run the plan for all engines.

#ifndef RESHARD_RUNTIME_CORE_MEETING_SUBSETPOLL_H
#define RESHARD_RUNTIME_CORE_MEETING_SUBSETPOLL_H

#include "runtime/core/meeting/Rendezvous.h"

namespace reshard {

class SubsetPoll {
public:
  /// Collective. If any process refuses, or they disagree on the whole plan or
  /// on the engines, all throw.
  SubsetPoll(std::shared_ptr<Store> store, const std::string &name,
             const WaitPolicy &policy, const Roles &roles, Member self);

  bool isUnanimous() const { return unanimous; }

  /// Takes the poll's keys out of the store, once all processes have met again.
  void sweep() { store.sweep(); }

private:
  StoreClient store;
  bool unanimous = false;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_MEETING_SUBSETPOLL_H
