#include "runtime/plan/Conversion.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Pipelining.h"
#include "runtime/plan/Slices.h"
#include "runtime/plan/Validate.h"

#include <cmath>

namespace reshard {
namespace {

constexpr int32_t maxSlots = 8;

void validateSize(int64_t bytes, const char *what) {
  if (bytes < 0 || bytes > maxBytes)
    refuse(what, " must be from 0 to ", maxBytes, " bytes, not ", bytes);
}

std::vector<int64_t> imageBytes(const Plan &plan) {
  std::vector<int64_t> bytes(plan.layouts.worldSize, maxBytes);
  for (const HostBuffer &buffer : plan.hostBuffers)
    for (Rank rank : plan.layouts.rankSets[buffer.ranks])
      bytes[rank] = std::min(bytes[rank], buffer.image);
  std::ranges::replace(bytes, maxBytes, 0);
  return bytes;
}

/// The memory in which windows lie: each rank's staging slot, or its image.
struct Space {
  Space(const RankSets &sets, std::vector<int64_t> bytes, const char *kind,
        const char *name)
      : byRank(std::move(bytes)), least(sets.size(), maxBytes), kind(kind),
        name(name) {
    for (Id id = 0; id < sets.size(); ++id)
      for (Rank rank : sets[id])
        least[id] = std::min(least[id], byRank[rank]);
  }

  void validateFit(int64_t offset, int64_t bytes, int64_t size) const {
    if (offset < 0 || offset % streamAlignment != 0 || offset > size - bytes)
      refuse(bytes, " bytes at ", kind, " offset ", offset,
             " must start on a multiple of ", streamAlignment, " and fit ",
             name, " of ", size);
  }

  std::vector<int64_t> byRank;
  /// The smallest among the ranks of each set.
  std::vector<int64_t> least;
  const char *kind;
  const char *name;
};

class PhaseValidator {
public:
  explicit PhaseValidator(const Plan &plan)
      : plan(plan), layouts(plan.layouts), sets(layouts.rankSets),
        slots(sets, plan.slotBytes, "staging", "a slot"),
        images(sets, imageBytes(plan), "image", "an image"),
        trainers(layouts.train.ranks) {
    makeSet(trainers);
  }

  void validate(const Phase &phase) {
    if (phase.rounds < 1 || phase.rounds > maxRounds)
      refuse("a phase has from 1 to ", maxRounds, " rounds, not ", phase.rounds,
             "; use more staging");
    for (Id id : phase.measures) {
      validateId(id, layouts.pieces.size(), "piece");
      if (layouts.pieces[id].scales == noId)
        refuse("a phase measures a piece that has no scales");
    }
    for (const Stream &stream : phase.streams)
      if (!plan.partOf || !stream.moves.empty() || stream.window != 0)
        validate(stream, phase);
    if (phase.background &&
        (plan.mode == SyncMode::Blocking || phase.rounds != 1 ||
         phase.pipelined || !phase.steps.empty() || !phase.measures.empty()))
      refuse("a background phase needs a background plan, and has one round "
             "and nothing but streams");
    for (Id id : phase.relayed)
      validateId(id, phase.streams.size(), "stream");
    if (phase.pipelined && plan.slots < usualSlots)
      refuse("a pipelined phase needs ", usualSlots, " slots");
    for (const Step &step : phase.steps) {
      if (phase.pipelined ? !step.sends.empty() || !step.collectives.empty()
                          : !step.forwards.empty())
        refuse("a pipelined phase has only forwards, and no other has any");
      for (const Forward &forward : step.forwards)
        validate(forward);
      for (const Send &send : step.sends)
        validate(send, phase);
      for (const Collective &collective : step.collectives)
        validate(collective);
    }
  }

private:
  static void validateLength(int64_t bytes) {
    if (bytes <= 0 || bytes > maxBytes || bytes % streamAlignment != 0)
      refuse("a transfer of ", bytes, " bytes must be a positive multiple of ",
             streamAlignment);
  }

  void validate(const Places &places, int64_t bytes, const Space &space) {
    validateId(places.ranks, sets.size(), "rank set");
    Ranks ranks = sets[places.ranks];
    if (ranks.empty() ||
        (places.offsets.size() != 1 && places.offsets.size() != ranks.size()))
      refuse(places.offsets.size(), " staging offsets do not go with ",
             ranks.size(), " ranks");
    if (places.offsets.size() == 1)
      return space.validateFit(places.offsets[0], bytes,
                               space.least[places.ranks]);
    for (size_t i = 0; i < ranks.size(); ++i)
      space.validateFit(places.offsets[i], bytes, space.byRank[ranks[i]]);
  }

