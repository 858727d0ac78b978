#include "runtime/core/binding/Schedule.h"

#include "runtime/plan/Inboxes.h"

namespace reshard {
namespace {

/// A round's batches, in the order in which they run.
enum BatchKind : uint8_t { Measure, Pack, Unpack };
constexpr int numBatchKinds = 3;

/// Whether a copy moves just `bytes` in one piece, unchanged.
bool isVerbatim(const Copy &copy, int64_t bytes) {
  int64_t width = byteWidth(copy.from);
  return copy.op == CopyOp::Cast && copy.transform == noId &&
         copy.from == copy.to && copy.shape[2] * width == bytes &&
         copy.source.strides[2] == width && copy.target.strides[2] == width;
}

/// About the most copies that a stream can become: one for each tensor that a
/// move touches, and a few more wherever a window ends.
int64_t estimateCopies(const Layouts &layouts, const Stream &stream) {
  int64_t count = 4 * (streamBytes(stream.moves) / stream.window);
  for (const Move &move : stream.moves)
    count += move.box[Layer].size() *
             (splitsExperts(layouts, move) ? move.box[Expert].size() : 1);
  return count;
}

/// Turns the round of each entry into that of each storage.
template <typename Better>
std::vector<StorageUse> byStorage(const TensorBases &tensors,
                                  std::span<const int64_t> rounds,
                                  Better better) {
  std::map<int64_t, int64_t> best;
  for (size_t i = 0; i < rounds.size(); ++i) {
    const TensorEntry &entry = tensors.table->entries[i];
    if (entry.tensor == noId)
      continue;
    int64_t &round = best.emplace(entry.storage, rounds[i]).first->second;
    round = std::min(round, rounds[i], better);
  }
  std::vector<StorageUse> uses;
  uses.reserve(best.size());
  for (auto [storage, round] : best)
    uses.push_back({round, storage});
  std::ranges::sort(uses);
  return uses;
}

class Expander {
public:
  Expander(const ScheduleInputs &inputs, std::byte *staging,
           const Transport *transport)
      : inputs(inputs), plan(inputs.plan), layouts(plan.layouts),
        staging(staging), transport(transport),
        builder(layouts, inputs.train, inputs.rollout, inputs.workspace,
                schedule.table) {}

  Schedule run();

private:
  /// One round of one stream.
  struct Window {
    /// Counted through the whole plan.
    int64_t round = 0;
    Range bytes;
    std::vector<Fragment> fragments;
  };
  /// The tensors in which windows start or end, by stream and round.
  using Shortcuts = std::map<std::pair<Id, int64_t>, Operand>;

  int64_t slotStart(int64_t round) const {
    if (phase->background)
      return 0;
    return (round - extraTicks) % plan.slots * plan.slotBytes[inputs.rank];
  }
  int64_t lengthOf(Id stream);
  template <typename Visit>
  void forEachWindow(Id stream, Range part, Visit visit);
  template <typename Visit> void forEachWindow(Id stream, Visit visit) {
    forEachWindow(stream, {0, phase->streams[stream].window}, visit);
  }
  void note(int64_t round, const Copy &copy);
  void add(int64_t round, BatchKind kind, const Copy &copy);
  void addMeasures();
  void addOutgoing(const Outgoing &outgoing);
  void addIncoming(const Incoming &incoming);
  void addUnpack(const Incoming &incoming, Landing arrival,
                 const Window &window);
  Range addMessages(std::span<const Hop> hops, int64_t round,
                    const Shortcuts &shortcuts);
  void addForwards(const PhasePart &part, int64_t tick);
  void addSteps(const PhasePart &part, int64_t round);
  void reserveCopies();
  void addPhase(int32_t index);
  void formBatches();
  Id addBatch(std::span<const Copy> copies);
  void addFills();
  void addInboxBatches();

  const ScheduleInputs &inputs;
  const Plan &plan;
  const Layouts &layouts;
  std::byte *staging;
  const Transport *transport;
  Schedule schedule;
  CopyBuilder builder;
  /// For each copy, its round times numBatchKinds plus its kind.
  std::vector<int64_t> keys;
  /// By entry.
  std::vector<int64_t> firstWrites;
  std::vector<int64_t> lastReads;
  /// The first round of each batch from 1 up, on any rank, and last the end.
  std::map<int64_t, int64_t> batchStarts;

