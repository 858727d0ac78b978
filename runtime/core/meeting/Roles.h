// Which sides of which ranks take part in a binding.

#ifndef RESHARD_RUNTIME_CORE_MEETING_ROLES_H
#define RESHARD_RUNTIME_CORE_MEETING_ROLES_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// One side of one rank. A process fills one or both of its rank's roles.
struct Role {
  Rank rank = 0;
  Side side = Side::Train;
};

/// The roles that a plan needs filled.
class Roles {
public:
  /// Throws an input error if `replicas` names none that the plan has.
  Roles(const Plan &plan, const std::optional<std::vector<int32_t>> &replicas);

  /// Leaves the roles of just these ranks, among which the plan's rounds stay.
  void keepOnly(Ranks ranks);

  Rank numRanks() const { return static_cast<Rank>(train.size()); }
  bool has(Rank rank, Side side) const;
  /// The train roles, then the rollout's.
  std::vector<Role> all() const;
  /// Whether some engine is left out.
  bool partial() const { return leftOut; }
  /// Whether the plan was compiled for just the engines that take part.
  bool arePlanned() const { return planned; }
  /// The side whose process has the rank's staging and joins the transport.
  /// Engines come and go, so it is the trainer's if there is one.
  Side owner(Rank rank) const {
    return has(rank, Side::Train) ? Side::Train : Side::Rollout;
  }

private:
  /// A rank that only relays has a train role.
  std::vector<bool> train;
  std::vector<bool> rollout;
  bool leftOut = false;
  bool planned = true;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_MEETING_ROLES_H
