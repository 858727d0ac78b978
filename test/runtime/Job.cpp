#include "test/runtime/Job.h"

#include "runtime/plan/Validate.h"
#include "test/runtime/Backend.h"

#include <csignal>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

namespace reshard::test {
namespace {

/// A process that is still there after this long has hung.
constexpr unsigned hangSeconds = 120;

/// Leaves without running the parent's exit handlers.
[[noreturn]] void leave() {
#ifdef __SANITIZE_ADDRESS__
  __lsan_do_leak_check();
#endif
  std::fflush(nullptr);
  _exit(testing::Test::HasFailure() ? 1 : 0);
}

} // namespace

RunStats Worker::sync(Executor &executor, int version, RunOptions run) {
  train.fill(version);
  rollout.poison();
  run.version = version;
  RunStats stats = executor.run(run);
  EXPECT_THAT(train.faults(version), testing::IsEmpty());
  // A trainer may go on at once: no peer still reads it.
  train.poison();
  EXPECT_THAT(rollout.faults(version), testing::IsEmpty());
  EXPECT_EQ(executor.version(), version);
  EXPECT_TRUE(executor.weightsIntact());
  return stats;
}

void Worker::syncTwice() {
  Executor executor(options);
  sync(executor, 1);
  sync(executor, 2, {.verify = true});
}

Job::Job(Plan given, const Setup &setup)
    : plan(std::make_shared<Plan>(std::move(given))), setup(setup) {
  validate(*plan);
}

std::vector<Job::Role> Job::roles() const {
  std::vector<Role> all;
  for (Rank rank = 0; rank < plan->layouts.worldSize; ++rank) {
    auto isAmong = [&](const std::vector<Rank> &ranks) {
      return std::ranges::count(ranks, rank) > 0;
    };
    bool train = isAmong(plan->layouts.train.ranks);
    bool rollout = isAmong(plan->layouts.rollout.ranks);
    if (isAmong(absentEngines)) {
      if (train)
        all.push_back({rank, true, false});
    } else if (setup.split && train && rollout) {
      all.push_back({rank, true, false});
      all.push_back({rank, false, true});
    } else {
      all.push_back({rank, train, rollout});
    }
  }
  return all;
}

void Job::work(Role role, const std::function<void(Worker &)> &body) {
  SCOPED_TRACE(concat("rank ", role.rank, role.train ? " train" : "",
                      role.rollout ? " rollout" : ""));
  BindOptions options{plan, 1, role.rank, store, "", makeBackend(role.rank)};
  Device &device = *options.backend.device;
  Model train(plan->layouts, Side::Train, role.train ? role.rank : -1, device,
              setup.trainStrides);
  Model rollout(plan->layouts, Side::Rollout, role.rollout ? role.rank : -1,
                device, setup.rolloutStrides);
  if (role.train)
    options.train = train.describe();
  if (role.rollout)
    options.rollout = rollout.describe();
  options.pulls = setup.pulls;
  options.host =
      concat(setup.ranksPerHost ? role.rank / setup.ranksPerHost : 0);
  options.wait.seconds = setup.timeout;
  Worker worker{role.rank, train, rollout, options};
  try {
    body(worker);
  } catch (const std::exception &error) {
    ADD_FAILURE() << error.what();
  }
}

void Job::run(const std::function<void(Worker &)> &body) {
  std::fflush(nullptr);
  std::vector<pid_t> children;
  for (Role role : roles()) {
    pid_t child = fork();
    ASSERT_GE(child, 0);
    children.push_back(child);
    if (child != 0)
      continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(hangSeconds);
    try {
      work(role, body);
    } catch (const std::exception &error) {
      ADD_FAILURE() << error.what();
    }
    leave();
  }

  std::vector<pid_t> frozen;
  for (pid_t child : children) {
    int status = 0;
    waitpid(child, &status, WUNTRACED);
    if (WIFSTOPPED(status))
      frozen.push_back(child);
    EXPECT_TRUE(status == 0 || store->get(concat("fallen/", child)))
        << "a process ended with wait status " << status;
  }
  for (pid_t child : frozen) {
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
  }
}

void Job::fallOver(int signal) {
  if (!testing::Test::HasFailure())
    store->set(concat("fallen/", getpid()), "");
  std::fflush(nullptr);
  raise(signal);
  std::abort();
}

void Job::meet(const std::string &name, int count) {
  store->add(name, 1);
  pollUntil({30}, name, [&] { return store->add(name, 0) >= count; });
}

Error errorOf(const std::function<void()> &action) {
  try {
    action();
  } catch (const Error &error) {
    return error;
  }
  ADD_FAILURE() << "no error was thrown";
  return {ErrorKind::Input, ""};
}

void expectError(const Error &error, ErrorKind kind,
                 const std::vector<std::string> &parts) {
  EXPECT_EQ(error.kind, kind) << error.what();
  for (const std::string &part : parts)
    EXPECT_THAT(error.what(), testing::HasSubstr(part));
}

} // namespace reshard::test
