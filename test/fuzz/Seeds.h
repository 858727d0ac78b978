#ifndef RESHARD_TEST_FUZZ_SEEDS_H
#define RESHARD_TEST_FUZZ_SEEDS_H

#include "runtime/plan/Error.h"
#include "runtime/plan/Files.h"

#include <cstdlib>

namespace reshard::test {

/// Adds a valid input to the corpus that the build names, if it names one.
inline void addSeed(std::string_view bytes) {
  if (const char *corpus = std::getenv("RESHARD_FUZZ_CORPUS"))
    writeFileAtomically(
        concat(corpus, "/seed", std::hash<std::string_view>()(bytes)), bytes);
}

} // namespace reshard::test

#endif // RESHARD_TEST_FUZZ_SEEDS_H
