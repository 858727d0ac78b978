#include "dialect/import/frameworks/Engine.h"

namespace reshard::importer {
namespace {

constexpr int64_t vocabMultiple = 64;

/// The rank's query heads, then its keys, then its values. With more ranks than
/// KV heads, several hold the same whole head.
Shard stackedQkv(const Model &model, const Param &param, Cut cut) {
  Attention heads =
      param.inVisionTower() ? model.visionAttention : model.attention;
  checkHeads(heads, cut);
  auto [q, k, v] = model.projections(param);
  int64_t count = std::min(cut.count, heads.kvHeads);
  int64_t index = cut.index * count / cut.count;
  return Shard::join(Rows, {q.chunk(Rows, cut.count, cut.index),
                            k.chunk(Rows, count, index),
                            v.chunk(Rows, count, index)});
}

Cut cutOf(const Worker &worker, const Param &param) {
  if (param.inVisionTower())
    return worker.vision;
  if (param.block == Block::Attention)
    return worker.attention;
  return param.block == Block::Shared ? worker.shared : worker.mlp;
}

} // namespace

Engine::Engine(const Job &job, EngineNames names)
    : job(job), model(job.model), names(std::move(names)),
      quantization(quantizationOf(job)), scaleOf(model.tensors.size(), noId) {
  if (!quantization)
    return;
  validate(quantization->encoding);
  for (const Param &param : model.params) {
    if (!param.isProjection())
      continue;
    const Tensor &weight = model.tensors[param.tensor];
    Encoding encoding = quantization->encoding;
    if (param.transposed)
      std::swap(encoding.blockRows, encoding.blockCols);
    scaleOf[param.tensor] = job.builder.addTensor(scalesFor(
        weight.name + quantization->suffix, param.tensor, weight, encoding));
  }
}

bool Engine::cutsBetweenBlocks(Block block, Cut cut) const {
  const Param *down = model.find(block, Part::Down);
  if (!quantization || !down)
    return true;
  int64_t width = model.view(*down).size(Cols);
  const Encoding &encoding = quantization->encoding;
  return std::ranges::all_of(
      std::array{encoding.blockRows, encoding.blockCols}, [&](int64_t edge) {
        return edge == wholeEdge || width % (cut.count * edge) == 0;
      });
}

void Engine::place(const Worker &worker) const {
  checkHeads(model.attention, worker.attention);
  for (const Param &param : model.params) {
    std::optional<Local> local =
        holds(worker, param) ? localOf(worker, param) : std::nullopt;
    if (!local)
      continue;
    PipelineStage stage{worker.ranks};
    if (param.inDecoderLayer())
      stage.layers = worker.layers;
    if (scaleOf[param.tensor] != noId) {
      local->dtype = quantization->encoding.element;
      job.builder.place(stage, param.tensor, scalesOf(param, *local));
    }
    job.builder.place(stage, param.tensor, *local);
  }
}

bool Engine::holds(const Worker &worker, const Param &param) const {
  if (param.inVisionTower())
    return worker.hasTower;
  switch (param.part) {
  case Part::Embedding:
    return worker.hasEmbedding;
  case Part::Positions:
    return worker.hasPositions;
  case Part::FinalNorm:
    return worker.hasFinalNorm;
  case Part::Head:
    return worker.hasHead && !(model.isTied() && worker.sharesHead);
  case Part::ValueHead:
    return worker.hasHead;
  default:
    return true;
  }
}

Local Engine::named(const Param &param, const std::string &module,
                    Shard shard) const {
  std::string prefix = param.inVisionTower() ? "" : names.decoderPrefix;
  return job.local(param, prefix + module + '.' + param.leaf, std::move(shard));
}

std::optional<Local> Engine::localOf(const Worker &worker,
                                     const Param &param) const {
  Cut cut = cutOf(worker, param);
  if (param.block == Block::Experts && param.part != Part::Gate)
    return experts(worker, param);
  if (param.block == Block::Vision && param.parallelAxis() &&
      (param.part == Part::Up || param.part == Part::Down))
    return visionMlp(worker, param);
  switch (param.part) {
  case Part::K:
  case Part::V:
  case Part::Gate:
  case Part::QDown:
    return std::nullopt;
  case Part::Embedding:
  case Part::Head:
    return vocabulary(worker, param);
  case Part::Q:
    return named(param, renamed(param, "qkv_proj"),
                 stackedQkv(model, param, cut));
  case Part::Qkv:
    return named(param,
                 param.inVisionTower() ? renamed(param, names.visionQkv)
                                       : param.module,
                 stackedQkv(model, param, cut));
  case Part::Up:
    if (model.sibling(param, Part::Gate))
      return named(param, renamed(param, "gate_up_proj"),
                   gateAndUp(model, param, cut));
    break;
  case Part::KvDown:
    if (const Param *q = model.sibling(param, Part::QDown))
      return named(param, renamed(param, names.fusedLatents),
                   Shard::join(Rows, {model.view(*q), model.view(param)}));
    break;
  default:
    break;
  }
  return named(param, param.module, evenPart(model, param, cut));
}

Local Engine::vocabulary(const Worker &worker, const Param &param) const {
  Cut cut = param.part == Part::Head ? worker.head : worker.embedding;
  int64_t rows = roundUp(model.vocab, vocabMultiple);
  cut.mustDivide(rows, "rows of the padded vocabulary");
  Local local =
      named(param, param.module,
            model.view(param).pad(rows).chunk(Rows, cut.count, cut.index));
  if (param.part == Part::Embedding && model.isTied() && worker.hasHead &&
      worker.sharesHead)
    local.aliases = {names.decoderPrefix + "lm_head.weight"};
  return local;
}

Local Engine::visionMlp(const Worker &worker, const Param &param) const {
  auto part = [&](const Param &linear) {
    Axis axis = linear.part == Part::Down ? Cols : Rows;
    Shard whole = model.view(linear);
    int64_t width = roundUp(whole.size(axis), worker.visionMultiple);
    worker.vision.mustDivide(width, "hidden units of the vision tower's MLP");
    return whole.pad(width, axis)
        .chunk(axis, worker.vision.count, worker.vision.index);
  };
  if (param.part == Part::Down)
    return named(param, param.module, part(param));
  return named(param, renamed(param, "gate_up_proj"),
               Shard::join(Rows, {part(*model.sibling(param, Part::Gate)),
                                  part(param)}));
}

Local Engine::experts(const Worker &worker, const Param &param) const {
  bool isUp = param.part == Part::Up;
  Shard shard = isUp ? gateAndUp(model, param, worker.expertWidth)
                     : evenPart(model, param, worker.expertWidth);
  std::vector<Shard> own;
  own.reserve(worker.experts.size());
  for (Range run : worker.experts)
    own.push_back(shard.slice(Stack, run));
  job.builder.countWork(std::ssize(own));
  Local local = job.local(param, "", Shard::join(Stack, own));
  local.stacked = true;
  for (const std::string &infix : names.expertInfixes)
    local.aliases.push_back(
        param.module.substr(0, param.module.find(expertPlaceholder)) + infix +
        (isUp ? "w13_weight" : "w2_weight"));
  local.name = local.aliases.front();
  local.aliases.erase(local.aliases.begin());
  return local;
}

Local Engine::scalesOf(const Param &param, const Local &weight) const {
  bool canBeWhole = job.spec.name() == "sglang" && model.experts != 0 &&
                    (param.block == Block::Mlp || param.block == Block::Shared);
  const Encoding &encoding = quantization->encoding;
  std::optional<Shard> blocks =
      weight.shard.blocks(job.builder.tensors(), scaleOf);
  if (!blocks)
    throw BadSize("tp", "with tp=", job.spec.size("tp"), ", ", weight.name,
                  " is cut or fused inside a block of ", encoding.blockRows,
                  " x ", encoding.blockCols,
                  ", which quant=", job.spec.text("quant"), " cannot hold",
                  weight.stacked ? " (ep cuts experts less)" : "",
                  canBeWhole ? " (dense_tp=1 leaves it whole)" : "");
  Local scales = weight;
  scales.shard = *blocks;
  scales.dtype = encoding.scale == ScaleType::E8M0 ? DType::U8 : DType::F32;
  scales.name += quantization->suffix;
  for (std::string &alias : scales.aliases)
    alias += quantization->suffix;
  return scales;
}

} // namespace reshard::importer
