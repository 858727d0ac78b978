#include "passes/Export.h"

#include "dialect/LayoutsIR.h"
#include "passes/support/Relayed.h"

#include "runtime/plan/Error.h"
#include "runtime/plan/Validate.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace reshard::ir {
namespace {

Action actionOf(Operation &op) {
  return llvm::TypeSwitch<Operation &, Action>(op)
      .Case([](OffloadOp op) {
        return Action{ActionKind::Offload, op.getKind(),
                      op.getStays().value_or(0)};
      })
      .Case([](ReleaseOp op) {
        return Action{ActionKind::Release, op.getKind()};
      })
      .Case(
          [](ReloadOp op) { return Action{ActionKind::Reload, op.getKind()}; })
      .Case([](RebuildOp op) {
        return Action{ActionKind::Rebuild, op.getKind()};
      })
      .Case([](WakeWeightsOp) { return Action{ActionKind::WakeWeights}; })
      .Case([](WakeCacheOp) { return Action{ActionKind::WakeCache}; })
      .Case([](SleepOp) { return Action{ActionKind::Sleep}; })
      .Case([](TransferWeightsOp op) {
        return Action{op.getOffloading() ? ActionKind::TransferAndOffload
                                         : ActionKind::Transfer};
      })
      .Default([](Operation &other) -> Action {
        refuse(other.getName().getStringRef().str(), " is not an action");
      });
}

template <typename SequenceOp>
std::vector<Action> actionsOf(TransitionOp transition) {
  std::vector<Action> actions;
  for (SequenceOp sequence : transition.getOps<SequenceOp>())
    for (Operation &op : *sequence.getBody())
      actions.push_back(actionOf(op));
  return actions;
}

class Exporter {
public:
  explicit Exporter(TransitionOp transition)
      : transition(transition), reader(transition),
        reach(transition.getWorldSize()) {}

  Plan run() {
    Plan plan;
    for (PhaseOp phase : transition.getOps<PhaseOp>())
      plan.phases.push_back(read(phase));
    plan.cluster = transition.cluster();
    plan.memory = {
        transition.getRolloutMemory(), transition.getKvCache(),
        transition.getReserve(),       transition.getDeviceMemory(),
        transition.getHostMemory(),    actionsOf<EnterOp>(transition),
        actionsOf<ExitOp>(transition)};
    if (transition.getDevice())
      plan.memory.device = fromKeyword<TargetDevice>(*transition.getDevice());
    plan.stagingLimit = transition.getStaging();
    plan.mode = transition.mode();
    for (HostBufferOp buffer : transition.getOps<HostBufferOp>())
      plan.hostBuffers.push_back({reader.intern(buffer.getRanksAttr()),
                                  buffer.getImage(), buffer.getSpare()});

    for (auto [ranks, end] : sharedReach)
      for (Rank rank : ranks.getValue())
        extend(rank, end);
    plan.slotBytes = std::move(reach);
    plan.groups = std::move(groups);
    plan.layouts = std::move(reader.layouts);
    validate(plan);
    for (Phase &phase : plan.phases)
      phase.relayed = relayedStreams(plan, phase);
    return plan;
  }

private:
  /// Out-of-range ranks and offsets are left for validation to name.
  void extend(Rank rank, int64_t end) {
    if (rank >= 0 && rank < std::ssize(reach))
      reach[rank] = std::max(reach[rank], roundUp(end, streamAlignment));
  }

  Places place(RanksAttr ranks, ArrayRef<int64_t> offsets, int64_t bytes) {
    auto end = [&](int64_t offset) {
      return std::clamp<int64_t>(offset, 0, maxBytes) + bytes;
    };
    if (offsets.size() == 1)
      sharedReach[ranks] = std::max(sharedReach[ranks], end(offsets[0]));
    else
      for (auto [rank, offset] : llvm::zip(ranks.getValue(), offsets))
        extend(rank, end(offset));
    return {reader.intern(ranks), offsets.vec()};
  }