  /// The phase being expanded.
  const Phase *phase = nullptr;
  int64_t firstRound = 0;
  /// Those in which earlier pipelines drained. They take no turn at the slots.
  int64_t extraTicks = 0;
  std::vector<int64_t> lengths;
  Shortcuts sentInPlace;
  Shortcuts receivedInPlace;
};

int64_t Expander::lengthOf(Id stream) {
  if (lengths[stream] == 0)
    lengths[stream] = streamBytes(phase->streams[stream].moves);
  return lengths[stream];
}

/// Visits the same part of each window.
template <typename Visit>
void Expander::forEachWindow(Id id, Range part, Visit visit) {
  const Stream &stream = phase->streams[id];
  std::vector<Slice> slices = slicesOf(layouts, stream.moves);
  auto next = slices.cbegin();
  for (int64_t i = 0; i * stream.window + part.lo < lengthOf(id); ++i) {
    Range bytes{i * stream.window + part.lo,
                std::min(i * stream.window + part.hi, lengthOf(id))};
    visit(Window{firstRound + i, bytes,
                 cutSlices(layouts, next, slices.cend(), bytes)});
  }
}

void Expander::note(int64_t round, const Copy &copy) {
  if (inputs.train.has(copy.source.base)) {
    int64_t &last = lastReads[copy.source.base - inputs.train.firstBase];
    last = std::max(last, round);
  }
  if (inputs.rollout.has(copy.target.base)) {
    int64_t &first = firstWrites[copy.target.base - inputs.rollout.firstBase];
    first = std::min(first, round);
  }
}

void Expander::add(int64_t round, BatchKind kind, const Copy &copy) {
  note(round, copy);
  Copy &added = schedule.table.copies.emplace_back(copy);
  if (phase->background)
    (kind == Pack ? added.target : added.source).base = imageBase;
  keys.push_back(round * numBatchKinds + kind);
}

void Expander::addMeasures() {
  for (Id id : phase->measures) {
    const Piece &piece = layouts.pieces[id];
    if (contains(layouts.rankSets[piece.ranks], inputs.rank))
      for (const Copy &copy : builder.measure(piece))
        add(firstRound, Measure, copy);
  }
}

void Expander::addOutgoing(const Outgoing &outgoing) {
  int64_t others =
      std::ssize(outgoing.takers) - contains(outgoing.takers, inputs.rank);
  schedule.bytesSent +=
      others * payloadBytes(phase->streams[outgoing.stream].moves);
  bool packs = outgoing.staged || !outgoing.sentTo.empty();
  if (!packs && outgoing.pulledBy.empty())
    return;
  bool mayShortcut =
      !outgoing.staged && std::ranges::all_of(outgoing.sentTo, [&](Rank to) {
        return transport->sendsInPlace(to);
      });
  forEachWindow(outgoing.stream, [&](const Window &window) {
    int64_t start = slotStart(window.round) + outgoing.offset - window.bytes.lo;
    for (const Fragment &fragment : window.fragments) {
      Copy copy = builder.pack(fragment, start + fragment.offset);
      note(window.round + outgoing.lag, copy);
      if (packs && mayShortcut && isVerbatim(copy, window.bytes.size()))
        sentInPlace[{outgoing.stream, window.round}] = copy.source;
      else if (packs)
        add(window.round + outgoing.lag, Pack, copy);
    }
  });
}

void Expander::addUnpack(const Incoming &incoming, Landing arrival,
                         const Window &window) {
  int64_t start = slotStart(window.round) + incoming.offset + arrival.bytes.lo -
                  window.bytes.lo;
  int64_t tick = window.round + arrival.lag;
  for (const Fragment &fragment : window.fragments) {
    Side side = targetSide(layouts, *fragment.move);
    if (side == Side::Rollout && inputs.hasPartner)
      schedule.rounds[tick].handsOver = true;
    if (!inputs.writes(side) || !builder.hasTarget(fragment))
      continue;
    Copy copy = builder.unpack(fragment, start + fragment.offset);
    if (incoming.endsHere && inputs.owns() &&
        inputs.rollout.has(copy.target.base) &&
        isVerbatim(copy, window.bytes.size())) {
      note(window.round, copy);
      receivedInPlace[{incoming.stream, window.round}] = copy.target;
    } else {
      add(tick, Unpack, copy);
    }
  }
}

void Expander::addIncoming(const Incoming &incoming) {
  if (incoming.origin != inputs.rank)
    for (const Move &move : phase->streams[incoming.stream].moves)
      if (inputs.writes(targetSide(layouts, move)))
        schedule.bytesReceived += payloadBytes({&move, 1});
  if (incoming.delivery == Delivery::Staged) {
    for (Landing arrival : incoming.arrivals)
      forEachWindow(incoming.stream, arrival.bytes, [&](const Window &window) {
        addUnpack(incoming, arrival, window);
      });
    return;
  }
  if (!inputs.writes(Side::Rollout))
    return;
  const TensorBases &origin = incoming.delivery == Delivery::Local
                                  ? inputs.train
                                  : inputs.origins.at(incoming.origin);
  forEachWindow(incoming.stream, [&](const Window &window) {
    for (const Fragment &fragment : window.fragments)
      if (builder.hasTarget(fragment))
        add(window.round, Pack, builder.transfer(fragment, origin));
  });
}

Range Expander::addMessages(std::span<const Hop> hops, int64_t round,
                            const Shortcuts &shortcuts) {
  int64_t first = std::ssize(schedule.messages);
  for (const Hop &hop : hops) {
    int64_t window = phase->streams[hop.stream].window;
    if (round - firstRound >= ceilDiv(lengthOf(hop.stream), window))
      continue;
    if (auto found = shortcuts.find({hop.stream, round});
        found != shortcuts.end())
      schedule.inPlace.push_back({std::ssize(schedule.messages),
                                  found->second.base, found->second.offset});
    int64_t left = lengthOf(hop.stream) - (round - firstRound) * window;
    schedule.messages.push_back({hop.peer,
                                 staging + slotStart(round) + hop.offset,
                                 std::min(window, left)});
  }
  return {first, std::ssize(schedule.messages)};
}

void Expander::addForwards(const PhasePart &part, int64_t tick) {
  auto addAll = [&](std::vector<Hop> StepPart::*hops) {
    int64_t first = std::ssize(schedule.messages);
    for (const StepPart &step : part.steps)
      if (int64_t round = tick - step.lag;
          Range{firstRound, firstRound + phase->rounds}.contains(round))
        for (const Hop &hop : step.*hops)
          schedule.messages.push_back(
              {hop.peer, staging + slotStart(round) + hop.offset, hop.bytes});
    // NCCL carries a pair's messages in turn, so the large ones of all pairs
    // should go together.
    std::ranges::stable_sort(std::span(schedule.messages).subspan(first),
                             std::greater(), &Message::bytes);
    return Range{first, std::ssize(schedule.messages)};
  };
  Range sends = addAll(&StepPart::sends);
  Range receives = addAll(&StepPart::receives);
  if (sends.empty() && receives.empty())
    return;
  schedule.steps.push_back({sends, receives, {0, 0}});
  schedule.rounds[tick].steps = {std::ssize(schedule.steps) - 1,
                                 std::ssize(schedule.steps)};
}

void Expander::addSteps(const PhasePart &part, int64_t index) {
  Round &round = schedule.rounds[index];
  round.steps.lo = std::ssize(schedule.steps);
  round.inPlace.lo = std::ssize(schedule.inPlace);
  for (const StepPart &step : part.steps) {
    Range sends = addMessages(step.sends, index, sentInPlace);
    Range receives = addMessages(step.receives, index, receivedInPlace);
    int64_t first = std::ssize(schedule.collectives);
    for (const Collective &call : step.collectives)
      schedule.collectives.push_back({call.kind, call.group, call.root,
                                      staging + slotStart(index) + call.offset,
                                      call.bytes});
    if (!sends.empty() || !receives.empty() || !step.collectives.empty())
      schedule.steps.push_back(
          {sends, receives, {first, std::ssize(schedule.collectives)}});
  }
  round.steps.hi = std::ssize(schedule.steps);
  round.inPlace.hi = std::ssize(schedule.inPlace);
}

/// Growing the table by doubling would take as long as filling it. What is
/// reserved and never touched costs no memory.
void Expander::reserveCopies() {
  int64_t count = 1;
  for (size_t index = 0; index < plan.phases.size(); ++index) {
    const std::vector<Stream> &streams = plan.phases[index].streams;
    for (const Outgoing &outgoing : inputs.parts[index].outgoing)
      count += estimateCopies(layouts, streams[outgoing.stream]);
    for (const Incoming &incoming : inputs.parts[index].incoming)
      count += estimateCopies(layouts, streams[incoming.stream]);
  }
  schedule.table.copies.reserve(count);
  keys.reserve(count);
}

void Expander::addPhase(int32_t index) {
  const PhasePart &part = inputs.parts[index];
  phase = &plan.phases[index];
  firstRound = std::ssize(schedule.rounds);
  extraTicks += index > 0 ? lagOf(plan.phases[index - 1]) : 0;
  lengths.assign(phase->streams.size(), 0);
  sentInPlace.clear();
  receivedInPlace.clear();
  schedule.rounds.resize(firstRound + ticksOf(*phase), {index});
  schedule.rounds[firstRound].waits = phase->waits;

  for (const Incoming &incoming : part.incoming)
    addIncoming(incoming);
  if (!inputs.owns())
    return;
  addMeasures();
  for (const Outgoing &outgoing : part.outgoing)
    addOutgoing(outgoing);
  for (int64_t round = firstRound; round < std::ssize(schedule.rounds); ++round)
    if (part.pipelined)
      addForwards(part, round);
    else
      addSteps(part, round);
}

/// A counting sort in place, because the copies can take tens of megabytes.
void Expander::formBatches() {
  std::vector<int64_t> starts(schedule.rounds.size() * numBatchKinds + 1);
  for (int64_t key : keys)
    ++starts[key + 1];
  for (size_t key = 0; key + 1 < starts.size(); ++key) {
    starts[key + 1] += starts[key];
    if (starts[key] == starts[key + 1])
      continue;
    Round &round = schedule.rounds[key / numBatchKinds];
    std::array batches{&round.measure, &round.pack, &round.unpack};
    *batches[key % numBatchKinds] = std::ssize(schedule.table.batches);
    schedule.table.batches.push_back({starts[key], starts[key + 1]});
  }
  std::vector<int64_t> places = std::move(keys);
  for (int64_t &place : places)
    place = starts[place]++;
  for (int64_t i = 0; i < std::ssize(places); ++i)
    while (places[i] != i) {
      std::swap(schedule.table.copies[i], schedule.table.copies[places[i]]);
      std::swap(places[i], places[places[i]]);
    }
}

Id Expander::addBatch(std::span<const Copy> batch) {
  if (batch.empty())
    return noId;
  std::vector<Copy> &copies = schedule.table.copies;
  copies.insert(copies.end(), batch.begin(), batch.end());
  schedule.table.batches.push_back(
      {std::ssize(copies) - std::ssize(batch), std::ssize(copies)});
  return std::ssize(schedule.table.batches) - 1;
}

void Expander::addFills() {
  if (inputs.workspace.bytes > 0)
    schedule.clearWorkspace = addBatch({{builder.clearWorkspace()}});
  if (!inputs.writes(Side::Rollout))
    return;
  std::map<int32_t, std::vector<Copy>> fills;
  for (const Padding &padding : layouts.paddings)
    if (contains(layouts.rankSets[padding.ranks], inputs.rank))
      std::ranges::copy(
          builder.fill(padding),
          std::back_inserter(fills[layouts.buffers[padding.buffer].batch]));
  schedule.fillPaddings = addBatch(fills[0]);
  for (InboxBatch &batch : schedule.inboxBatches)
    if (batch.number != 0)
      batch.fillPaddings = addBatch(fills[batch.number]);
}

void Expander::addInboxBatches() {
  if (!inputs.writes(Side::Rollout) || !layouts.replayScratch)
    return;
  std::map<int32_t, std::vector<Id>> inboxes;
  for (const TensorEntry &entry : inputs.rollout.table->entries)
    if (const Buffer &buffer = layouts.buffers[entry.buffer]; buffer.isInbox())
      inboxes[buffer.batch].push_back(entry.buffer);
  for (auto &[number, buffers] : inboxes)
    schedule.inboxBatches.push_back(
        {number, batchStarts.upper_bound(number)->second, std::move(buffers)});
  schedule.inboxBatches.push_back({0, std::ssize(schedule.rounds)});
}

Schedule Expander::run() {
  int64_t rounds = 0;
  for (const Phase &each : plan.phases) {
    std::optional<int32_t> batch = batchOf(layouts, each);
    schedule.phaseBatches.push_back(batch);
    if (batch > 0)
      batchStarts.emplace(*batch, rounds);
    rounds += ticksOf(each);
  }
  batchStarts.emplace(INT64_MAX, rounds);
  if (inputs.owns())
    lastReads.assign(inputs.train.table->size(), -1);
  if (inputs.writes(Side::Rollout))
    firstWrites.assign(inputs.rollout.table->size(),
                       batchStarts.begin()->second);

  reserveCopies();
  for (int32_t index = 0; index < std::ssize(plan.phases); ++index)
    addPhase(index);
  formBatches();
  addInboxBatches();
  addFills();
  schedule.firstWrites = byStorage(inputs.rollout, firstWrites, std::less());
  schedule.lastReads = byStorage(inputs.train, lastReads, std::greater());
  return std::move(schedule);
}

} // namespace

Schedule expand(const ScheduleInputs &inputs, std::byte *staging,
                const Transport *transport) {
  return Expander(inputs, staging, transport).run();
}

} // namespace reshard
