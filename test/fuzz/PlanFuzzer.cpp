// An input is the body of a plan file: whoever makes up a plan can give it the
// right checksum too.

#include "runtime/plan/Codec.h"
#include "runtime/plan/PlanFile.h"
#include "runtime/plan/Validate.h"
#include "test/fuzz/Seeds.h"

using namespace reshard;

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int *, char ***) {
  if (const char *plans = std::getenv("RESHARD_TEST_PLANS"))
    for (const auto &file : std::filesystem::directory_iterator(plans))
      test::addSeed(encodePlan(loadPlan(file.path())));
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  Plan plan;
  try {
    plan = std::string_view(data, size).starts_with("RPLN")
               ? parsePlan({data, size})
               : decodePlan({data, size});
    validate(plan);
  } catch (const Error &) {
    return 0;
  }
  // What was accepted once must be accepted again, unchanged.
  std::string bytes = serializePlan(plan);
  parsePlanFor(bytes, 1);
  if (serializePlan(parsePlan(bytes)) != bytes)
    std::abort();
  return 0;
}
// NOLINTEND(readability-identifier-naming)
