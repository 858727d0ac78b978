#include "passes/Passes.h"

#include "passes/Stages.h"
#include "passes/support/Routing.h"
#include "passes/support/Strategy.h"
#include "passes/support/Topology.h"

using namespace mlir;

namespace reshard::ir {

#define GEN_PASS_DEF_CHOOSESOURCES
#include "passes/Passes.h.inc"

namespace {

/// How the targets of the moves between two sets of ranks are served.
struct Supply {
  int64_t bytes = 0;
  /// Targets that hold the source themselves.
  RanksAttr local;
  /// Targets served by a holder on their own host.
  SmallVector<std::pair<Rank, RanksAttr>> near;
  /// Targets on other hosts, each with the holders that share serving them.
  SmallVector<std::pair<RanksAttr, RanksAttr>> far;
};

class SourceChooser {
public:
  explicit SourceChooser(TransitionOp transition)
      : transition(transition), cluster(transition.cluster()),
        balances(transition.enables(Optimization::Balance)),
        pipelined(transition.isPipelined()),
        sentNearby(transition.getWorldSize()) {
    int64_t roles = 0;
    for (MeshOp mesh : transition.getOps<MeshOp>())
      roles += std::ssize(mesh.getRanks());
    colocated = roles > transition.getWorldSize();
  }

  void run() {
    SmallVector<MoveOp> moves = unroutedMoves(transition);
    for (MoveOp move : moves)
      supplyOf(move).bytes += move.bytes();
    for (auto &[sets, supply] : supplies)
      solve(sets.first, sets.second, supply);
    for (MoveOp move : moves)
      apply(supplyOf(move), move);
    leveller.run([](MoveOp part, Rank rank, RanksAttr) { part.setFrom(rank); });
  }

private:
  Supply &supplyOf(MoveOp move) {
    return supplies[{move.sourceOp().holders(), move.getToAttr()}];
  }

  RanksAttr attrOf(ArrayRef<Rank> ranks) {
    return ranks.empty() ? nullptr
                         : RanksAttr::get(transition.getContext(), ranks);
  }

  void solve(RanksAttr holdersAttr, RanksAttr to, Supply &supply) {
    Ranks holders = holdersAttr.getValue();
    // A lone holder serves everyone, itself included, with one stream.
    if (holders.size() == 1) {
      if (holdersAttr == to)
        supply.local = to;
      else
        supply.far.emplace_back(holdersAttr, to);
      return;
    }
    SmallVector<Rank> local;
    SmallVector<Rank> near;
    SmallVector<Rank> far;
    for (Rank rank : to.getValue()) {
      if (contains(holders, rank))
        local.push_back(rank);
      else if (balances && !onHostOf(cluster, holders, rank).empty())
        near.push_back(rank);
      else
        far.push_back(rank);
    }
    if (pipelined && balances && !far.empty() &&
        servesFromHomes(holders, to.getValue())) {
      divideAmongHomes(holders, to.getValue(), far, supply);
      for (SmallVector<Rank> *ranks : {&local, &near})
        llvm::erase_if(*ranks, [&](Rank rank) {
          return onHostOf(cluster, holders, rank).size() == 1;
        });
    } else if (transition.enables(Optimization::Relay) &&
               (local.size() + near.size()) * 8 <= to.getValue().size()) {
      // Serving a few targets apart would give each source its own group to
      // spread over, and every group costs a communicator.
      supply.far.emplace_back(holdersAttr, to);
      return;
    } else if (!far.empty()) {
      supply.far.emplace_back(holdersAttr, attrOf(far));
    }
    supply.local = attrOf(local);
    // In a pipeline, one pair of ranks gets only a part of the local link.
    if (pipelined) {
      for (Ranks targets : splitByHost(cluster, near)) {
        Ranks home = onHostOf(cluster, holders, targets.front());
        supply.far.emplace_back(attrOf({home.data(), home.size()}),
                                attrOf({targets.data(), targets.size()}));
      }
      return;
    }

    std::map<Rank, SmallVector<Rank>> served;
    for (Rank rank : near) {
      Rank holder = std::ranges::min(onHostOf(cluster, holders, rank), {},
                                     [&](Rank r) { return sentNearby[r]; });
      sentNearby[holder] += supply.bytes;
      served[holder].push_back(rank);
    }
    for (auto &[holder, ranks] : served)
      supply.near.emplace_back(holder, attrOf(ranks));
  }

  /// A home is a host with both holders and targets. Where the two sides only
  /// meet on one host, that would be left with all the work.
  bool servesFromHomes(Ranks holders, Ranks to) const {
    auto atHome = std::ranges::count_if(holders, [&](Rank holder) {
      return !onHostOf(cluster, to, holder).empty();
    });
    return colocated ? atHome > 0 : 2 * atHome > std::ssize(holders);
  }

  /// Each home serves a share of the other hosts, so that copies of the trainer
  /// work side by side. A home's only holder serves it with the same stream.
  void divideAmongHomes(Ranks holders, Ranks to, Ranks far, Supply &supply) {
    std::vector<Ranks> homes = splitByHost(cluster, holders);
    std::erase_if(homes, [&](Ranks home) {
      return onHostOf(cluster, to, home.front()).empty();
    });
    std::vector<Ranks> others = splitByHost(cluster, far);
    // Homes take turns, if there are more of them than other hosts.
    size_t turn = others.size() < homes.size() ? turns++ : 0;
    for (size_t index = 0; index < homes.size(); ++index) {
      Ranks home = homes[(index + turn) % homes.size()];
      std::vector<Rank> ranks;
      if (home.size() == 1)
        llvm::append_range(ranks, onHostOf(cluster, to, home.front()));
      for (size_t i = index * others.size() / homes.size();
           i < (index + 1) * others.size() / homes.size(); ++i)
        llvm::append_range(ranks, others[i]);
      makeSet(ranks);
      if (!ranks.empty())
        supply.far.emplace_back(attrOf({home.data(), home.size()}),
                                attrOf(ranks));
    }
  }

  void apply(const Supply &supply, MoveOp move) {
    size_t left =
        (supply.local ? 1 : 0) + supply.near.size() + supply.far.size();
    auto partFor = [&](RanksAttr to) {
      MoveOp part = --left == 0 ? move : cloneMove(move);
      part.setToAttr(to);
      return part;
    };
    if (supply.local)
      partFor(supply.local).setLocal(true);
    for (auto [holder, to] : supply.near)
      partFor(to).setFrom(holder);
    for (auto [holders, to] : supply.far)
      if (holders == to && to.getValue().size() == 1)
        partFor(to).setLocal(true);
      else if (balances && holders.getValue().size() > 1)
        leveller.add(partFor(to), holders);
      else
        partFor(to).setFrom(holders.getValue().front());
  }

  TransitionOp transition;
  Cluster cluster;
  bool balances;
  bool pipelined;
  bool colocated = false;
  size_t turns = 0;
  llvm::MapVector<std::pair<RanksAttr, RanksAttr>, Supply> supplies;
  std::vector<int64_t> sentNearby;
  MoveLeveller leveller;
};

} // namespace

void chooseSources(TransitionOp transition) {
  if (transition.getGather())
    routeAsGather(transition);
  else
    SourceChooser(transition).run();
}

namespace {

struct ChooseSources : impl::ChooseSourcesBase<ChooseSources> {
  void runOnOperation() override {
    auto lower = [](TransitionOp transition) {
      chooseStrategy(transition);
      chooseSources(transition);
    };
    if (failed(runStage(getOperation(), Stage::ChooseSources, lower)))
      signalPassFailure();
  }
};

} // namespace
} // namespace reshard::ir
