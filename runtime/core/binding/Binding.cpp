#include "runtime/core/binding/Binding.h"

#include "runtime/core/binding/Overlaps.h"
#include "runtime/plan/Channels.h"
#include "runtime/plan/Inboxes.h"
#include "runtime/plan/Pipelining.h"

#include <cstdlib>

namespace reshard {
namespace {

/// How long failed work may take to leave the device.
constexpr double drainSeconds = 5;

std::string formatReplicas(std::optional<std::vector<int32_t>> replicas,
                           const Roles &roles) {
  if (!roles.partial())
    return "all";
  makeSet(*replicas);
  return formatRanks(*replicas);
}

std::string hostLabel(const BindOptions &options) {
  const char *label = std::getenv("RESHARD_HOST");
  return options.host.empty() && label ? label : options.host;
}

std::string geometriesKey(Rank rank) { return concat("geometries/", rank); }
std::string stagingKey(Rank rank) { return concat("staging/", rank); }

/// The groups that a collective runs over, on any rank.
std::vector<std::vector<Rank>> usedGroups(const Plan &plan, bool direct) {
  std::vector<std::vector<Rank>> groups(plan.groups.size());
  if (direct)
    return groups;
  for (const Phase &phase : plan.phases)
    for (const Step &step : phase.steps)
      for (const Collective &collective : step.collectives) {
        Ranks ranks = plan.layouts.rankSets[plan.groups[collective.group]];
        groups[collective.group].assign(ranks.begin(), ranks.end());
      }
  return groups;
}

std::vector<Rank> peersOf(Rank rank, std::span<const PhasePart> parts,
                          std::vector<Hop> StepPart::*hops) {
  std::vector<Rank> peers;
  for (const PhasePart &part : parts)
    for (const StepPart &step : part.steps)
      for (const Hop &hop : step.*hops)
        peers.push_back(hop.peer);
  makeSet(peers);
  std::erase(peers, rank);
  return peers;
}

bool hasManyPeers(const PhasePart &part, std::span<const int32_t> hosts,
                  Rank rank) {
  return std::ranges::any_of(
      std::array{&StepPart::sends, &StepPart::receives}, [&](auto hops) {
        std::vector<Rank> peers = peersOf(rank, {&part, 1}, hops);
        int64_t near = std::ranges::count(
            peers, hosts[rank], [&](Rank peer) { return hosts[peer]; });
        return std::max(near, std::ssize(peers) - near) > peersPerNcclGroup;
      });
}

} // namespace

bool fillsRole(const BindOptions &options, const Roles &roles, Side side) {
  if (!roles.has(options.rank, side))
    return false;
  if (side == Side::Rollout)
    return options.rollout.has_value();
  bool onlyRelays =
      std::ranges::count(options.plan->layouts.train.ranks, options.rank) == 0;
  return options.train || onlyRelays;
}

Member memberFor(const BindOptions &options, const Roles &roles) {
  return {.rank = options.rank,
          .train = fillsRole(options, roles, Side::Train),
          .rollout = fillsRole(options, roles, Side::Rollout),
          .checksum = options.checksum,
          .replicas = formatReplicas(options.replicas, roles),
          .host = hostLabel(options),
          .refusal = options.refusal,
          .settings = options.backend.settings,
          .subsetChecksum = options.subset.checksum};
}

Binding::Binding(BindOptions options, Roles planRoles)
    : plan(options.plan), roles(std::move(planRoles)), rank(options.rank),
      device(options.backend.device), inputs{*plan, rank},
      refresh(options.refresh), releaseCache(options.releaseCache),
      replay(options.replay), rehearse(options.rehearse) {
  Member self = memberFor(options, roles);
  if (!self.refusal)
    self.refusal = refusalOf([&] {
      prepareAlone(options);
      self.device = device->identity();
    });
  coordinator.emplace(options.store, options.name, options.wait, roles,
                      std::move(self), train ? train->table.size() : 0);

  collectively([&] {
    publish();
    coordinator->meetNeighbours(roles.numRanks());
    settlePulls(options.pulls);
    connect(options.backend.connect);
    coordinator->barrier.wait({.refusal = refusalOf([&] { load(); })});
    coordinator->finishBinding();
  });
  compareHosts();
  compareDevice();
  if (!roles.arePlanned())
    warnings.push_back(concat(
        "some process has no plan for just these engines, so weights go "
        "straight to them, with no proof of time or memory; compile it with "
        "--replicas ",
        coordinator->members.self().replicas));
}

void Binding::matchSide(Side side, std::optional<SideTensors> &given,
                        std::vector<std::string> &problems) {
  std::optional<BoundSide> &bound = side == Side::Train ? train : rollout;
  SideTensors tensors = std::move(given).value_or(SideTensors());
  if (!tensors.tensors.empty() && !tensors.addressOf)
    refuse("the ", sideName(side), " tensors come with no addressOf");
  bound.emplace(BoundSide{{plan->layouts, rank, side}, std::move(tensors)});
  std::ranges::move(
      bound->table.match(std::exchange(bound->caller.tensors, {})),
      std::back_inserter(problems));
}

void Binding::requireTwins() const {
  if (!train || !train->caller.areTwins)
    return;
  for (const Twins &twins : train->table.twins)
    if (!train->caller.areTwins(twins.read, twins.other))
      throw Error(
          ErrorKind::Binding,
          concat("train tensors ", twins.names,
                 " are one tensor in the plan but separate copies here, which "
                 "differ or are trained, so one would go stale; tie them, or "
                 "compile for a model that does not"));
}

/// Among the tensors that have memory now. Runs check again.
void Binding::checkOverlaps() const {
  auto addressesOf = [](const BoundSide &side) {
    std::vector<std::byte *> addresses(side.table.size());
    for (Id index = 0; index < side.table.size(); ++index)
      if (const TensorEntry &entry = side.table.entries[index]; entry.bytes > 0)
        refusalOf(
            [&] { addresses[index] = side.caller.addressOf(entry.tensor); });
    return addresses;
  };
  std::vector<std::byte *> targets = addressesOf(*rollout);
  std::optional<Error> overlap = refusalOf([&] {
    RolloutMap map({rollout->table, targets});
    if (train)
      map.requireApart({train->table, addressesOf(*train)});
  });
  if (!overlap)
    return;
  // Addresses with nothing behind them may coincide.
  for (Id index = 0; index < rollout->table.size(); ++index)
    if (targets[index] &&
        !device->isMapped(targets[index], rollout->table.entries[index].bytes))
      return;
  throw Error(*overlap);
}

/// All that can be checked or allocated before meeting anyone.
void Binding::prepareAlone(BindOptions &options) {
  if (!device)
    refuse("the executor has no back end");
  bool owns = fillsRole(options, roles, roles.owner(rank));
  bool hasRollout = fillsRole(options, roles, Side::Rollout);
  std::vector<std::string> problems;
  if (owns)
    matchSide(Side::Train, options.train, problems);
  if (hasRollout)
    matchSide(Side::Rollout, options.rollout, problems);
  if (!problems.empty()) {
    std::string message = problems.front();
    for (const std::string &problem : std::span(problems).subspan(1))
      message += "\n  " + problem;
    throw Error(ErrorKind::Binding, message);
  }

  if (hasRollout && plan->layouts.replayScratch && !replay)
    throw Error(ErrorKind::Binding, "the rollout's layout leaves part of each "
                                    "sync to a replay of the engine's loader, "
                                    "but the executor has none; use "
                                    "reshard.connect, or pass one as `replay`");
  requireTwins();
  if (rollout)
    checkOverlaps();

  if (releaseCache)
    releaseCache();
  if (rollout)
    kept.emplace(*plan, rollout->table, rollout->caller, *device, options.wait);
  for (std::unique_ptr<Event> &event : laneEnds)
    event = device->createEvent(false);
  if (options.pulls)
    pullPermit = device->allowPulls();
  if (owns && plan->slotBytes[rank] > 0)
    staging = device->allocateShared(plan->slots * plan->slotBytes[rank]);
  if (plan->mode != SyncMode::Blocking)
    image.emplace(*plan, rank, roles.owner(rank), *device);
}

void Binding::setImage(std::byte *address) {
  program->setBase(imageBase, bases[imageBase] = address);
}

/// Sets the keys that others read after the next barrier.
void Binding::publish() {
  if (!train)
    return;
  coordinator->store.set(geometriesKey(rank), train->table.encodeGeometries());
  if (staging && coordinator->hasPartner())
    coordinator->store.set(stagingKey(rank), staging->handle());
}

void Binding::settlePulls(bool wanted) {
  bool able =
      wanted && pullPermit &&
      std::ranges::all_of(coordinator->host.neighbours, [&](Process other) {
        const std::byte *probe = coordinator->host.blockOf(other).probe;
        return device->canPull(coordinator->members[other].pid, probe,
                               reinterpret_cast<uintptr_t>(probe));
      });
  pulls = !coordinator->barrier.wait({.flag = !able});
}

/// Holds this process's settings against those of the first that joins the
/// transport: of all, or of this host.
void Binding::compareSettings() const {
  if (!train)
    return;
  const Member &self = coordinator->members.self();
  for (const TransportSetting &own : self.settings) {
    const Member &first = *std::ranges::find_if(
        coordinator->members.members, [&](const Member &member) {
          return member.fills(roles.owner(member.rank)) &&
                 (!own.perHost || member.host == self.host);
        });
    auto theirs =
        std::ranges::find(first.settings, own.name, &TransportSetting::name);
    if (theirs != first.settings.end() && theirs->value != own.value)
      throw Error(ErrorKind::Binding,
                  concat(own.name, " is ", own.value, " here, but ",
                         theirs->value, " on rank ", first.rank,
                         "; it must be the same on all ranks",
                         own.perHost ? " of a host" : ""));
  }
}

void Binding::connect(const TransportFactory &factory) {
  bool direct =
      !roles.arePlanned() || (pulls && coordinator->host.numHosts == 1);
  parts = routesOf({*plan, roles, rank, coordinator->host.hosts,
                    coordinator->hasPartner(), pulls, direct});
  bool hasSteps = std::ranges::any_of(
      parts, [](const PhasePart &part) { return !part.steps.empty(); });
  if (!coordinator->barrier.wait({.flag = hasSteps}))
    return;
  auto isCrowded = [&](const PhasePart &part) {
    return hasManyPeers(part, coordinator->host.hosts, rank);
  };
  if (coordinator->barrier.wait(
          {.flag = std::ranges::any_of(parts, isCrowded),
           .refusal = refusalOf([&] { compareSettings(); })}))
    for (PhasePart &part : parts)
      part.manyPeers = coordinator->barrier.wait({.flag = isCrowded(part)});
  if (!train)
    return;

  std::vector<Rank> ranks;
  ranks.reserve(coordinator->members.size());
  for (const Member &member : coordinator->members.members)
    ranks.push_back(member.rank);
  makeSet(ranks);
  if (!factory)
    refuse("the back end has no transport");
  transportSetup.emplace(TransportSetup{
      coordinator->store, coordinator->store.prefix, rank, std::move(ranks),
      coordinator->host.hosts, usedGroups(*plan, direct), staging.get(),
      coordinator->watchful, isPipelined(*plan) && !direct});
  transport = factory(*transportSetup);
  coordinator->watchdog.checkTransport = [this] { transport->check(); };
  transport->warmUp(peersOf(rank, parts, &StepPart::sends),
                    peersOf(rank, parts, &StepPart::receives),
                    coordinator->watchful);
}

void Binding::findOrigins() {
  for (const PhasePart &part : parts) {
    for (const Outgoing &outgoing : part.outgoing)
      for (Rank taker : outgoing.pulledBy)
        readers.push_back(coordinator->members.processOf(taker, Side::Rollout));
    for (const Incoming &incoming : part.incoming) {
      Rank from = incoming.origin;
      if (!rollout || incoming.delivery != Delivery::Pull ||
          origins.contains(from))
        continue;
      PullSource origin{coordinator->members.processOf(from, roles.owner(from)),
                        {plan->layouts, from, Side::Train},
                        static_cast<int32_t>(bases.size())};
      origin.table.decodeGeometries(
          coordinator->store.require(geometriesKey(from)));
      bases.resize(bases.size() + origin.table.size());
      const PullSource &kept =
          origins.emplace(from, std::move(origin)).first->second;
      inputs.origins[from] = {&kept.table, kept.firstBase};
    }
  }
  makeSet(readers);
}

void Binding::placeInboxes() {
  std::map<int32_t, int64_t> ends;
  std::vector<std::pair<int32_t, int64_t>> offsets;
  int64_t bytes = 0;
  for (Id index = 0; index < rollout->table.size(); ++index)
    if (const Buffer &buffer =
            plan->layouts.buffers[rollout->table.entries[index].buffer];
        buffer.isInbox()) {
      offsets.emplace_back(inputs.rollout.firstBase + index,
                           ends[buffer.batch]);
      bytes = std::max(bytes, ends[buffer.batch] += inboxBytes(buffer));
    }
  if (bytes == 0)
    return;
  arena = device->allocate(bytes);
  for (auto [base, offset] : offsets) {
    bases[base] = arena->data() + offset;
    program->setBase(base, bases[base]);
  }
}

/// Expands this process's part and hands it to the device.
void Binding::load() {
  bases.resize(firstTensorBase);
  for (auto [side, tensors] :
       {std::pair(&train, &inputs.train), std::pair(&rollout, &inputs.rollout)})
    if (*side) {
      *tensors = {&(*side)->table, static_cast<int32_t>(bases.size())};
      bases.resize(bases.size() + tensors->table->size());
    }
  findOrigins();
  inputs.parts = parts;
  inputs.hasPartner = coordinator->hasPartner();
  if (train)
    inputs.workspace = WorkspaceMap(plan->layouts, rank);
  else if (plan->slotBytes[rank] > 0)
    staging = device->openShared(coordinator->store.require(stagingKey(rank)));
  if (inputs.workspace.bytes > 0)
    workspace = device->allocate(inputs.workspace.bytes);
  bases[stagingBase] = staging ? staging->data() : nullptr;
  bases[workspaceBase] = workspace ? workspace->data() : nullptr;

  schedule = expand(inputs, bases[stagingBase], transport.get());
  schedule.table.numBases = std::ssize(bases);
  for (const auto &[from, origin] : origins)
    for (Id entry = 0; entry < origin.table.size(); ++entry)
      schedule.table.remoteBases.push_back(
          {origin.firstBase + entry, coordinator->members[origin.process].pid,
           from});
  program = device->prepare(std::move(schedule.table));
  for (int32_t base : {stagingBase, workspaceBase})
    program->setBase(base, bases[base]);
  if (image)
    setImage(image->data);
  if (rollout && plan->layouts.replayScratch)
    placeInboxes();
  if (!train || readers.empty())
    return pullPermit.reset();
  // An address that is not to be had yet is for the run to refuse.
  refusalOf([&] { announcePulls(); });
}

void Binding::announcePulls() {
  for (const TensorEntry &entry : train->table.entries)
    if (std::byte *at =
            entry.bytes ? train->caller.addressOf(entry.tensor) : nullptr)
      device->expectPulls(at, entry.bytes);
}

void Binding::compareDevice() {
  const MemoryPlan &memory = plan->memory;
  if (memory.deviceLimit && memory.device == TargetDevice::Cpu &&
      device->freeBytes())
    warnings.emplace_back(
        "the plan's memory limit was proved for a CPU, without what NCCL and "
        "torch's "
        "allocator take on a GPU; compile it with device=cuda");
}

void Binding::compareHosts() {
  const Cluster &cluster = plan->cluster;
  if (!cluster.chosen)
    return;
  // Each rank should have the same first host-mate in the plan as in fact.
  std::map<int32_t, Rank> planned;
  std::map<std::string_view, Rank> real;
  for (const Member &member : coordinator->members.members) {
    Rank expected =
        planned.emplace(cluster.hostOf(member.rank), member.rank).first->second;
    Rank found = real.emplace(member.host, member.rank).first->second;
    if (expected == found)
      continue;
    bool apart = coordinator
                     ->members[coordinator->members.processOf(
                         expected, roles.owner(expected))]
                     .host != member.host;
    warnings.push_back(
        concat("the plan was compiled for ", cluster.ranksPerHost,
               " ranks per host, but ranks ", apart ? expected : found, " and ",
               member.rank, apart ? " are on different hosts" : " share a host",
               "; the result is exact, but a plan for the real cluster may be "
               "faster"));
    return;
  }
}

void Binding::collectively(const std::function<void()> &action) {
  if (failure)
    throw Error(failure->kind,
                concat("this executor has failed; make a new one on all "
                       "ranks. The failure: ",
                       failure->what()),
                failure->peers);
  try {
    action();
  } catch (const Refusal &) {
    throw;
  } catch (const Error &error) {
    abandon(error);
    throw Error(*failure);
  } catch (const std::exception &error) {
    std::string_view what = error.what();
    abandon(Error(ErrorKind::Input, concat(what.substr(0, what.find('\n')))));
    throw;
  } catch (...) {
    abandon(Error(ErrorKind::Input, "interrupted"));
    throw;
  }
}

/// Tells the others first, so that they do not blame the closed connections.
/// Then makes sure that nothing touches the caller's tensors any more.
void Binding::abandon(const Error &cause) noexcept {
  coordinator->watchdog.checkTransport = nullptr;
  failure = coordinator->watchdog.fail(cause);
  if (transport)
    transport->abort();
  Clock::time_point start = Clock::now();
  for (int lane = 0; lane < numLanes; ++lane)
    refusalOf([&] {
      device->record(static_cast<Lane>(lane), *laneEnds[lane]);
      device->wait(*laneEnds[lane], {drainSeconds - secondsSince(start)});
    });
}

} // namespace reshard
