// Runs a test body in a forked process for each rank, or for each side of each.

#ifndef RESHARD_TEST_RUNTIME_JOB_H
#define RESHARD_TEST_RUNTIME_JOB_H

#include "runtime/core/Executor.h"
#include "test/runtime/FileStore.h"
#include "test/runtime/Model.h"

#include <gmock/gmock.h>

namespace reshard::test {

struct Setup {
  const char *name = "Pulls";
  bool pulls = true;
  /// Each rank's trainer and engine are two processes.
  bool split = false;
  /// Ranks claim to be on hosts of this many; 0 means all on one.
  int ranksPerHost = 0;
  Strides trainStrides = Strides::Contiguous;
  Strides rolloutStrides = Strides::Contiguous;
  double timeout = 30;
};

/// One of each way in which bytes can travel.
inline const std::vector<Setup> allSetups{
    {"Pulls"},
    {"Staged", false},
    {"TwoHosts", true, false, 2},
    {"SplitPulls", true, true},
    {"SplitStagedTwoHosts", false, true, 2}};

inline std::ostream &operator<<(std::ostream &out, const Setup &setup) {
  return out << setup.name;
}

/// What a process has. A side that it lacks has no tensors.
struct Worker {
  /// Syncs `version` into poisoned tensors and expects every byte to be right.
  RunStats sync(Executor &executor, int version, RunOptions run = {});
  /// Binds, and syncs two versions.
  void syncTwice();

  const Rank rank;
  Model &train;
  Model &rollout;
  BindOptions options;
};

class Job {
public:
  /// The plan has to pass validation.
  explicit Job(Plan plan, const Setup &setup = {});

  /// Fails the test if a process does, by an expectation or otherwise.
  void run(const std::function<void(Worker &)> &body);

  /// Kills or freezes the calling process, which then counts as passed.
  [[noreturn]] void fallOver(int signal);
  /// Waits until `count` processes have called this with `name`.
  void meet(const std::string &name, int count);

  std::shared_ptr<const Plan> plan;
  Setup setup;
  std::shared_ptr<FileStore> store = std::make_shared<FileStore>();
  /// The engines of these ranks are not started.
  std::vector<Rank> absentEngines;

private:
  struct Role {
    Rank rank = 0;
    bool train = false;
    bool rollout = false;
  };

  std::vector<Role> roles() const;
  void work(Role role, const std::function<void(Worker &)> &body);
};

/// The error that `action` throws. The test fails if there is none.
Error errorOf(const std::function<void()> &action);

/// Expects that kind, and a message that has each of `parts`.
void expectError(const Error &error, ErrorKind kind,
                 const std::vector<std::string> &parts);

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_JOB_H
