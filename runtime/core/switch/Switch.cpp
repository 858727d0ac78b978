#include "runtime/core/switch/Switch.h"

#include "runtime/core/switch/Room.h"

#include <cstdio>

namespace reshard {

Switch::Switch(Executor &executor, MemoryPlan plan, Rank rank, JobView &job,
               Hooks hooks, SwitchObserver observer)
    : executor(&executor), plan(std::move(plan)), rank(rank), job(job),
      hooks(std::move(hooks)), observer(std::move(observer)),
      isEngine(executor.holds(Side::Rollout)) {}

void Switch::observe(const std::string &part,
                     const std::function<void()> &work) {
  auto end = [&] {
    if (observer.end)
      observer.end();
  };
  if (observer.begin)
    observer.begin(part);
  // Not a destructor, since an observer may throw.
  try {
    work();
  } catch (...) {
    end();
    throw;
  }
  end();
}

void Switch::warn(const std::string &text) const {
  if (observer.warn)
    observer.warn(text);
  else
    std::fputs(concat("reshard: warning: ", text, '\n').c_str(), stderr);
}

Error Switch::failureOf(std::string_view step,
                        const std::exception &cause) const {
  const auto *error = dynamic_cast<const Error *>(&cause);
  ErrorKind kind = dynamic_cast<const std::bad_alloc *>(&cause)
                       ? ErrorKind::Memory
                       : ErrorKind::Input;
  return {error ? error->kind : kind,
          concat(step, " failed on rank ", rank, ": ", cause.what()),
          {rank}};
}

void Switch::callHook(const char *name, const std::function<void()> &hook) try {
  if (hook)
    hook();
} catch (const std::exception &cause) {
  Error error = failureOf(concat("hook ", name), cause);
  // Whatever the engine derives from its new weights may be stale.
  error.weightsIntact = &hook != &hooks.afterUpdate;
  throw Error(error);
}

void Switch::afterUpdate() {
  if (isEngine)
    callHook("after_update", hooks.afterUpdate);
}

Binding *Switch::binding() const {
  return executor ? executor->binding() : nullptr;
}

std::optional<Room> Switch::room() const {
  if (!binding())
    return std::nullopt;
  return Room(*binding(), job.pool());
}

MoveOptions Switch::moveOptions() const { return {.wait = policy}; }

void Switch::leave(bool waits) {
  if (!inventory)
    return;
  progress = Progress::Idle;
  job.useRolloutRandom(*seed);
  try {
    observe("exit_rollout", [&] {
      // After a failure, the trainer goes on to change what was being copied.
      if (copiesAhead)
        for (const StorageSet &leaving : inventory->leaving)
          registry().dropCopiesAhead(leaving.keys, policy);
      copiesAhead = false;
      sleep();
      if (waits && !std::ranges::all_of(inventory->leaving, &StorageSet::empty))
        awaitSleep();
      bringBack();
      inventory.reset();
    });
  } catch (...) {
    job.useTrainRandom();
    throw;
  }
  job.useTrainRandom();
}

void Switch::turnBack(const Error *cause) try {
  // A partner that has just let one wait run out is not given another.
  bool late = cause && cause->kind == ErrorKind::Timeout &&
              std::ranges::count(cause->peers, rank) != 0;
  leave(cause && !late);
} catch (const Error &error) {
  warn(concat(error.what(), "; call exit_rollout to finish the way back"));
}

void Switch::saveKept() {
  if (binding() && binding()->kept)
    binding()->kept->save(job.pool().stream(), policy);
}

void Switch::setFilled(bool value) {
  filled = value;
  if (binding() && binding()->kept)
    binding()->kept->inPlace = value;
}

void Switch::sleep() {
  if (filled) {
    setFilled(false);
    saveKept();
  }
  std::optional<Room> device = room();
  if (engineAwake) {
    std::optional<int64_t> before = device ? device->freeBytes() : std::nullopt;
    observe("sleep", [&] { callHook("sleep", hooks.sleep); });
    engineAwake = false;
    if (before) {
      // The trainer may be another process, which can use only what the driver
      // has.
      device->releaseCache();
      hasSlept = true;
      cacheAsleep = *device->freeBytes() - *before >= plan.kvCache / 2;
    }
  }
  if (vacated)
    registry().offload(inventory->managed.requests(Residency::Vacant),
                       moveOptions());
  if (executor && isEngine)
    executor->reach(entries);
}

void Switch::awaitSleep() try {
  if (executor && !isEngine)
    observe("await_sleep", [&] { executor->awaitPartner(entries); });
} catch (const Error &error) {
  // An engine that is dead or closed will never say that it sleeps.
  if (error.kind != ErrorKind::Peer)
    throw;
}

void Switch::bringBack() {
  for (Action action : plan.exit) {
    StorageSet &away = (*inventory)[action.state];
    if (action.kind == ActionKind::Sleep || away.empty())
      continue;
    MoveOptions move = moveOptions();
    // The job frees its gradients, and must be able to use that memory again.
    if (action.state != StateKind::Grads)
      move.packing = Packing::Tight;
    observe(concat(action.kind == ActionKind::Reload ? "reload_" : "rebuild_",
                   stateKindName(action.state)),
            [&] { registry().reload(away.keys, move); });
    away = {};
  }
}

} // namespace reshard