  void validateTypes(const Move &move, const Piece &source,
                     const Piece &target) {
    DType from = layouts.bufferOf(source).dtype;
    DType to = layouts.bufferOf(target).dtype;
    bool casts = conversionOf(layouts, move) == Conversion::Cast;
    if (casts ? !converts(from, move.wire) || !converts(move.wire, to)
              : to != move.wire)
      refuse("cannot move ", layouts.tensors[source.tensor].name, " from ",
             dtypeName(from), " to ", dtypeName(to), " as ",
             dtypeName(move.wire));
  }

  void validate(const Move &move, const Stream &stream) {
    validateId(move.source, layouts.pieces.size(), "piece");
    validateId(move.target, layouts.pieces.size(), "piece");
    const Piece &source = layouts.pieces[move.source];
    const Piece &target = layouts.pieces[move.target];
    const std::string &name = layouts.tensors[target.tensor].name;
    if (source.tensor != target.tensor)
      refuse("a move writes ", name, " from ",
             layouts.tensors[source.tensor].name);
    if (layouts.bufferOf(source).side == Side::Rollout ||
        layouts.bufferOf(target).side == Side::Train)
      refuse("a move of ", name, " runs from the rollout or to the trainer");
    for (const Piece *piece : {&source, &target})
      if (move.box.empty() || !piece->box.contains(move.box))
        refuse("a move of ", name, " ", move.box, " leaves its piece ",
               piece->box);
    validateTypes(move, source, target);
    for (auto [piece, ranks] : {std::pair(&source, stream.pack.ranks),
                                std::pair(&target, stream.unpack.ranks)})
      if (!sets.includes(piece->ranks, ranks))
        refuse("ranks ", formatRanks(sets[ranks]), " move ", name, " ",
               move.box, ", but its piece is on ",
               formatRanks(sets[piece->ranks]));
  }

  /// Of a background plan.
  void validateEnds(const Stream &stream, bool background) {
    Ranks origins = sets[stream.pack.ranks];
    if (!contains(trainers, origins.front()) ||
        (background && origins.size() != 1))
      refuse("in a background plan, a stream starts on one of the trainer's "
             "ranks, not on ",
             formatRanks(origins));
    for (const Move &move : stream.moves)
      if (background !=
          (layouts.bufferOf(layouts.pieces[move.target]).side == Side::Rollout))
        refuse("in a background plan, the background phases write the rollout, "
               "and the others the workspace");
  }

  void validate(const Stream &stream, const Phase &phase) {
    validateLength(stream.window);
    for (const Places *places : {&stream.pack, &stream.unpack})
      validate(*places, stream.window, phase.background ? images : slots);
    int64_t bytes = 0;
    for (const Move &move : stream.moves) {
      validate(move, stream);
      bytes += streamBytes({&move, 1});
      validateSize(bytes, "a stream");
    }
    if (bytes == 0 || ceilDiv(bytes, stream.window) > phase.rounds)
      refuse("a stream of ", bytes, " bytes does not go with ", phase.rounds,
             " rounds of ", stream.window);
    if (sets[stream.pack.ranks].size() > 1 &&
        stream.pack.ranks != stream.unpack.ranks)
      refuse("a stream packed on several ranks must unpack on the same ones");
    if (plan.mode != SyncMode::Blocking)
      validateEnds(stream, phase.background);
  }

  void validate(const Send &send, const Phase &phase) {
    validateId(send.stream, phase.streams.size(), "stream");
    validateId(send.from, plan.slotBytes.size(), "rank");
    int64_t window = phase.streams[send.stream].window;
    validateLength(window);
    slots.validateFit(send.offset, window, plan.slotBytes[send.from]);
    validate(send.to, window, slots);
    if (contains(sets[send.to.ranks], send.from))
      refuse("rank ", send.from, " sends to itself");
  }

  void validate(const Forward &forward) {
    validateId(forward.from, plan.slotBytes.size(), "rank");
    validateLength(forward.bytes);
    slots.validateFit(forward.offset, forward.bytes,
                      plan.slotBytes[forward.from]);
    validate(forward.to, forward.bytes, slots);
  }

