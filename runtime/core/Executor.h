// Runs a plan on one rank: bind once, then run often.

#ifndef RESHARD_RUNTIME_CORE_EXECUTOR_H
#define RESHARD_RUNTIME_CORE_EXECUTOR_H

#include "runtime/core/Inbox.h"
#include "runtime/core/LocalTensor.h"
#include "runtime/core/Transport.h"

namespace reshard {

class Binding;

/// A plan compiled for only some engines, and planChecksum of its bytes.
struct SubsetPlan {
  std::shared_ptr<const Plan> plan;
  uint64_t checksum = 0;
};

/// What only a background plan needs.
struct BackgroundOptions {
  /// The ranks of this process's engine, which commit together. By default,
  /// those with its place on the rollout's `replicas` axis.
  std::vector<Rank> engine;
  /// This host's address on the way to the others. The interface that
  /// $RESHARD_SOCKET_IFNAME names comes first. If this is empty or loopback, so
  /// do those of $GLOO_SOCKET_IFNAME and $NCCL_SOCKET_IFNAME. With none of
  /// those, the host's name is looked up.
  std::string address;
};

struct BindOptions {
  std::shared_ptr<const Plan> plan;
  /// planChecksum of the plan's bytes.
  uint64_t checksum = 0;
  Rank rank = 0;
  std::shared_ptr<Store> store;
  /// Keeps executors that bind at the same time on one store apart.
  std::string name;
  Backend backend;

  /// Empty in a process without that side. Two processes may share a rank, one
  /// with each.
  std::optional<SideTensors> train;
  std::optional<SideTensors> rollout;
  /// The engines that take part, by their place on the rollout's `replicas`
  /// axis; by default all that the plan serves. The others need not be alive.
  std::optional<std::vector<int32_t>> replicas;

  /// False sends everything through staging and the transport.
  bool pulls = true;
  /// Ranks share memory only if they give the same text here. By default it is
  /// $RESHARD_HOST. Machines, namespaces and users are told apart anyway.
  std::string host;
  /// The caller's own reason to refuse, which every rank then throws. The
  /// backend may be empty, and of the sides only their presence counts.
  std::optional<Error> refusal;
  WaitPolicy wait;
  /// Called first in every run, so that the caller can look its tensors up
  /// again. If it throws an Error, all ranks refuse the run. It may be empty.
  std::function<void()> refresh;
  /// Gives the driver the free memory that the caller's allocator has kept. It
  /// is called before the executor or its transport allocates, and may be
  /// empty.
  std::function<void()> releaseCache;
  /// A process with a rollout side needs the first if the plan has a replay,
  /// and the second to audit such a plan.
  Replay replay;
  Rehearsal rehearse;
  /// For just `replicas`. It takes the place of `plan` if all processes have
  /// it.
  SubsetPlan subset;
  BackgroundOptions background;
};

struct RunOptions {
  /// All that give one must give the same, which the others then take.
  std::optional<int64_t> version;
  /// Compares digests of the trainer's replicas, and of every source and
  /// destination. If one rank asks for it, all do it.
  bool verify = false;
  /// Fills RunStats::spans.
  bool trace = false;
  CallerStream stream = nullptr;
  /// The caller's own reason to refuse, which every rank throws before a write.
  std::optional<Error> refusal;

  /// For managed rollout memory. Called once with each rollout storage, just
  /// before the first round that writes it, whether or not it is released.
  std::function<void(int64_t storage)> allocate;
  /// For TransferAndOffload. Called once with each train storage that holds a
  /// tensor of the plan, when no rank reads it any more and before the next
  /// round allocates. The memory should be free when it returns.
  std::function<void(int64_t storage)> offload;
  /// In place of the two above, for all the storages of a round at once.
  std::function<void(std::span<const int64_t> storages)> allocateAll;
  std::function<void(std::span<const int64_t> storages)> offloadAll;
};

/// What one lane did in one round, in seconds from the start of the run.
struct RoundSpan {
  Lane lane = Lane::Pack;
  int32_t phase = 0;
  /// Counted through the whole plan.
  int64_t round = 0;
  double start = 0;
  double end = 0;
};

struct RunStats {
  double seconds = 0;
  /// Payload that this process's sides gave to and took from other ranks. What
  /// a rank only relays does not count. With deltas, these are encoded bytes.
  int64_t bytesSent = 0;
  int64_t bytesReceived = 0;
  /// Seconds in `prepare`, `wait` (for peers to arrive), `transfer`, `finish`
  /// (for peers to be done) and, if asked for, `verify`.
  std::vector<std::pair<std::string, double>> phases;
  std::vector<RoundSpan> spans;
  /// On a background plan's trainer: the ranks that this one has stopped
  /// waiting for, since they are dead, silent or behind.
  std::vector<Rank> missed;
};

/// One thread at a time calls an executor. Failures are thrown as Error; what
/// a callback throws passes through. After a refusal or a mismatch it can run
/// again. After any other failure all ranks need a new one.
class Executor {
public:
  /// Collective over the ranks that take part. If one refuses, all throw. In a
  /// process that has no part, this and every other call return at once.
  explicit Executor(BindOptions options);
  /// Local. In a forked child it leaves everything to the parent.
  ~Executor();

