// vLLM, as its weights lie before any post-load processing.

#include "dialect/import/frameworks/Engine.h"

namespace reshard::importer {
namespace {

/// The remainder goes to the stages just before the last.
Range stageLayers(const Job &job, Cut pp) {
  if (auto stated = statedLayers(job, pp.count))
    return (*stated)[pp.index];
  checkStages(job.model, pp);
  int64_t layers = job.model.layers;
  int64_t extra = layers % pp.count;
  auto start = [&](int64_t stage) {
    return stage * (layers / pp.count) +
           std::clamp<int64_t>(stage - (pp.count - 1 - extra), 0, extra);
  };
  return {start(pp.index), start(pp.index + 1)};
}

/// The remainder goes to the first ranks.
std::vector<Range> rankExperts(int64_t experts, Cut ep, bool roundRobin) {
  if (roundRobin) {
    std::vector<Range> own;
    for (int64_t expert = ep.index; expert < experts; expert += ep.count)
      own.push_back({expert, expert + 1});
    return own;
  }
  auto start = [&](int64_t rank) {
    return rank * (experts / ep.count) + std::min(rank, experts % ep.count);
  };
  return {{start(ep.index), start(ep.index + 1)}};
}

/// Several model classes build their ends on stages that never use them, or did
/// in some release. Binding lets an engine lack those.
void assignEnds(const Job &job, Cut pp, Worker &worker) {
  const Model &model = job.model;
  bool last = pp.index == pp.count - 1;
  bool built = job.spec.choice("ends", {"built", "used"}) == "built";
  bool everywhere = built && (model.type == "qwen3_moe" ||
                              model.type == "mixtral" || model.type == "gpt2");
  worker.hasTower = built || pp.index == 0;
  worker.hasEmbedding = everywhere || pp.index == 0 || (last && model.isTied());
  worker.hasPositions = everywhere || pp.index == 0;
  worker.hasFinalNorm = worker.hasHead = everywhere || last;
}

Worker workerOf(const Job &job, const Holders &holders) {
  const Model &model = job.model;
  Cut tp = holders.cuts[0], pp = holders.cuts[1], dp = holders.cuts[2];
  bool roundRobin = job.spec.choice("expert_placement",
                                    {"linear", "round_robin"}) == "round_robin";
  Worker worker{holders.ranks, stageLayers(job, pp), {Range{0, model.experts}}};
  worker.attention = worker.mlp = worker.shared = worker.embedding =
      worker.head = worker.vision = tp;
  assignEnds(job, pp, worker);

  Cut all{"tp", tp.count * dp.count, dp.index * tp.count + tp.index,
          dp.count == 1 ? "tp" : "tp x dp"};
  int64_t ep = job.spec.size("ep");
  if (ep == 1) {
    worker.expertWidth = all;
    return worker;
  }
  if (ep != all.count)
    throw BadSize("ep", "ep=", ep, " is neither 1 nor tp x dp=", all.count);
  if (ep > model.experts)
    throw BadSize("ep", "ep=", ep, " is more than the ", model.experts,
                  " experts");
  worker.experts = rankExperts(model.experts, all, roundRobin);
  // The mixture then runs sequence-parallel, with whole shared experts.
  if (tp.count > 1 && dp.count > 1)
    worker.shared = {};
  return worker;
}

} // namespace

Mesh placeVllm(const Job &job) {
  Mesh mesh = arrange(job.spec, {"tp", "pp", "dp"}, job.firstRank);
  checkHasExperts(job, "ep");
  EngineNames names{job.model.type == "qwen2_5_vl" ? "language_model." : "",
                    "fused_qkv_a_proj",
                    "qkv",
                    {"routed_experts.", ""}};
  if (job.spec.choice("experts", {"routed", "flat"}) == "flat")
    std::ranges::reverse(names.expertInfixes);
  Engine engine(job, names);
  // Data-parallel ranks differ only in their experts.
  for (const Holders &holders :
       groupBy(mesh, {"tp", "pp", job.model.experts != 0 ? "dp" : ""}))
    engine.place(workerOf(job, holders));
  return mesh;
}

} // namespace reshard::importer
