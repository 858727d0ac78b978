#include "runtime/core/binding/Routes.h"

#include "runtime/plan/Conversion.h"

namespace reshard {
namespace {

/// Whether one copy from tensor to tensor does all that `move` asks.
bool isPlain(const Layouts &layouts, const Move &move) {
  const Piece &piece = layouts.pieces[move.source];
  const Buffer &source = layouts.bufferOf(piece);
  const Buffer &target = layouts.bufferOf(layouts.pieces[move.target]);
  return source.side == Side::Train && target.side == Side::Rollout &&
         conversionOf(layouts, move) == Conversion::Cast &&
         piece.loraA == noId &&
         (move.wire == source.dtype || move.wire == target.dtype);
}

class PhaseRouter {
public:
  PhaseRouter(const RoutingContext &context, const Phase &phase)
      : context(context), layouts(context.plan.layouts), rank(context.rank),
        phase(phase), relayed(phase.streams.size()) {
    if (context.direct)
      return;
    for (Id stream : phase.relayed)
      relayed[stream] = true;
    part.pipelined = phase.pipelined;
    if (part.pipelined)
      times.emplace(layouts, phase, rank);
  }

  PhasePart run();

private:
  struct Traits {
    bool plain = true;
    bool writesWorkspace = false;
  };

  std::optional<int64_t> offsetHere(const Places &places) const;
  const Traits &traitsOf(Id stream);
  Delivery deliveryOf(Id stream, Rank origin, Rank taker);
  void addOutgoing(Id stream, int64_t offset);
  void addIncoming(Id stream, int64_t offset, Rank origin);
  void addBackground(Id stream);
  void addSend(const Send &send, StepPart &step);
  StepPart partOf(const Step &step);
  StepPart forwardsOf(const Step &step) const;
  StepPart directStep() const;

