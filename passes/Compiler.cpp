#include "passes/Compiler.h"

#include "dialect/LayoutsIR.h"
#include "dialect/Progress.h"
#include "passes/Export.h"
#include "passes/Passes.h"
#include "runtime/plan/Error.h"
#include "runtime/plan/Validate.h"

#include "mlir/IR/BuiltinOps.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassManager.h"

using namespace mlir;

namespace reshard {
namespace {

template <typename Enum>
ArrayAttr wordsOf(MLIRContext *context, const std::vector<Enum> &values) {
  SmallVector<StringRef> words;
  for (Enum value : values)
    words.push_back(keywordOf(value));
  return words.empty() ? nullptr : Builder(context).getStrArrayAttr(words);
}

/// One module, and the context that owns it.
class Compilation {
public:
  Compilation(const CompileInput &input, const CompileOptions &options)
      : context(MLIRContext::Threading::DISABLED) {
    context.loadDialect<ir::ReshardDialect>();
    context.printOpOnDiagnostic(false);
    context.getDiagEngine().registerHandler(
        [&](Diagnostic &diagnostic) { record(diagnostic); });
    std::visit([&](const auto &source) { load(source); }, input);
    apply(options);
  }

  std::string print(bool withLocations) {
    std::string text;
    llvm::raw_string_ostream out(text);
    transition->print(
        out, OpPrintingFlags().useLocalScope().enableDebugInfo(withLocations));
    return text + "\n";
  }

  Plan lower() {
    PassManager manager(&context);
    // The input has been verified, and the checker will see the result.
    manager.enableVerifier(false);
    ir::buildPipeline(manager);
    if (failed(manager.run(*module)))
      refuse(problem);
    return ir::exportPlan(transition);
  }

  void check(const Plan &plan) {
    if (failed(ir::reportFindings(transition, plan)))
      refuse(problem);
  }

private:
  void record(Diagnostic &diagnostic) {
    if (!problem.empty() ||
        diagnostic.getSeverity() != DiagnosticSeverity::Error)
      return;
    if (auto place = dyn_cast<FileLineColLoc>(diagnostic.getLocation()))
      problem = concat(place.getFilename().str(), ":", place.getLine(), ":",
                       place.getColumn(), ": ");
    problem += diagnostic.str();
  }

  void load(const Layouts &layouts) {
    validate(layouts);
    module = ModuleOp::create(
        NameLoc::get(StringAttr::get(&context, layouts.model)));
    OpBuilder builder = OpBuilder::atBlockEnd(module->getBody());
    transition = ir::buildTransition(builder, module->getLoc(), layouts);
  }

  void load(const SourceIR &source) {
    module =
        parseSourceString<ModuleOp>(source.text, &context, source.fileName);
    if (!module)
      refuse(problem);
    auto transitions = module->getOps<ir::TransitionOp>();
    if (!llvm::hasSingleElement(transitions))
      refuse(source.fileName, " must hold exactly one reshard.transition");
    transition = *transitions.begin();
    ir::upgrade(transition);
  }

  /// An option that a pass already run has read must not be lost, or half
  /// obeyed.
  template <typename Value>
  bool isSet(const Value &option, const char *flag, Stage reader) {
    if (option && ir::progressOf(transition) >= reader)
      refuse(flag, " comes too late for IR that is after ",
             keywordOf(ir::progressOf(transition)), "; give it before ",
             keywordOf(reader));
    return static_cast<bool>(option);
  }

  template <typename Value>
  bool changes(const std::optional<Value> &option, Value present,
               const char *flag, Stage reader) {
    return option && isSet(*option != present, flag, reader);
  }

  void chooseEngines(std::vector<int32_t> replicas) {
    transition.removeReplicasAttr();
    size_t all = transition.servedRanks().size();
    makeSet(replicas);
    transition.setReplicas(ArrayRef(replicas));
    if (transition.servedRanks().size() == all)
      transition.removeReplicasAttr();
  }

  void apply(const CompileOptions &options) {
    if (changes(options.staging, transition.getStaging(), "--staging",
                Stage::Schedule))
      transition.setStaging(options.staging);
    if (isSet(options.replicas, "--replicas", Stage::Intersect))
      chooseEngines(*options.replicas);
    if (changes(options.mode, transition.mode(), "--background or --delta",
                Stage::ChooseSources)) {
      transition.setBackground(options.mode == SyncMode::Background);
      transition.setDelta(options.mode == SyncMode::Delta);
    }
    if (options.cluster)
      ir::setCluster(transition, *options.cluster);
    if (isSet(options.gather, "--strategy", Stage::ChooseSources))
      transition.setGather(*options.gather);
    if (isSet(options.disabled, "--disable", Stage::ChooseSources))
      transition.setDisabledAttr(wordsOf(&context, *options.disabled));
    if (isSet(options.offload || options.autoOffload, "--offload",
              Stage::PlanMemory)) {
      transition.setAutoOffload(options.autoOffload);
      transition.setOffloadedAttr(
          options.autoOffload ? nullptr : wordsOf(&context, *options.offload));
    }
    if (changes(options.rolloutMemory, transition.getRolloutMemory(),
                "--rollout-memory", Stage::Schedule))
      transition.setRolloutMemory(options.rolloutMemory);
    if (options.kvCache)
      transition.setKvCache(options.kvCache);
    if (options.reserve)
      transition.setReserve(options.reserve);
    if (options.device)
      transition.setDevice(StringRef(keywordOf(*options.device)));
    if (options.deviceMemory)
      transition.setDeviceMemory(options.deviceMemory);
    if (options.hostMemory)
      transition.setHostMemory(options.hostMemory);
    if (options.trainState)
      for (auto state :
           llvm::make_early_inc_range(transition.getOps<ir::StateOp>()))
        if (!llvm::is_contained(*options.trainState, state.getKind()))
          state.erase();
  }

  MLIRContext context;
  OwningOpRef<ModuleOp> module;
  ir::TransitionOp transition;
  /// The first error that MLIR reported.
  std::string problem;
};

} // namespace

CompileOptions optionsOf(const Plan &plan) {
  const MemoryPlan &memory = plan.memory;
  CompileOptions options{.staging = plan.stagingLimit,
                         .offload = std::vector<StateKind>(),
                         .rolloutMemory = memory.rollout,
                         .kvCache = memory.kvCache,
                         .reserve = memory.reserve,
                         .device = memory.device,
                         .deviceMemory = memory.deviceLimit,
                         .hostMemory = memory.hostLimit,
                         .mode = plan.mode};
  if (plan.cluster.chosen)
    options.cluster = plan.cluster;
  for (Action action : memory.exit)
    if (action.kind != ActionKind::Sleep)
      options.offload->push_back(action.state);
  options.autoOffload = std::ranges::any_of(memory.enter, &Action::stays);
  return options;
}

std::string emitIR(const CompileInput &input, const CompileOptions &options,
                   bool withLocations) {
  return Compilation(input, options).print(withLocations);
}

Plan compileUnchecked(const CompileInput &input,
                      const CompileOptions &options) {
  return Compilation(input, options).lower();
}

Plan compile(const CompileInput &input, const CompileOptions &options) {
  Compilation compilation(input, options);
  Plan plan = compilation.lower();
  compilation.check(plan);
  return plan;
}

} // namespace reshard
