// Where ranks lie on a mesh. An axis that a mesh lacks has size 1.

#ifndef RESHARD_RUNTIME_PLAN_MESH_H
#define RESHARD_RUNTIME_PLAN_MESH_H

#include "runtime/plan/Layouts.h"

namespace reshard {

/// How one axis runs through a mesh's positions.
struct AxisIndex {
  AxisIndex(const Mesh &mesh, std::string_view axis);

  /// The coordinate of the rank at `position`.
  int64_t at(int64_t position) const { return position / stride % size; }

  int64_t size = 1;
  /// The distance between neighbours, in positions.
  int64_t stride = 1;
};

/// The ranks that differ from `rank` only on `axis`, in that axis's order.
/// Throws an input error if the mesh lacks the rank.
std::vector<Rank> ranksAlong(const Mesh &mesh, std::string_view axis,
                             Rank rank);

/// The rank at these coordinates, and at 0 on every other axis. Throws an input
/// error for a coordinate that is out of range.
Rank rankAt(const Mesh &mesh,
            const std::map<std::string, int64_t> &coordinates);

/// The ranks of these engines, ascending; of all, if none is named. Throws an
/// input error for an engine that the mesh lacks.
std::vector<Rank> ranksOfEngines(const Mesh &rollout,
                                 std::span<const int32_t> replicas);

/// The rollout's ranks that get the weights, ascending.
inline std::vector<Rank> servedRanks(const Layouts &layouts) {
  return ranksOfEngines(layouts.rollout, layouts.replicas);
}

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_MESH_H