  const RoutingContext &context;
  const Layouts &layouts;
  const Rank rank;
  const Phase &phase;
  std::vector<bool> relayed;
  std::map<Id, Traits> traits;
  std::optional<SlotTimes> times;
  PhasePart part;
};

std::optional<int64_t> PhaseRouter::offsetHere(const Places &places) const {
  Ranks ranks = layouts.rankSets[places.ranks];
  auto at = std::ranges::lower_bound(ranks, rank);
  if (at == ranks.end() || *at != rank)
    return std::nullopt;
  return places.offsetAt(at - ranks.begin());
}

const PhaseRouter::Traits &PhaseRouter::traitsOf(Id stream) {
  auto [entry, added] = traits.try_emplace(stream);
  if (added)
    for (const Move &move : phase.streams[stream].moves) {
      entry->second.plain &= isPlain(layouts, move);
      entry->second.writesWorkspace |=
          targetSide(layouts, move) == Side::Workspace;
    }
  return entry->second;
}

Delivery PhaseRouter::deliveryOf(Id stream, Rank origin, Rank taker) {
  const Traits &found = traitsOf(stream);
  if (!context.roles.has(taker, Side::Rollout) &&
      !(found.writesWorkspace && context.roles.has(taker, Side::Train)))
    return Delivery::None;
  if (!found.plain)
    return Delivery::Staged;
  if (origin == taker && !context.split)
    return Delivery::Local;
  bool near = context.hosts[origin] == context.hosts[taker];
  return context.pulls && near && !relayed[stream] ? Delivery::Pull
                                                   : Delivery::Staged;
}

void PhaseRouter::addOutgoing(Id stream, int64_t offset) {
  Outgoing outgoing{stream, offset, relayed[stream]};
  const Stream &whole = phase.streams[stream];
  if (times)
    outgoing.lag = times->packLag({offset, offset + whole.window});
  Ranks origins = layouts.rankSets[whole.pack.ranks];
  for (Rank taker : layouts.rankSets[whole.unpack.ranks]) {
    Delivery delivery = taker != rank && origins.size() > 1
                            ? Delivery::None
                            : deliveryOf(stream, rank, taker);
    if (delivery == Delivery::None)
      continue;
    outgoing.takers.push_back(taker);
    if (delivery == Delivery::Pull)
      outgoing.pulledBy.push_back(taker);
    else if (delivery == Delivery::Staged && taker == rank)
      outgoing.staged = true;
    else if (delivery == Delivery::Staged && !relayed[stream])
      outgoing.sentTo.push_back(taker);
  }
  if (outgoing.staged || !outgoing.takers.empty())
    part.outgoing.push_back(std::move(outgoing));
}

void PhaseRouter::addIncoming(Id stream, int64_t offset, Rank origin) {
  Delivery delivery = deliveryOf(stream, origin, rank);
  if (delivery == Delivery::None)
    return;
  int64_t window = phase.streams[stream].window;
  part.incoming.push_back(
      {stream, offset, origin, delivery,
       delivery == Delivery::Staged && origin != rank && !relayed[stream],
       times ? times->arrivals({offset, offset + window})
             : std::vector{Landing{{0, window}}}});
}

/// The rounds only pack and unpack it. Other threads carry it.
void PhaseRouter::addBackground(Id stream) {
  const Stream &whole = phase.streams[stream];
  if (std::optional<int64_t> offset = offsetHere(whole.pack))
    part.outgoing.push_back({stream, *offset, /*staged=*/true});
  if (std::optional<int64_t> offset = offsetHere(whole.unpack))
    part.incoming.push_back({.stream = stream,
                             .offset = *offset,
                             .origin = layouts.rankSets[whole.pack.ranks][0],
                             .arrivals = {Landing{{0, whole.window}}}});
}

void PhaseRouter::addSend(const Send &send, StepPart &step) {
  auto travels = [&](Rank to) {
    const Places &unpack = phase.streams[send.stream].unpack;
    return to != send.from &&
           (relayed[send.stream] ||
            (contains(layouts.rankSets[unpack.ranks], to) &&
             deliveryOf(send.stream, send.from, to) == Delivery::Staged));
  };
  if (send.from == rank) {
    for (Rank to : layouts.rankSets[send.to.ranks])
      if (travels(to))
        step.sends.push_back({send.stream, to, send.offset});
  } else if (auto offset = offsetHere(send.to); offset && travels(rank)) {
    step.receives.push_back({send.stream, send.from, *offset});
  }
}

StepPart PhaseRouter::partOf(const Step &step) {
  StepPart own;
  for (const Send &send : step.sends)
    addSend(send, own);
  for (const Collective &collective : step.collectives) {
    Ranks group = layouts.rankSets[context.plan.groups[collective.group]];
    if (collective.bytes > 0 && group.size() > 1 && contains(group, rank))
      own.collectives.push_back(collective);
  }
  return own;
}

StepPart PhaseRouter::forwardsOf(const Step &step) const {
  StepPart own{.lag = &step - phase.steps.data()};
  for (const auto &[from, offset, bytes, to] : step.forwards) {
    if (from == rank)
      for (Rank peer : layouts.rankSets[to.ranks])
        own.sends.push_back({noId, peer, offset, bytes});
    if (std::optional<int64_t> here = offsetHere(to))
      own.receives.push_back({noId, from, *here, bytes});
  }
  return own;
}

StepPart PhaseRouter::directStep() const {
  StepPart step;
  for (const Outgoing &outgoing : part.outgoing)
    for (Rank to : outgoing.sentTo)
      step.sends.push_back({outgoing.stream, to, outgoing.offset});
  for (const Incoming &incoming : part.incoming)
    if (incoming.endsHere)
      step.receives.push_back(
          {incoming.stream, incoming.origin, incoming.offset});
  return step;
}

PhasePart PhaseRouter::run() {
  for (Id id = 0; id < std::ssize(phase.streams); ++id) {
    const Stream &stream = phase.streams[id];
    if (stream.moves.empty())
      continue;
    if (phase.background) {
      addBackground(id);
      continue;
    }
    std::optional<int64_t> packs = offsetHere(stream.pack);
    if (packs)
      addOutgoing(id, *packs);
    if (std::optional<int64_t> unpacks = offsetHere(stream.unpack))
      addIncoming(id, packs && context.direct ? *packs : *unpacks,
                  packs ? rank : layouts.rankSets[stream.pack.ranks].front());
  }
  if (context.direct)
    part.steps.push_back(directStep());
  else
    for (const Step &step : phase.steps)
      part.steps.push_back(phase.pipelined ? forwardsOf(step) : partOf(step));
  std::erase_if(part.steps, [](const StepPart &step) {
    return step.sends.empty() && step.receives.empty() &&
           step.collectives.empty();
  });
  return std::move(part);
}

} // namespace

std::vector<PhasePart> routesOf(const RoutingContext &context) {
  std::vector<PhasePart> parts;
  parts.reserve(context.plan.phases.size());
  for (const Phase &phase : context.plan.phases)
    parts.push_back(PhaseRouter(context, phase).run());
  return parts;
}

} // namespace reshard