  /// Collective. Returns once every rank's weights are in place, so no peer
  /// still reads this one's tensors.
  RunStats run(const RunOptions &options = {});

  /// `run` in three steps, which all processes take in this order. The first
  /// is collective, and writes nothing: once it returns, no process has
  /// refused. From then until the last, no tensor may change or move.
  void prepare(RunOptions options = {});
  /// Returns when this process has done its part of every round.
  void transfer();
  /// Collective. Waits for the peers, verifies if asked to, and sets `version`.
  RunStats finish();

  /// A background plan's `run`, in two steps. For such a plan, "collective"
  /// means over the trainer's ranks, or over those of one engine.
  ///
  /// On the trainer this is collective, and returns once the shards are copied
  /// out; it first commits an earlier version that is still pending. On an
  /// engine it only says which version to wait for, or without one the next,
  /// and takes the place of an earlier call.
  void start(RunOptions options = {});
  /// Whether `commit` has no more to wait for from the other side. It never
  /// blocks.
  bool ready();
  /// The trainer waits until the version is sent. On an engine it is
  /// collective: it waits until all ranks have the whole version, and then
  /// writes it. Of `options` it takes the stream and the refusal.
  RunStats commit(const RunOptions &options = {});

  /// Collective. Writes nothing, and throws a mismatch that names each of the
  /// rollout's tensors that a run would change. Of `options` it takes the
  /// stream and the refusal.
  void audit(const RunOptions &options = {});

  /// A barrier over all processes. If any passes a refusal, all throw it.
  void agree(const std::optional<Error> &refusal = std::nullopt);

  /// Whether a failure has left it unusable.
  bool hasFailed() const;
  /// On a background plan's trainer: the ranks that take from this one, and
  /// whose connections have ended.
  std::vector<Rank> disconnected() const;

  /// Whether BindOptions::subset has taken the place of the plan.
  bool runsSubset() const;

  /// Replaces WaitPolicy::seconds, as when binding needs longer than runs do.
  void setTimeout(double seconds);

  /// Whether this process binds `side`, and the plan and `replicas` use it.
  bool holds(Side side) const;
  /// The storages that hold a tensor of the plan on that side: those that
  /// RunOptions::allocate or offload is called with.
  std::vector<int64_t> storages(Side side) const;
  /// Whether another process has this rank's other side.
  bool hasPartner() const;
  /// Tells the partner that this process has reached `milestone`, a number
  /// that only grows from 0. This and awaitPartner work after a failure too.
  void reach(uint32_t milestone);
  /// Waits until the partner, if any, has reached `milestone`. Throws a peer
  /// error if it is dead or closed and has not.
  void awaitPartner(uint32_t milestone);

  /// That of the last complete run; empty after a partial write, and where the
  /// process's engine is left out.
  std::optional<int64_t> version() const;
  /// False from a partial write until the next complete run.
  bool weightsIntact() const;
  /// Whether same-host streams are read straight from their origin's tensors.
  bool pulls() const;
  /// The device memory that it holds: this rank's staging, workspace and
  /// inboxes.
  int64_t deviceBytes() const;
  /// Starts every key of this binding in the store, and of no other.
  std::string keyPrefix() const;
  /// What the user should hear about the binding.
  const std::vector<std::string> &warnings() const;

private:
  friend class Switch;
  /// Null in a process that has no part.
  Binding *binding() const;

  class Impl;
  std::unique_ptr<Impl> impl;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_EXECUTOR_H
