// Where the compiler's own plans are, which CMakeLists.txt lists.

#ifndef RESHARD_TEST_RUNTIME_COMPILEDPLANS_H
#define RESHARD_TEST_RUNTIME_COMPILEDPLANS_H

#include <cstdlib>
#include <filesystem>
#include <optional>

namespace reshard::test {

inline constexpr const char *noCompiledPlans =
    "this build has no compiler, and RESHARD_TEST_PLANS names no folder of "
    "compiled plans";

inline std::optional<std::filesystem::path> compiledPlans() {
  const char *given = std::getenv("RESHARD_TEST_PLANS");
  std::filesystem::path folder = given ? given : RESHARD_TEST_PLANS;
  return given || exists(folder) ? std::optional(folder) : std::nullopt;
}

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_COMPILEDPLANS_H
