// Between a Plan and the FlatBuffer that is the body of its file.

#ifndef RESHARD_RUNTIME_PLAN_CODEC_H
#define RESHARD_RUNTIME_PLAN_CODEC_H

#include "runtime/plan/Plan.h"

namespace reshard {

std::string encodePlan(const Plan &plan);

/// Checks the encoding alone; the result has yet to be validated. With a rank,
/// it decodes only that rank's part.
Plan decodePlan(std::string_view body, std::optional<Rank> rank = std::nullopt);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_CODEC_H
