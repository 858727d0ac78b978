// Plans as bytes: a checksummed header, then a FlatBuffer (Plan.fbs).

#ifndef RESHARD_RUNTIME_PLAN_PLANFILE_H
#define RESHARD_RUNTIME_PLAN_PLANFILE_H

#include "runtime/plan/Plan.h"

#include <filesystem>

namespace reshard {

/// Of plans and of IR. Every earlier version is read too.
inline constexpr uint32_t planFormatVersion = 4;

/// Equal plans give equal bytes.
std::string serializePlan(const Plan &plan);

/// Reads and validates untrusted bytes; throws an input error if they are not
/// a well-formed plan.
Plan parsePlan(std::string_view bytes);

/// The same for the layouts and one rank's part of the phases, which is all
/// that an executor of that rank needs. A rank that the plan lacks has no part.
Plan parsePlanFor(std::string_view bytes, Rank rank);

/// The checksum in the header of bytes that parsePlan accepts. Ranks compare
/// it to make sure that they hold the same plan.
uint64_t planChecksum(std::string_view bytes);

/// Reads the file and parses it. Errors name the path.
Plan loadPlan(const std::filesystem::path &path);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_PLANFILE_H
