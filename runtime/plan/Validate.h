// Structural validation: what must hold before anything indexes by a plan.

#ifndef RESHARD_RUNTIME_PLAN_VALIDATE_H
#define RESHARD_RUNTIME_PLAN_VALIDATE_H

#include "runtime/plan/Plan.h"

namespace reshard {

/// Limits, far above any real job, that keep all size arithmetic within 64
/// bits and all work bounded.
inline constexpr int64_t maxRanks = 16384;
inline constexpr int64_t maxLayers = 4096;
inline constexpr int64_t maxExperts = 16384;
inline constexpr int64_t maxMembers = int64_t{1} << 20;
inline constexpr int64_t maxFamilyElements = int64_t{1} << 46;
inline constexpr int64_t maxBytes = int64_t{1} << 56;
inline constexpr int64_t maxRounds = int64_t{1} << 24;

/// Each of these throws an input error that names what is wrong.
void validateId(Id id, size_t count, const char *what);
void validate(const Mesh &mesh, int32_t worldSize);
void validate(const Tensor &tensor);
void validate(const Buffer &buffer);
void validate(const Box &box, const Tensor &tensor);
void validate(const Piece &piece, const Tensor &tensor, const Buffer &buffer);
void validate(const Cluster &cluster);
/// For a background plan, given the ranks of each side in any order.
void requireSeparate(std::vector<Rank> train, Ranks rollout);

/// Throws an input error unless every index is in range, every box lies in its
/// tensor and every piece in its buffer.
void validate(const Layouts &layouts);

/// As above, and every move lies in both its pieces, on ranks that hold them,
/// and every transfer in its staging slot. Whether the plan moves the right
/// things is the checker's question.
void validate(const Plan &plan);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_VALIDATE_H
