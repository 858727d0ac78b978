#include "runtime/core/Executor.h"

#include "runtime/core/background/BackgroundSync.h"
#include "runtime/core/execution/Replicas.h"
#include "runtime/core/execution/Runner.h"
#include "runtime/core/meeting/SubsetPoll.h"
#include "runtime/plan/Inboxes.h"

#include <unistd.h>

namespace reshard {
namespace {

constexpr const char *forked = "this executor belongs to the process that this "
                               "one was forked from; call it there";

void validateTimeout(double seconds) {
  if (!(seconds > 0))
    refuse("timeout must be above 0 seconds, not ", seconds);
}

void validateOptions(const BindOptions &options) {
  if (!options.plan || !options.store)
    refuse("an executor needs a plan and a store");
  if (options.rank < 0)
    refuse("rank must be 0 or more, not ", options.rank);
  if (options.plan->partOf.value_or(options.rank) != options.rank)
    refuse("rank ", options.rank, " was given the part of rank ",
           *options.plan->partOf);
  validateTimeout(options.wait.seconds);
}

/// Refuses tensors for a side that the plan does not put on this rank.
std::optional<Error> misplacedSide(const BindOptions &options) {
  const Layouts &layouts = options.plan->layouts;
  for (Side side : {Side::Train, Side::Rollout}) {
    const auto &given = side == Side::Train ? options.train : options.rollout;
    const Mesh &mesh = side == Side::Train ? layouts.train : layouts.rollout;
    std::vector<Rank> ranks = mesh.ranks;
    makeSet(ranks);
    if (given && !given->tensors.empty() && !contains(ranks, options.rank))
      return Error(ErrorKind::Binding,
                   concat("has ", sideName(side),
                          " tensors, but the plan puts ", mesh.label, " on ",
                          nameRanks(ranks), "; pass no ", sideName(side),
                          " side here"));
  }
  return std::nullopt;
}

bool hasRole(const BindOptions &options, const Roles &roles) {
  return fillsRole(options, roles, Side::Train) ||
         fillsRole(options, roles, Side::Rollout);
}

/// An audit runs the phases that fill the workspace, and no others but
/// inboxes'.
void requireAuditable(const Binding &binding) {
  const Layouts &layouts = binding.plan->layouts;
  if (binding.rollout && layouts.replayScratch && !binding.rehearse)
    throw Error(ErrorKind::Binding,
                "the plan has a replay, which an audit must rehearse; use "
                "reshard.connect, or pass `rehearse`");
  for (size_t index = 0; index < binding.plan->phases.size(); ++index) {
    const Phase &phase = binding.plan->phases[index];
    bool fillsWorkspace = !phase.measures.empty();
    for (Id buffer : targetsOf(layouts, phase))
      fillsWorkspace |= layouts.buffers[buffer].side == Side::Workspace;
    if (fillsWorkspace && binding.schedule.phaseBatches[index] == 0)
      refuse("the plan cannot be audited, because one phase both fills the "
             "workspace and writes the engine's tensors; give each its own");
  }
}

/// Has the callback for a round's storages call the one for a single storage.
void forEach(std::function<void(int64_t)> one,
             std::function<void(std::span<const int64_t>)> &all) {
  if (one && !all)
    all = [one = std::move(one)](std::span<const int64_t> storages) {
      std::ranges::for_each(storages, std::ref(one));
    };
}

} // namespace

class Executor::Impl {
public:
  explicit Impl(BindOptions given);
  void bind(BindOptions given, Roles roles);
  void bindInBackground(BindOptions given, Roles roles);

  enum class Progress : uint8_t { Idle, Prepared, Transferred };
  /// Takes a step of a run. If the step throws, the run is over.
  void advance(Progress from, void (Impl::*step)(), Progress to);
  void prepare();
  void transfer();
  void finish();
  void audit();
  void auditEngine();
  /// Starts afresh, unless a run has written and is yet to finish.
  void takeOptions(RunOptions given);
  bool isBackgroundTrainer() const {
    return background && background->isTrainer;
  }
  bool isBackgroundEngine() const {
    return background && !background->isTrainer;
  }
  void requireBackground(const char *call) const;
  void requireStarted(const char *call) const;
  void awaitSent();
  /// Where weights leave during the transfer, the plan has room to verify only
  /// once they have.
  bool comparesReplicasFirst() const {
    return std::ranges::count(binding->plan->memory.enter,
                              ActionKind::TransferAndOffload,
                              &Action::kind) == 0;
  }
  /// Adds the time since the last call, or since `lap` was set, to `stats`.
  void note(const char *name);
  /// Throws what `action` throws, with the state of the weights.
  void perform(const std::function<void()> &action);

