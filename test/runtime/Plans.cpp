#include "test/runtime/Plans.h"

#include "runtime/plan/Slices.h"

namespace reshard::test {

PlanBuilder::PlanBuilder(std::vector<Rank> train, std::vector<Rank> rollout,
                         int32_t replicas) {
  Layouts &layouts = plan.layouts;
  layouts.worldSize = std::max(train.back(), rollout.back()) + 1;
  auto trainers = static_cast<int32_t>(train.size());
  auto engines = static_cast<int32_t>(rollout.size());
  layouts.train = {"trainer", {{"dp", trainers}}, std::move(train)};
  layouts.rollout = {"engine",
                     {{"tp", engines / replicas}, {"replicas", replicas}},
                     std::move(rollout)};
  for (Link *link : {&plan.cluster.device, &plan.cluster.pcie,
                     &plan.cluster.local, &plan.cluster.nic})
    link->bandwidth = 1e9;
  plan.stagingLimit = int64_t{1} << 32;
  plan.slotBytes.resize(layouts.worldSize);
  plan.phases.emplace_back();
}

Id PlanBuilder::setOf(std::vector<Rank> ranks) {
  return plan.layouts.rankSets.intern(std::move(ranks));
}

Step &PlanBuilder::stepAt(size_t index) {
  std::vector<Step> &steps = plan.phases.back().steps;
  steps.resize(std::max(steps.size(), index + 1));
  return steps[index];
}

Id PlanBuilder::tensor(const std::string &name, int64_t rows, int64_t cols,
                       int64_t layers) {
  plan.layouts.tensors.push_back({name, {rows, cols}, {{0, layers}}});
  return std::ssize(plan.layouts.tensors) - 1;
}

Id PlanBuilder::piece(Side side, Id tensor, std::vector<Rank> ranks, Range rows,
                      Range cols, DType dtype, int64_t padding) {
  Layouts &layouts = plan.layouts;
  Range layers = layouts.tensors[tensor].layers.front();
  Id buffer = std::ssize(layouts.buffers);
  Id set = setOf(std::move(ranks));
  layouts.buffers.push_back({side,
                             layouts.tensors[tensor].name,
                             dtype,
                             {rows.size() + padding, cols.size()},
                             set,
                             layers});
  layouts.pieces.push_back({.buffer = buffer,
                            .tensor = tensor,
                            .ranks = set,
                            .box = {{layers, Range{}, rows, cols}},
                            .strides = {0, 0, cols.size(), 1}});
  if (padding > 0)
    layouts.paddings.push_back(
        {buffer,
         set,
         {rows.size() * cols.size(), layouts.buffers.back().elements()}});
  return std::ssize(layouts.pieces) - 1;
}

Move PlanBuilder::move(Id source, Id target) const {
  const Layouts &layouts = plan.layouts;
  const Piece &from = layouts.pieces[source];
  const Piece &to = layouts.pieces[target];
  return {source, target, intersect(from.box, to.box),
          std::ranges::min(layouts.bufferOf(from).dtype,
                           layouts.bufferOf(to).dtype, {}, byteWidth)};
}

Id PlanBuilder::stream(std::vector<Move> moves, int64_t window, Rank origin,
                       std::vector<Rank> takers) {
  Phase &phase = plan.phases.back();
  int64_t offset = 0;
  for (const Stream &earlier : phase.streams)
    offset += earlier.window;
  phase.rounds = std::max(phase.rounds, ceilDiv(streamBytes(moves), window));
  phase.streams.push_back({std::move(moves),
                           window,
                           {setOf({origin}), {offset}},
                           {setOf(std::move(takers)), {offset}}});
  for (int64_t &bytes : plan.slotBytes)
    bytes = std::max(bytes, offset + window);
  return std::ssize(phase.streams) - 1;
}

void PlanBuilder::send(size_t step, Id stream, Rank from,
                       std::vector<Rank> to) {
  int64_t offset = plan.phases.back().streams[stream].pack.offsets[0];
  stepAt(step).sends.push_back(
      {stream, from, offset, {setOf(std::move(to)), {offset}}});
}

void PlanBuilder::direct(std::vector<Move> moves, int64_t window, Rank origin,
                         std::vector<Rank> takers) {
  Id id = stream(std::move(moves), window, origin, takers);
  std::erase(takers, origin);
  if (!takers.empty())
    send(0, id, origin, takers);
}

void PlanBuilder::collective(size_t step, CollectiveKind kind, Id stream,
                             std::vector<Rank> ranks, Rank root) {
  const Stream &first = plan.phases.back().streams[stream];
  stepAt(step).collectives.push_back({kind, static_cast<Id>(plan.groups.size()),
                                      root, first.pack.offsets[0],
                                      first.window});
  plan.groups.push_back(setOf(std::move(ranks)));
}

Plan shufflePlan(const Shuffle &shuffle) {
  auto [trainType, rolloutType, rows, cols, window, slots] = shuffle;
  PlanBuilder builder({0, 1, 2, 3}, {0, 1, 2, 3}, 2);
  builder.plan.slots = slots;
  Id weight = builder.tensor("layers.{layer}.weight", rows, cols, 3);
  std::array<Id, 2> halves{};
  for (Rank half : {0, 1})
    halves[half] =
        builder.piece(Side::Rollout, weight, {half, half + 2}, {0, rows},
                      {half * cols / 2, (half + 1) * cols / 2}, rolloutType, 1);
  int64_t run = ceilDiv(rows, 4);
  for (Rank rank = 0; rank < 4; ++rank) {
    Id shard = builder.piece(Side::Train, weight, {rank},
                             {rank * run, std::min(rows, (rank + 1) * run)},
                             {0, cols}, trainType);
    for (Rank half : {0, 1})
      builder.direct({builder.move(shard, halves[half])}, window, rank,
                     {half, half + 2});
  }

  builder.plan.phases.emplace_back();
  Id embed = builder.tensor("embed", rows, cols);
  Id source =
      builder.piece(Side::Train, embed, {3}, {0, rows}, {0, cols}, trainType);
  builder.plan.layouts.buffers.back().aliases = {"head"};
  Id target = builder.piece(Side::Rollout, embed, {0, 1, 2, 3}, {0, rows},
                            {0, cols}, rolloutType);
  builder.plan.layouts.buffers.back().aliases = {"head"};
  builder.direct({builder.move(source, target)}, window, 3, {0, 1, 2, 3});
  return builder.plan;
}

Plan spreadPlan(Spread spread) {
  const std::vector<Rank> engines{2, 3, 4};
  constexpr Range cols{0, 7};
  PlanBuilder builder({0}, engines, 3);
  Id tensor = builder.tensor("weight", 30, cols.hi);
  Id source =
      builder.piece(Side::Train, tensor, {0}, {0, 30}, cols, DType::F32);
  Id target =
      builder.piece(Side::Rollout, tensor, engines, {0, 30}, cols, DType::BF16);
  Phase &phase = builder.plan.phases.back();
  // The lanes of a gather run out in different rounds.
  std::vector<Range> lanes{{0, 30}};
  if (spread == Spread::AllGather)
    lanes = {{0, 14}, {14, 25}, {25, 30}};
  for (Range rows : lanes) {
    Move move = builder.move(source, target);
    move.box[Row] = rows;
    phase.relayed.push_back(builder.stream({move}, 48, 0, engines));
  }

  if (spread == Spread::Relay) {
    builder.send(0, 0, 0, {1});
    builder.send(1, 0, 1, {2});
    builder.send(2, 0, 2, {3, 4});
  } else if (spread == Spread::Broadcast) {
    builder.collective(0, CollectiveKind::Broadcast, 0, {0, 2, 3, 4}, 0);
  } else {
    for (Id lane : phase.relayed)
      builder.send(0, lane, 0, {engines[lane]});
    builder.collective(1, CollectiveKind::AllGather, 0, engines);
  }
  if (spread != Spread::Relay)
    builder.plan.slotBytes[1] = 0;
  return builder.plan;
}

} // namespace reshard::test
