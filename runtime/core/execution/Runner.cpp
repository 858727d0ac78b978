#include "runtime/core/execution/Runner.h"

namespace reshard {
namespace {

template <typename T>
std::span<const T> part(const std::vector<T> &all, Range range) {
  return std::span(all).subspan(range.lo, range.size());
}

class ProfilerRange {
public:
  ProfilerRange(Device &device, const char *name) : device(device) {
    device.pushRange(name);
  }
  ProfilerRange(const ProfilerRange &) = delete;
  ~ProfilerRange() { device.popRange(); }

private:
  Device &device;
};

} // namespace

Runner::Runner(Binding &binding)
    : binding(binding), device(*binding.device),
      coordinator(*binding.coordinator), schedule(binding.schedule),
      policy(coordinator.watchful) {
  for (int slot = 0; slot < binding.plan->slots; ++slot)
    slots.push_back({device.createEvent(false), device.createEvent(false),
                     device.createEvent(false)});
  if (binding.rollout)
    for (Id index = 0; index < binding.rollout->table.size(); ++index)
      entriesByStorage.emplace(binding.rollout->table.entries[index].storage,
                               index);
}

void Runner::setBase(int32_t base, std::byte *address) {
  if (std::exchange(binding.bases[base], address) != address)
    binding.program->setBase(base, address);
}

static Error released(const TensorTable &table, Id index) {
  return {ErrorKind::Memory,
          concat("the memory of ", sideName(table.side), " tensor ",
                 table.nameOf(index), " is released; ",
                 table.side == Side::Rollout ? "wake the engine's weights"
                                             : "reload it",
                 " before the run")};
}

void Runner::readAddress(const BoundSide &side, const TensorBases &tensors,
                         Id index) {
  const TensorTable &table = side.table;
  const TensorEntry &entry = table.entries[index];
  if (entry.bytes == 0)
    return;
  std::byte *address = side.caller.addressOf(entry.tensor);
  if (!address)
    throw released(table, index);
  if (address == binding.bases[tensors.firstBase + index])
    return;
  int64_t width = byteWidth(table.layouts.buffers[entry.buffer].dtype);
  if (reinterpret_cast<uintptr_t>(address) % width != 0)
    throw Error(ErrorKind::Binding,
                concat(sideName(table.side), " tensor ", table.nameOf(index),
                       " is not aligned to its elements of ", width, " bytes"));
  setBase(tensors.firstBase + index, address);
  apart = false;
  if (table.side == Side::Rollout)
    rolloutMap.reset();
}

void Runner::readTrainAddresses() {
  if (binding.train)
    for (Id index = 0; index < binding.train->table.size(); ++index)
      readAddress(*binding.train, binding.inputs.train, index);
}

PlacedTensors Runner::placed(const TensorBases &tensors) const {
  return {*tensors.table,
          std::span(binding.bases)
              .subspan(tensors.firstBase, tensors.table->size())};
}

/// A sleeping engine's tensors keep their addresses, with nothing behind them.
void Runner::readRolloutAddresses() {
  const TensorTable &table = binding.rollout->table;
  for (Id index = 0; index < table.size(); ++index)
    readAddress(*binding.rollout, binding.inputs.rollout, index);
  std::optional<Error> overlap;
  if (!rolloutMap)
    overlap = refusalOf([&] {
      rolloutRanges = rolloutMap.emplace(placed(binding.inputs.rollout))
                          .joined(device.mappingSpan());
    });
  // Addresses with nothing behind them may coincide, and that comes first.
  if (overlap || !std::ranges::all_of(rolloutRanges, [&](Range range) {
        return device.isMapped(reinterpret_cast<std::byte *>(range.lo),
                               range.size());
      }))
    for (Id index = 0; index < table.size(); ++index)
      requireMapped(index);
  if (overlap) {
    rolloutMap.reset();
    throw Error(*overlap);
  }
  if (binding.train && !apart)
    rolloutMap->requireApart(placed(binding.inputs.train));
  apart = true;
}

const Round &Runner::roundAt(int64_t index) const {
  static const Round idle;
  const Round &round = schedule.rounds[index];
  return (changed || patcher) && schedule.phaseBatches[round.phase] == 0
             ? idle
             : round;
}

void Runner::requireMapped(Id index) const {
  const TensorTable &table = binding.rollout->table;
  int64_t bytes = table.entries[index].bytes;
  if (bytes > 0 &&
      !device.isMapped(binding.bases[binding.inputs.rollout.firstBase + index],
                       bytes))
    throw released(table, index);
}

void Runner::prepare(const RunOptions &runOptions) {
  ControlBlock &block = coordinator.host.own();
  for (Signal *counter :
       {&block.pulled, &block.arrived, &block.drained, &block.retired})
    counter->set(0);
  if (binding.refresh)
    binding.refresh();
  for (const auto *side : {&binding.train, &binding.rollout})
    if (*side && (*side)->caller.check)
      (*side)->caller.check();
  // Copies queued behind the caller's work could not be taken back if that
  // stalled, and peers that pull cannot be ordered after it at all.
  device.awaitCaller(runOptions.stream, policy);
  // NCCL may open more connections when it first sees real sizes.
  if (binding.transport && binding.releaseCache && !options)
    binding.releaseCache();
  readTrainAddresses();
  binding.requireTwins();
  if (binding.rollout && !runOptions.allocateAll)
    readRolloutAddresses();
  if (binding.train && !binding.readers.empty())
    std::copy_n(binding.bases.begin() + binding.inputs.train.firstBase,
                binding.train->table.size(), block.addresses());
}

void Runner::readOriginAddresses() {
  for (const auto &[rank, from] : binding.origins) {
    std::byte **addresses = coordinator.host.blockOf(from.process).addresses();
    for (Id index = 0; index < from.table.size(); ++index)
      setBase(from.firstBase + index, addresses[index]);
  }
}

void Runner::launch(Lane lane, Id batch) {
  if (batch != noId)
    binding.program->launch(lane, batch);
}

template <typename Work>
void Runner::timed(Lane lane, int64_t round, Work work) {
  if (!options->trace)
    return work();
  // Kept from the start, so that a failure cannot free an event in flight.
  TimedSpan &span = timedSpans.emplace_back(
      TimedSpan{{lane, schedule.rounds[round].phase, round},
                device.createEvent(true),
                device.createEvent(true)});
  device.record(lane, *span.start);
  work();
  device.record(lane, *span.end);
}

Event &Runner::arrivalOf(int64_t round) {
  SlotEvents &events = eventsOf(round);
  return roundAt(round).steps.empty() ? *events.packed : *events.arrived;
}

/// Fills `due` with the storages from `next` on whose round has come.
bool Runner::takeDue(std::span<const StorageUse> uses, size_t &next,
                     int64_t round) {
  due.clear();
  for (; next < uses.size() && uses[next].round <= round; ++next)
    due.push_back(uses[next].storage);
  return !due.empty();
}

void Runner::allocateFor(int64_t round) {
  if (!options->allocateAll || !takeDue(schedule.firstWrites, allocated, round))
    return;
  if (!binding.train)
    coordinator.await(coordinator.members.partner, &ControlBlock::retired,
                      round + 1);
  options->allocateAll(due);
  for (int64_t storage : due)
    for (auto [at, end] = entriesByStorage.equal_range(storage); at != end;
         ++at) {
      readAddress(*binding.rollout, binding.inputs.rollout, at->second);
      requireMapped(at->second);
    }
  // The allocator may have handed out memory that the caller's work still uses.
  device.followCaller(options->stream);
  binding.kept->restore(due, policy);
}

/// Orders the round after all that its packing depends on.
void Runner::claimSlot(int64_t round) {
  if (int64_t previous = round - std::ssize(slots); previous >= 0) {
    unpackBefore(previous + 1);
    device.follow(Lane::Pack, *eventsOf(previous).drained, policy);
    if (binding.train && roundAt(previous).handsOver)
      coordinator.await(coordinator.members.partner, &ControlBlock::drained,
                        previous + 1);
  }
  if (schedule.rounds[round].waits && round > 0) {
    unpackBefore(round);
    device.follow(Lane::Pack, *eventsOf(round - 1).drained, policy);
  }
}

void Runner::pack(int64_t index) {
  const Round &round = roundAt(index);
  if (round.measure != noId || round.pack != noId)
    timed(Lane::Pack, index, [&] {
      launch(Lane::Pack, round.measure);
      launch(Lane::Pack, round.pack);
    });
  device.record(Lane::Pack, *eventsOf(index).packed);
  if (!binding.origins.empty()) {
    device.wait(*eventsOf(index).packed, policy);
    coordinator.host.own().pulled.set(index + 1);
  }
}

void Runner::send(int64_t index) {
  const Round &round = roundAt(index);
  if (round.steps.empty())
    return;
  for (const InPlace &place : part(schedule.inPlace, round.inPlace))
    schedule.messages[place.message].data =
        binding.bases[place.base] + place.offset;
  device.follow(Lane::Wire, *eventsOf(index).packed, policy);
  timed(Lane::Wire, index, [&] {
    for (const ScheduledStep &step : part(schedule.steps, round.steps))
      binding.transport->enqueue({part(schedule.messages, step.sends),
                                  part(schedule.messages, step.receives),
                                  part(schedule.collectives, step.collectives),
                                  binding.parts[round.phase].manyPeers},
                                 policy);
  });
  device.record(Lane::Wire, *eventsOf(index).arrived);
}

void Runner::unpackBefore(int64_t end) {
  for (; unpacked < end; ++unpacked) {
    const Round &round = roundAt(unpacked);
    Event &drained = *eventsOf(unpacked).drained;
    bool borrowsSlot = !binding.train && round.handsOver;
    if (binding.train && round.handsOver) {
      device.wait(arrivalOf(unpacked), policy);
      coordinator.host.own().arrived.set(unpacked + 1);
    }
    if (borrowsSlot)
      coordinator.await(coordinator.members.partner, &ControlBlock::arrived,
                        unpacked + 1);
    device.follow(Lane::Unpack, arrivalOf(unpacked), policy);
    if (round.unpack != noId)
      timed(Lane::Unpack, unpacked,
            [&] { launch(Lane::Unpack, round.unpack); });
    device.record(Lane::Unpack, drained);
    if (borrowsSlot) {
      device.wait(drained, policy);
      coordinator.host.own().drained.set(unpacked + 1);
    }
  }
}

/// Round -1 stands for the time before the first.
void Runner::offloadAfter(int64_t round) {
  if (options->offloadAll && takeDue(schedule.lastReads, offloaded, round)) {
    if (round >= 0) {
      unpackBefore(round + 1);
      device.wait(*eventsOf(round).drained, policy);
      for (Process reader : binding.readers)
        coordinator.await(reader, &ControlBlock::pulled, round + 1);
    }
    options->offloadAll(due);
  }
  if (binding.train && coordinator.hasPartner())
    coordinator.host.own().retired.set(round + 2);
}

/// Once the rounds before `round` have written all the engine's own tensors.
void Runner::completeTensors(int64_t round) {
  allocateFor(round);
  if (!changed)
    launch(Lane::Unpack, schedule.fillPaddings);
}

/// Waits for the rounds that have been unpacked.
void Runner::drain() {
  // Unpacking has followed the other lanes in every round.
  Event &done = *binding.laneEnds[static_cast<int>(Lane::Unpack)];
  device.record(Lane::Unpack, done);
  device.wait(done, policy);
  if (binding.transport)
    binding.transport->check();
}

void Runner::deliver(const InboxBatch &batch) {
  std::vector<Inbox> inboxes;
  for (Id id : batch.buffers) {
    const Buffer &buffer = binding.plan->layouts.buffers[id];
    std::byte *data = binding.bases[binding.inputs.rollout.firstBase +
                                    binding.rollout->table.entryOf(id, 0, 0)];
    inboxes.push_back(
        {buffer.name, buffer.dtype, buffer.shape, {binding.arena, data}});
  }
  std::optional<Error> failure = refusalOf([&] {
    if (!changed)
      return binding.replay(batch.number, inboxes);
    for (std::string &name : binding.rehearse(batch.number, inboxes))
      changed->insert(std::move(name));
  });
  if (failure)
    replayFailure.emplace(
        failure->kind,
        concat("the ", changed ? "rehearsal" : "replay",
               " of the engine's loader failed: ", failure->what()));
  device.awaitCaller(options->stream, policy);
}

/// After a failure the rounds go on, since the peers wait for them.
void Runner::deliverBefore(int64_t round) {
  const std::vector<InboxBatch> &batches = schedule.inboxBatches;
  for (; delivered < batches.size() && batches[delivered].round <= round;
       ++delivered) {
    const InboxBatch &batch = batches[delivered];
    unpackBefore(round);
    if (delivered == 0)
      completeTensors(round);
    launch(Lane::Unpack, batch.fillPaddings);
    drain();
    if (verifier) {
      verifier->digestTargets(0);
      verifier->digestTargets(batch.number);
    }
    if (!replayFailure)
      deliver(batch);
  }
}

std::optional<Error> Runner::runRounds(const RunOptions &runOptions) {
  options = &runOptions;
  unpacked = 0;
  allocated = offloaded = delivered = 0;
  replayFailure.reset();
  timedSpans.clear();
  readOriginAddresses();
  device.followCaller(options->stream);
  if (options->trace) {
    origin = device.createEvent(true);
    device.record(Lane::Pack, *origin);
  }
  launch(Lane::Pack, schedule.clearWorkspace);
  offloadAfter(-1);

  int64_t rounds = std::ssize(schedule.rounds);
  // Rounds that never wait should still notice Ctrl-C and failed peers.
  Deadline heartbeat(policy);
  for (int64_t round = 0; round < rounds; ++round) {
    ProfilerRange range(device, "reshard round");
    heartbeat.expired();
    deliverBefore(round);
    claimSlot(round);
    allocateFor(round);
    pack(round);
    send(round);
    // With no staging of its own to fill, a partner has nothing to run ahead.
    unpackBefore(binding.train ? round : round + 1);
    offloadAfter(round);
  }
  unpackBefore(rounds);
  if (schedule.inboxBatches.empty())
    completeTensors(rounds);
  deliverBefore(rounds);
  drain();
  return replayFailure;
}

std::optional<Error> Runner::transfer(const RunOptions &runOptions,
                                      Verifier *runVerifier,
                                      Patcher *runPatcher) {
  patcher = runPatcher;
  verifier = runVerifier;
  changed = nullptr;
  if (binding.rollout && binding.rollout->caller.beforeWrite)
    binding.rollout->caller.beforeWrite();
  if (binding.kept && !binding.kept->inPlace &&
      binding.plan->memory.rollout == RolloutMemory::Engine)
    binding.kept->restore(std::nullopt, policy);
  if (patcher)
    patcher->write();
  return runRounds(runOptions);
}

std::optional<Error> Runner::rehearse(const RunOptions &runOptions,
                                      std::set<std::string> &names) {
  verifier = nullptr;
  patcher = nullptr;
  changed = &names;
  return runRounds(runOptions);
}

std::vector<RoundSpan> Runner::spans(double start) const {
  std::vector<RoundSpan> result;
  for (const TimedSpan &timed : timedSpans) {
    RoundSpan &span = result.emplace_back(timed.span);
    span.start = start + device.secondsBetween(*origin, *timed.start);
    span.end = start + device.secondsBetween(*origin, *timed.end);
  }
  return result;
}

} // namespace reshard