  template <typename Op>
  Collective collective(CollectiveKind kind, Op op, Rank root, int64_t lanes) {
    Places area = place(op.getRanksAttr(), op.getOffset(),
                        std::min(op.getBytes(), maxBytes / lanes) * lanes);
    auto [entry, isNew] = groupIds.try_emplace(area.ranks, std::ssize(groups));
    if (isNew)
      groups.push_back(area.ranks);
    return {kind, entry->second, root, op.getOffset(), op.getBytes()};
  }

  Stream read(StreamOp op) {
    Stream stream{.window = *op.getWindow()};
    for (Value value : op.getMoves()) {
      auto move = value.getDefiningOp<MoveOp>();
      stream.moves.push_back({reader.idOf(move.getSource()),
                              reader.idOf(move.getTarget()), move.getBox(),
                              move.getWire()});
    }
    return stream;
  }

  Step read(StepOp op, const Phase &phase) {
    Step step;
    for (Operation &transfer : *op.getBody()) {
      if (auto send = dyn_cast<SendOp>(transfer)) {
        Id stream = streamIds.at(send.getStream());
        int64_t window = phase.streams[stream].window;
        extend(send.getFrom(), send.getOffset() + window);
        step.sends.push_back(
            {stream, send.getFrom(), send.getOffset(),
             place(send.getRanksAttr(), send.getOffsets(), window)});
      } else if (auto forward = dyn_cast<ForwardOp>(transfer)) {
        extend(forward.getFrom(), forward.getOffset() + forward.getBytes());
        step.forwards.push_back(
            {forward.getFrom(), forward.getOffset(), forward.getBytes(),
             place(forward.getRanksAttr(), forward.getOffsets(),
                   forward.getBytes())});
      } else if (auto broadcast = dyn_cast<BroadcastOp>(transfer)) {
        step.collectives.push_back(collective(
            CollectiveKind::Broadcast, broadcast, broadcast.getRoot(), 1));
      } else if (auto gather = dyn_cast<AllGatherOp>(transfer)) {
        step.collectives.push_back(collective(CollectiveKind::AllGather, gather,
                                              0,
                                              std::ssize(gather.getRanks())));
      }
    }
    return step;
  }

  template <typename Op>
  void readCopy(Op op, Phase &phase, Places Stream::*end) {
    Stream &stream = phase.streams[streamIds.at(op.getStream())];
    stream.*end =
        phase.background
            ? Places{reader.intern(op.getRanksAttr()), op.getOffsets().vec()}
            : place(op.getRanksAttr(), op.getOffsets(), stream.window);
  }

  Phase read(PhaseOp op) {
    Phase phase{.rounds = *op.getRounds(),
                .waits = op.getWaits(),
                .pipelined = op.getPipelined(),
                .background = op.getBackground()};
    for (Value piece : op.getMeasures())
      phase.measures.push_back(reader.idOf(piece));
    for (Operation &child : *op.getBody()) {
      if (auto stream = dyn_cast<StreamOp>(child)) {
        streamIds[stream] = std::ssize(phase.streams);
        phase.streams.push_back(read(stream));
      } else if (auto pack = dyn_cast<PackOp>(child)) {
        readCopy(pack, phase, &Stream::pack);
      } else if (auto step = dyn_cast<StepOp>(child)) {
        phase.steps.push_back(read(step, phase));
      } else if (auto unpack = dyn_cast<UnpackOp>(child)) {
        readCopy(unpack, phase, &Stream::unpack);
      }
    }
    return phase;
  }

  TransitionOp transition;
  LayoutsReader reader;
  DenseMap<Value, Id> streamIds;
  DenseMap<Id, Id> groupIds;
  std::vector<Id> groups;
  /// How far into its slot each rank, or each rank of a set, reaches.
  std::vector<int64_t> reach;
  DenseMap<RanksAttr, int64_t> sharedReach;
};

} // namespace

Plan exportPlan(TransitionOp transition) { return Exporter(transition).run(); }

} // namespace reshard::ir
