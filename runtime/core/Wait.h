// Waits that end: each has a deadline and can be interrupted.

#ifndef RESHARD_RUNTIME_CORE_WAIT_H
#define RESHARD_RUNTIME_CORE_WAIT_H

#include "runtime/plan/Error.h"
#include "runtime/plan/RankSets.h"

#include <chrono>
#include <functional>
#include <string_view>
#include <thread>

namespace reshard {

using Clock = std::chrono::steady_clock;

inline double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

struct WaitPolicy {
  /// The longest that any one wait may take.
  double seconds = 300;
  /// Called now and then on the waiting thread. It throws to end the wait: on
  /// Ctrl-C, or when a peer or the transport has failed. It may be empty.
  std::function<void()> interrupt;
};

/// One wait. Block for at most `slice` at a time, and call `check` in between.
class Deadline {
public:
  static constexpr std::chrono::milliseconds slice{20};

  explicit Deadline(const WaitPolicy &policy) : policy(policy) {}

  /// Runs the interrupt callback, and throws a timeout error if time is up.
  /// `what` completes "timed out after 5 s waiting for".
  void check(std::string_view what, Ranks peers = {});

  /// Runs the interrupt callback, and says whether time is up.
  bool expired();

  /// Sleeps for a small share of the time waited so far.
  void rest() const;

  /// Checks, then rests.
  void pause(std::string_view what, Ranks peers = {}) {
    check(what, peers);
    rest();
  }

private:
  const WaitPolicy &policy;
  Clock::time_point start = Clock::now();
  Clock::time_point lastInterrupt = start;
};

/// Waits for something that can only be polled.
template <typename Predicate>
void pollUntil(const WaitPolicy &policy, std::string_view what, Predicate done,
               Ranks peers = {}) {
  for (Deadline deadline(policy); !done();)
    deadline.pause(what, peers);
}

/// Polls like pollUntil, but returns false when time is up.
template <typename Predicate>
bool pollWithin(Deadline &deadline, Predicate done) {
  while (!done()) {
    if (deadline.expired())
      return false;
    deadline.rest();
  }
  return true;
}

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_WAIT_H