  /// Both are empty in a process that has no part.
  std::optional<Binding> binding;
  std::optional<Runner> runner;
  std::optional<BackgroundSync> background;
  SyncMode mode = SyncMode::Blocking;
  std::optional<int64_t> version;
  bool intact = true;
  bool runsSubset = false;
  /// False where `replicas` leaves this process's engine out.
  bool takesVersions = true;
  const pid_t maker = getpid();

  /// The run under way.
  Progress progress = Progress::Idle;
  RunOptions options;
  RunStats stats;
  Clock::time_point lap;
  std::optional<Verifier> verifier;
  /// What comparing replicas took before the transfer. It counts as verifying.
  Clock::duration comparing{};
  std::optional<Error> replayFailure;
  double transferStart = 0;
};

Executor::Impl::Impl(BindOptions given) {
  validateOptions(given);
  if (!given.replicas && !given.plan->layouts.replicas.empty())
    given.replicas = given.plan->layouts.replicas;
  Roles roles(*given.plan, given.replicas);
  if (std::optional<Error> misplaced = misplacedSide(given)) {
    given.refusal = misplaced;
    // It was most likely meant for the rank's other role, where others wait.
    given.train.emplace();
    given.rollout.emplace();
  }
  takesVersions =
      !given.rollout || roles.has(given.rank, Side::Rollout) ||
      std::ranges::count(given.plan->layouts.rollout.ranks, given.rank) == 0;
  mode = given.plan->mode;
  if (hasRole(given, roles) && mode != SyncMode::Blocking) {
    bindInBackground(std::move(given), std::move(roles));
  } else if (hasRole(given, roles)) {
    bind(std::move(given), std::move(roles));
  } else if (given.refusal) {
    throw mergeRefusals({{given.rank, *given.refusal}});
  }
}

void Executor::Impl::bind(BindOptions given, Roles roles) {
  std::optional<SubsetPoll> poll;
  if (!roles.arePlanned()) {
    poll.emplace(given.store, given.name, given.wait, roles,
                 memberFor(given, roles));
    runsSubset = poll->isUnanimous();
  }
  if (runsSubset) {
    given.plan = given.subset.plan;
    given.checksum = given.subset.checksum;
    roles = Roles(*given.plan, given.replicas);
  }
  binding.emplace(std::move(given), std::move(roles));
  binding->collectively([&] {
    runner.emplace(*binding);
    if (poll)
      poll->sweep();
  });
}

void Executor::Impl::bindInBackground(BindOptions given, Roles roles) {
  background.emplace(given, roles);
  std::optional<Error> refusal =
      refusalOf([&] { bind(std::move(given), std::move(roles)); });
  background->meet(refusal ? nullptr : &*binding, refusal);
}

void Executor::Impl::note(const char *name) {
  double seconds = secondsSince(std::exchange(lap, Clock::now()));
  stats.phases.emplace_back(name, seconds);
  stats.seconds += seconds;
}

void Executor::Impl::prepare() {
  stats = {};
  if (isBackgroundEngine()) {
    // A rank that refuses must not first wait for a version.
    Barrier &barrier = binding->coordinator->barrier;
    barrier.wait({.refusal = options.refusal,
                  .startsRun = true,
                  .version = options.version});
    if (!options.version && barrier.version())
      background->ask({options.version = barrier.version()});
    Version held = background->claim();
    options.version = held.label ? held.label : options.version;
    options.verify |= held.verify;
    note("receive");
  }
  std::optional<Error> refusal = options.refusal;
  if (!refusal)
    refusal = refusalOf([&] { runner->prepare(options); });
  note("prepare");
  Barrier &barrier = binding->coordinator->barrier;
  verifier.reset();
  if (barrier.wait(
          {options.verify, refusal, /*startsRun=*/true, options.version}))
    verifier.emplace(*binding);
  options.version = barrier.version();
  note("wait");
  if (verifier && comparesReplicasFirst())
    compareReplicas(*binding);
  comparing = Clock::now() - lap;
}

void Executor::Impl::transfer() {
  if (isBackgroundTrainer()) {
    background->open();
  } else {
    intact = false;
    version.reset();
  }
  transferStart = stats.seconds;
  replayFailure = runner->transfer(
      options, verifier ? &*verifier : nullptr,
      background && !options.allocateAll ? background->patcher() : nullptr);
  // A failed replay ends the run before verifying would free this.
  binding->scratch.device.reset();
  note("transfer");
}

void Executor::Impl::finish() {
  binding->coordinator->barrier.wait({.refusal = replayFailure});
  note("finish");
  if (verifier) {
    runner->readTrainAddresses();
    if (!comparesReplicasFirst())
      compareReplicas(*binding);
    verifier->verify();
    lap -= comparing;
    note("verify");
  }
  intact = true;
  if (takesVersions)
    version = options.version;
  stats.bytesSent = binding->schedule.bytesSent;
  stats.bytesReceived = binding->schedule.bytesReceived;
  stats.spans = runner->spans(transferStart);
  if (isBackgroundTrainer()) {
    background->publish(options.version, verifier.has_value(), /*audit=*/false);
    background->isPending = true;
  } else if (background) {
    stats.bytesReceived = background->engine().bytesReceived();
    background->finish(/*written=*/true);
  }
}

void Executor::Impl::awaitSent() {
  if (!isBackgroundTrainer())
    return;
  background->isPending = false;
  lap = Clock::now();
  background->trainer().awaitSent(stats);
  note("send");
}

/// An engine audits against what the trainer has sent, and tells it the result.
void Executor::Impl::auditEngine() {
  background->ask({.audit = true});
  VersionId id = background->claim().id;
  std::optional<Error> verdict;
  try {
    audit();
  } catch (const Refusal &refusal) {
    verdict = refusal;
  }
  background->engine().report(id, verdict);
  background->finish(/*written=*/false);
  if (verdict)
    throw Refusal(*verdict);
}

void Executor::Impl::audit() {
  Barrier &barrier = binding->coordinator->barrier;
  // The flag tells any process that is entering a rollout instead.
  barrier.wait({.flag = true});
  std::optional<Error> refusal = options.refusal;
  if (!refusal)
    refusal = refusalOf([&] {
      requireAuditable(*binding);
      runner->prepare(options);
    });
  barrier.wait({.refusal = refusal});
  compareReplicas(*binding);
  if (isBackgroundTrainer()) {
    background->open();
    barrier.wait({.refusal = runner->transfer(options, nullptr)});
    background->publish(std::nullopt, /*verify=*/false, /*audit=*/true);
    return barrier.announce(background->trainer().awaitVerdicts());
  }
  std::set<std::string> changed;
  barrier.wait({.refusal = runner->rehearse(options, changed)});
  Verifier(*binding).audit(std::move(changed));
}

void Executor::Impl::advance(Progress from, void (Impl::*step)(), Progress to) {
  if (progress != from)
    refuse(
        "the steps of a run are prepare, transfer and finish, in that order");
  progress = Progress::Idle;
  lap = Clock::now();
  try {
    if (binding)
      perform([&] { (this->*step)(); });
  } catch (...) {
    if (background && getpid() == maker)
      background->giveUp();
    throw;
  }
  progress = to;
}

void Executor::Impl::takeOptions(RunOptions given) {
  if (progress == Progress::Transferred)
    return;
  progress = Progress::Idle;
  options = std::move(given);
  forEach(std::move(options.allocate), options.allocateAll);
  forEach(std::move(options.offload), options.offloadAll);
  if (isBackgroundEngine() && getpid() == maker)
    background->ask({options.version});
  if (isBackgroundTrainer() && background->isPending && getpid() == maker)
    awaitSent();
}

void Executor::Impl::requireBackground(const char *call) const {
  if (getpid() != maker)
    refuse(forked);
  if (mode == SyncMode::Blocking)
    refuse(call, " needs a plan that is compiled with background=True or "
                 "delta=True; with this one, call run");
}

void Executor::Impl::requireStarted(const char *call) const {
  requireBackground(call);
  if (background && !background->isPending)
    refuse(call, " has no version to wait for; call start first");
}

void Executor::Impl::perform(const std::function<void()> &action) try {
  if (getpid() != maker)
    refuse(forked);
  binding->collectively(action);
} catch (Error &error) {
  error.weightsIntact = intact;
  throw;
}

Executor::Executor(BindOptions options)
    : impl(std::make_unique<Impl>(std::move(options))) {}

Executor::~Executor() {
  // A child shares the parent's control block and sockets, and lacks its
  // threads.
  if (getpid() != impl->maker)
    std::ignore = impl.release();
}

RunStats Executor::run(const RunOptions &options) {
  prepare(options);
  transfer();
  return finish();
}

void Executor::prepare(RunOptions options) {
  impl->takeOptions(std::move(options));
  impl->advance(Impl::Progress::Idle, &Impl::prepare, Impl::Progress::Prepared);
}

void Executor::transfer() {
  impl->advance(Impl::Progress::Prepared, &Impl::transfer,
                Impl::Progress::Transferred);
}

RunStats Executor::finish() {
  impl->advance(Impl::Progress::Transferred, &Impl::finish,
                Impl::Progress::Idle);
  impl->awaitSent();
  return std::move(impl->stats);
}

void Executor::start(RunOptions options) {
  impl->requireBackground("start");
  if (impl->isBackgroundEngine())
    return impl->takeOptions(std::move(options));
  prepare(std::move(options));
  transfer();
  impl->advance(Impl::Progress::Transferred, &Impl::finish,
                Impl::Progress::Idle);
}

bool Executor::ready() {
  impl->requireStarted("ready");
  return !impl->background || impl->background->ready();
}

RunStats Executor::commit(const RunOptions &options) {
  impl->requireStarted("commit");
  if (!impl->isBackgroundEngine()) {
    impl->awaitSent();
    return std::move(impl->stats);
  }
  impl->options.stream = options.stream;
  if (options.refusal)
    impl->options.refusal = options.refusal;
  impl->advance(Impl::Progress::Idle, &Impl::prepare, Impl::Progress::Prepared);
  transfer();
  return finish();
}

void Executor::audit(const RunOptions &options) {
  impl->takeOptions({.stream = options.stream, .refusal = options.refusal});
  impl->advance(Impl::Progress::Idle,
                impl->isBackgroundEngine() ? &Impl::auditEngine : &Impl::audit,
                Impl::Progress::Idle);
}

Binding *Executor::binding() const {
  return impl->binding ? &*impl->binding : nullptr;
}

void Executor::agree(const std::optional<Error> &refusal) {
  if (impl->binding)
    impl->perform([&] {
      Barrier &barrier = impl->binding->coordinator->barrier;
      if (barrier.wait({.refusal = refusal}))
        barrier.wait(
            {.refusal = Error(ErrorKind::Binding,
                              "called enter_rollout and the others audit; make "
                              "the same call everywhere")});
    });
  else if (refusal)
    throw Error(*refusal);
}

bool Executor::hasFailed() const {
  return impl->binding && impl->binding->failure;
}

std::vector<Rank> Executor::disconnected() const {
  return impl->isBackgroundTrainer()
             ? impl->background->trainer().disconnected()
             : std::vector<Rank>();
}

bool Executor::runsSubset() const { return impl->runsSubset; }

void Executor::setTimeout(double seconds) {
  validateTimeout(seconds);
  if (impl->binding)
    impl->binding->coordinator->setTimeout(seconds);
  if (impl->background)
    impl->background->setTimeout(seconds);
}

bool Executor::holds(Side side) const {
  if (!impl->binding)
    return false;
  const Binding &binding = *impl->binding;
  if (side == Side::Rollout)
    return binding.rollout.has_value();
  return binding.train &&
         std::ranges::count(binding.plan->layouts.train.ranks, binding.rank);
}

std::vector<int64_t> Executor::storages(Side side) const {
  std::vector<int64_t> ids;
  if (impl->binding)
    for (StorageUse use : side == Side::Rollout
                              ? impl->binding->schedule.firstWrites
                              : impl->binding->schedule.lastReads)
      ids.push_back(use.storage);
  return ids;
}

bool Executor::hasPartner() const {
  return impl->binding && impl->binding->coordinator->hasPartner();
}

void Executor::reach(uint32_t milestone) {
  if (hasPartner())
    impl->binding->coordinator->host.own().milestone.set(milestone);
}

void Executor::awaitPartner(uint32_t milestone) try {
  if (!hasPartner())
    return;
  // Whatever else has failed, the partner may still get there.
  Coordinator &coordinator = *impl->binding->coordinator;
  coordinator.host.await(coordinator.members.partner, &ControlBlock::milestone,
                         milestone, coordinator.policy,
                         "the other process of this rank");
} catch (Error &error) {
  error.weightsIntact = impl->intact;
  throw;
}

std::optional<int64_t> Executor::version() const { return impl->version; }

bool Executor::weightsIntact() const { return impl->intact; }

bool Executor::pulls() const { return impl->binding && impl->binding->pulls; }

int64_t Executor::deviceBytes() const {
  auto size = [](const auto &memory) { return memory ? memory->size() : 0; };
  const std::optional<Binding> &binding = impl->binding;
  return binding ? size(binding->staging) + size(binding->workspace) +
                       size(binding->arena)
                 : 0;
}

std::string Executor::keyPrefix() const {
  return impl->binding ? impl->binding->coordinator->store.prefix : "";
}

const std::vector<std::string> &Executor::warnings() const {
  static const std::vector<std::string> none;
  return impl->binding ? impl->binding->warnings : none;
}

} // namespace reshard
