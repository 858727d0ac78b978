#include "runtime/core/background/BackgroundSync.h"

#include "runtime/plan/Mesh.h"

namespace reshard {
namespace {

std::vector<Rank> engineOf(const BindOptions &options) {
  const Mesh &mesh = options.plan->layouts.rollout;
  std::vector<Rank> ranks = options.background.engine;
  if (ranks.empty()) {
    auto position =
        std::ranges::find(mesh.ranks, options.rank) - mesh.ranks.begin();
    auto replica =
        static_cast<int32_t>(AxisIndex(mesh, "replicas").at(position));
    ranks = ranksOfEngines(mesh, {&replica, 1});
  }
  makeSet(ranks);
  if (!contains(ranks, options.rank))
    refuse("rank ", options.rank, " is not among its engine's, which are ",
           formatRanks(ranks));
  return ranks;
}

} // namespace

BackgroundSync::BackgroundSync(BindOptions &options, Roles &roles)
    : isTrainer(roles.has(options.rank, Side::Train)),
      setup{options.plan,
            options.checksum,
            options.rank,
            concat(hostIdentity(), '/', memberFor(options, roles).host),
            options.background.address,
            options.store,
            prefixOf(options.name) + "contacts/",
            options.wait.seconds,
            options.wait.interrupt} {
  for (Role role : roles.all())
    if (role.side == Side::Rollout)
      engines.push_back(role.rank);
  std::vector<Rank> party =
      isTrainer ? options.plan->layouts.train.ranks : engineOf(options);
  makeSet(party);
  roles.keepOnly(party);
  options.name += concat("/from/", party.front());
  options.pulls = false;
}

void BackgroundSync::meet(Binding *bound, std::optional<Error> refusal) {
  binding = bound;
  Image *image = bound ? &*bound->image : nullptr;
  std::optional<Error> failure = refusalOf([&] {
    if (isTrainer) {
      publisher.emplace(setup, engines, image);
      refusal = refusal ? refusal : publisher->awaitTakers();
      return;
    }
    if (image && image->hasDeltas && bound->device->hostThreads())
      patches.emplace(*bound);
    subscriber.emplace(setup, image, refusal);
    refusal = subscriber->awaitOrigins();
  });
  refusal = refusal ? refusal : failure;
  if (bound)
    refusal = refusalOf([&] {
      // A rank that has nothing to wait for must outlast one that times out.
      Coordinator &coordinator = *bound->coordinator;
      coordinator.setTimeout(setup.timeout + setup.patience());
      bound->collectively([&] { coordinator.barrier.announce(refusal); });
      coordinator.setTimeout(setup.timeout);
    });
  if (publisher)
    publisher->admit(refusal);
  if (refusal)
    throw Error(*refusal);
}

bool BackgroundSync::ready() {
  if (isTrainer)
    return publisher->isSent();
  Subscriber::Outlook outlook = subscriber->look(0);
  return outlook.version || outlook.failure || binding->failure;
}

void BackgroundSync::open() { binding->setImage(publisher->open()); }

void BackgroundSync::publish(std::optional<int64_t> label, bool verify,
                             bool audit) {
  // Both are the same on all ranks, and only the second ever changes.
  const Coordinator &coordinator = *binding->coordinator;
  VersionId id{digestOf(std::as_bytes(std::span(coordinator.store.prefix))),
               coordinator.barrier.completed()};
  publisher->publish({id, label, verify, audit});
}

void BackgroundSync::ask(Subscriber::Wish wish) {
  subscriber->ask(wish);
  isPending = true;
}

/// The ranks meet often, so that all of them stop waiting when one must. They
/// pass no refusal, which would need the store, and that may be the trainer's.
std::optional<Version> BackgroundSync::awaitOnAllRanks() {
  constexpr double sliceSeconds = 0.1;
  Coordinator &coordinator = *binding->coordinator;
  coordinator.watchful.interrupt();
  auto [version, failure] = subscriber->look(sliceSeconds);
  if (!coordinator.barrier.wait({.flag = !version}))
    return version;
  if (!coordinator.barrier.wait({.flag = failure.has_value()}))
    return std::nullopt;
  throw Refusal(subscriber->look(0).failure.value_or(
      Error(ErrorKind::Peer,
            "the version has not reached another rank of this engine, whose "
            "error says why")));
}

Version BackgroundSync::claim() {
  subscriber->extend();
  for (Deadline deadline(binding->coordinator->watchful);; deadline.rest()) {
    std::optional<Version> version;
    while (!version)
      version = awaitOnAllRanks();
    try {
      binding->coordinator->barrier.wait(
          {.startsRun = true,
           .version = static_cast<int64_t>(version->id.session / 2) +
                      version->id.serial - INT64_MAX / 2});
      return *version;
    } catch (const Refusal &) {
      // Some rank has missed the version that another holds.
      subscriber->dropIfOld();
    }
    deadline.check("this engine's ranks to hold the same version");
  }
}

void BackgroundSync::finish(bool written) {
  if (written && patches)
    patches->noteWritten();
  isPending = false;
  subscriber->release(/*taken=*/true);
}

void BackgroundSync::giveUp() {
  if (isTrainer)
    return;
  isPending = false;
  subscriber->release(/*taken=*/false);
  // The trainer should not wait for an engine that can never commit.
  if (binding->failure)
    subscriber->close();
}

} // namespace reshard
