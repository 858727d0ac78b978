// The switch between training and rollout: a plan's memory actions and the
// engine's hooks, around its transfer.

#ifndef RESHARD_RUNTIME_CORE_SWITCH_SWITCH_H
#define RESHARD_RUNTIME_CORE_SWITCH_SWITCH_H

#include "runtime/core/SwitchOptions.h"
#include "runtime/core/switch/Inventory.h"

namespace reshard {

class Room;

/// One thread at a time calls it. The executor and the job outlive it,
/// unless `forgetExecutor` is called.
class Switch {
public:
  Switch(Executor &executor, MemoryPlan plan, Rank rank, JobView &job,
         Hooks hooks, SwitchObserver observer);

  /// Collective. Offloads, moves the weights and wakes the engine, in the
  /// plan's order. If it throws, it has gone back to training.
  RunStats enter(RunOptions options);

  /// `enter` in three steps, which all processes take in this order. Each goes
  /// back to training if it throws. The first does all that comes before the
  /// transfer, and ends with the engine's weights awake.
  void makeRoom(RunOptions options);
  void transfer();
  /// Does the remaining offloads, and wakes the KV cache.
  RunStats finish();

  /// Puts the engine to sleep and reloads the trainer. If it throws, another
  /// call resumes at the step that failed.
  void exit() { leave(/*waits=*/true); }
  /// Exits on account of a failure, which a further one must not hide: that
  /// becomes a warning. Null stands for an interruption, such as Ctrl-C.
  void turnBack(const Error *cause);

  /// Tells the engine of a plain run.
  void afterUpdate();
  /// The way back stays open.
  void forgetExecutor() { executor = nullptr; }

  /// From the start of `enter` until `exit` has succeeded.
  bool inRollout() const { return inventory.has_value(); }

private:
  enum class Progress : uint8_t { Idle, HasRoom, Transferred };

  // Switch.cpp: what both ways share, and the way back.
  void observe(const std::string &part, const std::function<void()> &work);
  void warn(const std::string &text) const;
  Error failureOf(std::string_view step, const std::exception &cause) const;
  void callHook(const char *name, const std::function<void()> &hook);
  Binding *binding() const;
  std::optional<Room> room() const;
  MoveOptions moveOptions() const;
  void leave(bool waits);
  void saveKept();
  void setFilled(bool value);
  void sleep();
  void awaitSleep();
  void bringBack();

  // Enter.cpp: the way in.
  void advance(Progress from, const std::function<void()> &step, Progress to);
  void attempt(std::string_view step, const std::function<void()> &work);
  void part(const std::string &name, const std::function<void()> &work);
  void meet();
  void introduce();
  void survey();
  void vacate();
  void follow(Action action);
  void wakeWeights();
  void wakeCache();
  void wake(const char *name, const std::function<void()> &hook,
            const std::function<void(Room &)> &check);
  void tell(const char *name, const std::function<void()> &hook);

  // Offloads.cpp: when the trainer's state leaves, and what of it.
  bool offloadsInTransfer() const;
  std::span<const Action> actionsBeforeTransfer() const;
  std::span<const Action> actionsAfterTransfer() const;
  std::optional<int64_t> freeBytes() const;
  void copyAhead(std::span<const Action> actions);
  void takeOff(StateKind kind, Residency target);
  void takeOffEarly();
  void takeOffRest(int64_t neededBytes);
  int64_t growthDuringTransfer() const;
  void prepareLeavingWeights();
  void allocateInRound(std::span<const int64_t> ids);
  void offloadInRound(std::span<const int64_t> ids);

  Executor *executor;
  const MemoryPlan plan;
  const Rank rank;
  JobView &job;
  const Hooks hooks;
  const SwitchObserver observer;
  const bool isEngine;
  /// The executor's, which holds after it has gone.
  WaitPolicy policy;

  std::optional<uint64_t> seed;
  /// By round, the managed weights that come to this rank's device.
  std::vector<int64_t> arrivingBytes;
  /// Whether this rank's tensors share storages that the plan has apart.
  bool sharesMore = false;
  /// How many times this process has started into a rollout.
  uint32_t entries = 0;
  /// What the way back has yet to undo.
  std::optional<Inventory> inventory;
  bool engineAwake = false;
  bool vacated = false;
  bool copiesAhead = false;
  /// Whether a transfer has filled the engine's weights since they woke.
  bool filled = false;
  /// Whether the KV cache is known to have no memory now.
  bool cacheAsleep = false;
  bool hasSlept = false;
  /// What waking the weights took beyond them. Some engines wake all at once.
  int64_t wokenEarly = 0;

  /// The way in that is under way.
  Progress progress = Progress::Idle;
  RunOptions options;
  RunStats stats;
  /// After a step fails here, the next ones are skipped, up to a collective
  /// that tells every rank.
  std::optional<Error> failure;
  /// Whether a trainer may have freed memory since all processes last met.
  bool trainerAhead = false;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_SWITCH_SWITCH_H
