#include "runtime/plan/Mesh.h"

#include "runtime/plan/Error.h"

namespace reshard {

AxisIndex::AxisIndex(const Mesh &mesh, std::string_view axis) {
  for (const MeshAxis &faster : mesh.axes) {
    if (faster.name == axis) {
      size = faster.size;
      return;
    }
    stride *= faster.size;
  }
}

std::vector<Rank> ranksAlong(const Mesh &mesh, std::string_view axis,
                             Rank rank) {
  int64_t position = std::ranges::find(mesh.ranks, rank) - mesh.ranks.begin();
  if (position == std::ssize(mesh.ranks))
    refuse(mesh.label, " has no rank ", rank);
  AxisIndex index(mesh, axis);
  int64_t first = position - index.at(position) * index.stride;
  std::vector<Rank> ranks(index.size);
  for (int64_t i = 0; i < index.size; ++i)
    ranks[i] = mesh.ranks[first + i * index.stride];
  return ranks;
}

Rank rankAt(const Mesh &mesh,
            const std::map<std::string, int64_t> &coordinates) {
  int64_t position = 0;
  for (const auto &[axis, coordinate] : coordinates) {
    AxisIndex index(mesh, axis);
    if (coordinate < 0 || coordinate >= index.size)
      refuse("number ", coordinate, " along ", axis, ", but ", mesh.label,
             " has ", axis, '=', index.size);
    position += coordinate * index.stride;
  }
  return mesh.ranks[position];
}

std::vector<Rank> ranksOfEngines(const Mesh &rollout,
                                 std::span<const int32_t> replicas) {
  AxisIndex engines(rollout, "replicas");
  std::vector<bool> chosen(engines.size, replicas.empty());
  for (int32_t replica : replicas) {
    if (replica < 0 || replica >= engines.size)
      refuse("replicas names ", replica, ", but ", rollout.label, " has ",
             engines.size, "; use 0 to ", engines.size - 1);
    chosen[replica] = true;
  }
  std::vector<Rank> ranks;
  for (int64_t position = 0; position < std::ssize(rollout.ranks); ++position)
    if (chosen[engines.at(position)])
      ranks.push_back(rollout.ranks[position]);
  makeSet(ranks);
  return ranks;
}

} // namespace reshard