  void validate(const Collective &collective) {
    validateId(collective.group, plan.groups.size(), "group");
    Id group = plan.groups[collective.group];
    bool gathers = collective.kind == CollectiveKind::AllGather;
    int64_t lanes = gathers ? std::ssize(sets[group]) : 1;
    validateLength(collective.bytes);
    slots.validateFit(collective.offset, collective.bytes, maxBytes / lanes);
    slots.validateFit(collective.offset, collective.bytes * lanes,
                      slots.least[group]);
    if (!gathers && !contains(sets[group], collective.root))
      refuse("root ", collective.root, " of a broadcast is not among ranks ",
             formatRanks(sets[group]));
  }

  const Plan &plan;
  const Layouts &layouts;
  const RankSets &sets;
  Space slots;
  Space images;
  std::vector<Rank> trainers;
};

void validateBackground(const Plan &plan) {
  if (plan.mode == SyncMode::Blocking) {
    if (!plan.hostBuffers.empty())
      refuse("only a background plan has host buffers");
    return;
  }
  requireSeparate(plan.layouts.train.ranks, plan.layouts.rollout.ranks);
  for (Rank rank : plan.layouts.rollout.ranks)
    if (plan.slotBytes[rank] > 0)
      refuse("in a background plan, engines have no staging, but rank ", rank,
             " has some");
  for (const HostBuffer &buffer : plan.hostBuffers) {
    validateId(buffer.ranks, plan.layouts.rankSets.size(), "rank set");
    for (int64_t bytes : {buffer.image, buffer.spare})
      if (bytes < 0 || bytes > maxBytes / maxRanks)
        refuse("a host buffer cannot have ", bytes, " bytes");
  }
}

} // namespace

void requireSeparate(std::vector<Rank> train, Ranks rollout) {
  makeSet(train);
  for (Rank rank : rollout)
    if (contains(train, rank))
      refuse("a background sync needs the engines on ranks of their own, but "
             "rank ",
             rank,
             " has both sides; use placement separate, or a "
             "blocking sync");
}

void validate(const Cluster &cluster) {
  for (auto [count, name] : {std::pair(cluster.ranksPerHost, "ranks_per_host"),
                             std::pair(cluster.nicsPerHost, "nics_per_host")})
    if (count < 1 || count > maxRanks)
      refuse(name, " must be from 1 to ", maxRanks, ", not ", count);
  validateSize(cluster.deviceMemory, "device_memory");
  validateSize(cluster.hostMemory, "host_memory");
  for (int64_t bytes : {cluster.localPeerMemory, cluster.remotePeerMemory})
    if (bytes < 0 || bytes > maxBytes / maxRanks / maxRanks * 64)
      refuse("a connection cannot take ", bytes, " bytes of device memory");
  for (auto [link, name] :
       {std::pair(cluster.device, "device"), std::pair(cluster.pcie, "pcie"),
        std::pair(cluster.local, "local"), std::pair(cluster.nic, "nic")})
    if (!std::isfinite(link.bandwidth) || link.bandwidth < 1 ||
        !(link.latency >= 0 && link.latency <= 3600))
      refuse("link ", name, " needs a bandwidth of at least 1 byte per second ",
             "and a latency from 0 to 3600 seconds, not ", link.bandwidth,
             " and ", link.latency);
}

void validate(const Plan &plan) {
  validate(plan.layouts);
  validate(plan.cluster);
  validateSize(plan.memory.kvCache, "the KV cache");
  validateSize(plan.memory.reserve, "the reserve");
  validateSize(plan.stagingLimit, "staging");
  for (Action action : plan.memory.enter)
    validateSize(action.stays, "what stays of an offload");
  if (plan.slots < 1 || plan.slots > maxSlots)
    refuse("a plan has from 1 to ", maxSlots, " slots, not ", plan.slots);
  if (std::ssize(plan.slotBytes) != plan.layouts.worldSize)
    refuse("malformed plan: it needs one slot size per rank");
  for (Rank rank = 0; rank < plan.layouts.worldSize; ++rank) {
    int64_t bytes = plan.slotBytes[rank];
    if (bytes < 0 || bytes % streamAlignment != 0 ||
        bytes > plan.stagingLimit / plan.slots)
      refuse("rank ", rank, " has ", plan.slots, " slots of ", bytes,
             " bytes; they must be multiples of ", streamAlignment,
             " within the staging limit of ", plan.stagingLimit);
  }
  for (Id group : plan.groups) {
    validateId(group, plan.layouts.rankSets.size(), "rank set");
    if (plan.layouts.rankSets[group].size() < 2)
      refuse("a collective needs at least two ranks");
  }
  validateBackground(plan);
  PhaseValidator validator(plan);
  for (const Phase &phase : plan.phases)
    validator.validate(phase);
}

} // namespace reshard
