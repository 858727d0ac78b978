#include "runtime/core/meeting/Roles.h"

#include "runtime/plan/Error.h"
#include "runtime/plan/Mesh.h"

namespace reshard {

Roles::Roles(const Plan &plan,
             const std::optional<std::vector<int32_t>> &replicas)
    : train(plan.layouts.worldSize), rollout(plan.layouts.worldSize) {
  const Mesh &mesh = plan.layouts.rollout;
  if (replicas && replicas->empty())
    refuse("replicas is empty; name at least one of 0 to ",
           AxisIndex(mesh, "replicas").size - 1);
  std::vector<Rank> served =
      ranksOfEngines(mesh, replicas.value_or(std::vector<int32_t>()));
  leftOut = served.size() < mesh.ranks.size();
  planned = served == servedRanks(plan.layouts);
  if (!planned && !plan.layouts.replicas.empty())
    refuse("the plan serves only replicas ", formatRanks(plan.layouts.replicas),
           "; bind it with just those, or compile it for others");

  for (Rank rank : plan.layouts.train.ranks)
    train[rank] = true;
  for (Rank rank : served)
    rollout[rank] = true;
  for (Rank rank = 0; planned && rank < plan.layouts.worldSize; ++rank)
    if (!rollout[rank] && plan.slotBytes[rank] > 0)
      train[rank] = true;
}

void Roles::keepOnly(Ranks ranks) {
  for (Rank rank = 0; rank < numRanks(); ++rank)
    if (!contains(ranks, rank))
      train[rank] = rollout[rank] = false;
  planned = true;
}

bool Roles::has(Rank rank, Side side) const {
  return rank < std::ssize(train) &&
         (side == Side::Rollout ? rollout : train)[rank];
}

std::vector<Role> Roles::all() const {
  std::vector<Role> roles;
  for (Side side : {Side::Train, Side::Rollout})
    for (Rank rank = 0; rank < std::ssize(train); ++rank)
      if (has(rank, side))
        roles.push_back({rank, side});
  return roles;
}

} // namespace reshard
