// SGLang, where data-parallel attention and experts subdivide the tensor group.

#include "dialect/import/frameworks/Engine.h"

namespace reshard::importer {
namespace {

/// The remainder goes to the last stages.
Range stageLayers(int64_t layers, Cut pp) {
  int64_t plain = pp.count - layers % pp.count;
  auto start = [&](int64_t stage) {
    return stage * (layers / pp.count) + std::max<int64_t>(stage - plain, 0);
  };
  return {start(pp.index), start(pp.index + 1)};
}

/// The rank's place within one of the `key` groups that its tensor group forms.
Cut within(const Spec &spec, Cut tp, std::string_view key,
           std::string_view label) {
  int64_t groups = spec.size(key);
  Cut{key, groups}.mustDivide(tp.count, "tensor-parallel ranks");
  int64_t count = tp.count / groups;
  return {"tp", count, tp.index % count, groups == 1 ? "tp" : label};
}

void checkDataParallelAttention(const Job &job) {
  const Model &model = job.model;
  bool supported = model.type == "qwen3" || model.type == "qwen3_moe" ||
                   model.find(Block::Attention, Part::KvUp);
  int64_t dp = job.spec.size("dp");
  if (dp > 1 && !supported)
    refuse("dp=", dp, " means data-parallel attention, which SGLang lacks for ",
           model.type, "; write replicas=", dp, " for whole copies");
}

/// Several model classes build their head on stages that never use it.
void assignEnds(const Model &model, Cut pp, Worker &worker) {
  bool tiedLlama =
      model.isTied() && (model.type == "llama" || model.type == "mistral");
  if (pp.count > 1 && (tiedLlama || model.type == "gpt2"))
    throw BadSize("pp", "pp=", pp.count, " is not possible for ", model.type,
                  " with a tied head in SGLang");
  bool everywhere = model.type == "llama" || model.type == "mistral" ||
                    model.type == "qwen3_moe" || model.type == "mixtral";
  worker.hasEmbedding = worker.hasPositions = pp.index == 0;
  worker.hasFinalNorm = pp.index == pp.count - 1;
  worker.hasHead = everywhere || worker.hasFinalNorm;
  worker.sharesHead =
      pp.count == 1 && model.type != "qwen3_moe" && model.type != "mixtral";
}

Worker workerOf(const Job &job, const Holders &holders) {
  const Model &model = job.model;
  Cut tp = holders.cuts[0], pp = holders.cuts[1];
  checkStages(model, pp);
  Worker worker{holders.ranks, stageLayers(model.layers, pp)};
  worker.mlp = worker.shared = worker.head = worker.vision = tp;
  worker.attention = worker.embedding = within(job.spec, tp, "dp", "tp / dp");
  worker.expertWidth = within(job.spec, tp, "ep", "tp / ep");

  Cut ep{"ep", job.spec.size("ep"), tp.index / worker.expertWidth.count};
  ep.mustDivide(model.experts, "experts");
  worker.experts = chunkOf(model.experts, ep.count, ep.index);

  assignEnds(model, pp, worker);
  return worker;
}

} // namespace

Mesh placeSglang(const Job &job) {
  Mesh mesh = arrange(job.spec, {"tp", "pp"}, job.firstRank);
  checkHasExperts(job, "ep");
  checkDataParallelAttention(job);
  Engine engine(job, {"", "fused_qkv_a_proj_with_mqa", "qkv_proj"});
  for (const Holders &holders : groupBy(mesh, {"tp", "pp"}))
    engine.place(workerOf(job, holders));
  return mesh;
}

} // namespace reshard::importer
