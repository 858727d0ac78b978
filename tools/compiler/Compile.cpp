// `reshard compile`.

#include "dialect/Quantities.h"
#include "passes/check/HostBuffers.h"
#include "passes/check/MemoryModel.h"
#include "runtime/plan/Files.h"
#include "runtime/plan/PlanFile.h"
#include "tools/compiler/Commands.h"
#include "tools/compiler/ModelFlags.h"

#include "llvm/ADT/StringExtras.h"

#include <map>
#include <set>

namespace reshard::cli {
namespace {

ModelFlags flags(compileCommand());
TextFlag rollout(compileCommand(), "rollout", "layout",
                 "The engine's layout, as vllm:tp=2,replicas=4");
TextFlag emit(compileCommand(), "emit", "plan|mlir",
              "Write the plan (the default), or the IR before any pass");
Switch locations(compileCommand(), "locations",
                 "With --emit mlir, say what each op was imported from");
TextFlag replicas(compileCommand(), "replicas", "all|list",
                  "The engines to serve, as 0,2; the others need not be alive");
TextFlag output(compileCommand(), "o", "file", "Where to write, or -");

std::optional<std::vector<int32_t>> readReplicas() {
  if (!replicas.given())
    return std::nullopt;
  std::vector<int32_t> engines;
  if (replicas.word() != "all")
    for (llvm::StringRef word :
         llvm::split(llvm::StringRef(replicas).rtrim(", "), ','))
      if (word.trim().getAsInteger(10, engines.emplace_back()))
        refuse("--replicas is '", replicas.getValue(),
               "'; expected all, or engine numbers such as 0,2");
  return engines;
}

/// A plan brings its own options, which flags override.
CompileInput readInput(CompileOptions &defaults) {
  const std::string &path = flags.modelPath();
  if (path.ends_with(".rplan") ||
      (path == standardStream && !flags.describesLayouts())) {
    if (flags.describesLayouts() || rollout.given())
      throw UsageError("a plan has its layouts already; leave out --train, "
                       "--rollout and --placement");
    Plan plan = loadPlan(path);
    defaults = optionsOf(plan);
    return std::move(plan.layouts);
  }
  if (path.ends_with(".mlir")) {
    if (flags.describesLayouts() || rollout.given())
      throw UsageError("an .mlir file has its layouts already; leave out "
                       "--train, --rollout and --placement");
    return SourceIR{readFile(path), path};
  }
  if (!rollout.given())
    throw UsageError("--rollout is missing; give a layout such as vllm:tp=2");
  return importLayouts(flags.request(rollout));
}

/// Only a stated limit is enforced, but a named cluster implies one.
void warnIfTooLarge(const Plan &plan) {
  const Cluster &cluster = plan.cluster;
  if (!cluster.chosen)
    return;
  MemoryPeaks peaks = MemoryModel(plan).peaks(plan.memory.enter);
  if (peaks.device.total() > cluster.deviceMemory)
    warn(concat("the plan does not fit ", cluster.name, ", which has ",
                formatBytes(cluster.deviceMemory), " a rank: ", describe(peaks),
                "; try --offload auto, or layouts over more ranks"));
  if (peaks.pinnedPerHost > cluster.hostMemory)
    warn(concat("the plan does not fit ", cluster.name, ", which has ",
                formatBytes(cluster.hostMemory), " a host: it pins ",
                formatBytes(peaks.pinnedPerHost),
                plan.mode == SyncMode::Blocking
                    ? "; offload less, or use more hosts"
                    : waysToPinLess(plan, cluster.hostMemory)));
}

/// The number of indices that any of the ranges has.
int64_t covered(const std::set<Range> &ranges) {
  int64_t count = 0, end = 0;
  for (Range range : ranges) {
    count += std::max<int64_t>(range.hi - std::max(range.lo, end), 0);
    end = std::max(end, range.hi);
  }
  return count;
}

/// A loader cuts what fits out of a larger tensor, and does not complain.
void warnIfPartlyTaken(const Layouts &layouts) {
  std::map<Id, std::array<std::set<Range>, numDims>> taken;
  for (const Piece &piece : layouts.pieces)
    if (layouts.bufferOf(piece).side == Side::Rollout)
      for (int dim : {Row, Col})
        taken[piece.tensor][dim].insert(piece.box[dim]);
  std::vector<std::string> parts;
  for (const auto &[id, ranges] : taken) {
    const Tensor &tensor = layouts.tensors[id];
    int64_t rows = covered(ranges[Row]), cols = covered(ranges[Col]);
    if (tensor.role == TensorRole::Weight &&
        (rows < tensor.rows() || cols < tensor.cols()))
      parts.push_back(concat(tensor.name, " (", rows, " x ", cols, " of ",
                             tensor.rows(), " x ", tensor.cols(), ')'));
  }
  if (!parts.empty())
    warn(
        concat("the engines take only a part of ", listOf(parts, "and"),
               "; unless the rest is padding, give them the trainer's config"));
}

std::string compileToBytes(const CompileInput &input,
                           const CompileOptions &options) {
  Plan plan = compile(input, options);
  warnIfTooLarge(plan);
  warnIfPartlyTaken(plan.layouts);
  return serializePlan(plan);
}

} // namespace

llvm::cl::SubCommand &compileCommand() {
  static llvm::cl::SubCommand command(
      "compile", "MODEL is a config.json, its folder, a hub id, an .mlir file "
                 "or an .rplan to compile again");
  return command;
}

void runCompile() {
  constexpr std::string_view kinds[] = {"plan", "mlir"};
  bool emitsIR = emit.choice(kinds) == 1;
  if (!emitsIR && !output.given())
    throw UsageError("-o is missing; say where to write the plan");
  output.protect(flags.modelPath());
  output.protect(flags.modelPath() + "/config.json");

  CompileOptions defaults;
  CompileInput input = readInput(defaults);
  CompileOptions options = flags.options(defaults);
  options.replicas = readReplicas();
  writeFileAtomically(output.given() ? output.getValue() : standardStream,
                      emitsIR ? emitIR(input, options, locations)
                              : compileToBytes(input, options));
}

} // namespace reshard::cli
