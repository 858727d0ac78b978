#include "runtime/core/Wait.h"

namespace reshard {

void Deadline::check(std::string_view what, Ranks peers) {
  if (policy.interrupt && Clock::now() - lastInterrupt >= slice / 2) {
    policy.interrupt();
    lastInterrupt = Clock::now();
  }
  if (secondsSince(start) >= policy.seconds)
    throw Error(
        ErrorKind::Timeout,
        concat("timed out after ", policy.seconds, " s waiting for ", what),
        {peers.begin(), peers.end()});
}

void Deadline::pause(std::string_view what, Ranks peers) {
  check(what, peers);
  std::this_thread::sleep_for(std::clamp<Clock::duration>(
      (Clock::now() - start) / 32, std::chrono::microseconds(20), slice));
}

} // namespace reshard
