#include "runtime/core/Wait.h"

namespace reshard {

bool Deadline::expired() {
  if (policy.interrupt && Clock::now() - lastInterrupt >= slice / 2) {
    policy.interrupt();
    lastInterrupt = Clock::now();
  }
  return secondsSince(start) >= policy.seconds;
}

void Deadline::check(std::string_view what, Ranks peers) {
  if (expired())
    throw Error(
        ErrorKind::Timeout,
        concat("timed out after ", policy.seconds, " s waiting for ", what),
        {peers.begin(), peers.end()});
}

void Deadline::rest() const {
  std::this_thread::sleep_for(std::clamp<Clock::duration>(
      (Clock::now() - start) / 32, std::chrono::microseconds(20), slice));
}

} // namespace reshard
