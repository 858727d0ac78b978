// The one thing that a back end supplies to run the conformance suite.

#ifndef RESHARD_TEST_RUNTIME_BACKEND_H
#define RESHARD_TEST_RUNTIME_BACKEND_H

#include "runtime/core/Transport.h"

namespace reshard::test {

/// Called once in each rank's process, never in the one that runs GoogleTest.
Backend makeBackend(Rank rank);

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_BACKEND_H
