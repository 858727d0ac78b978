// `reshard compile`.

#include "runtime/plan/Files.h"
#include "runtime/plan/PlanFile.h"
#include "tools/compiler/Commands.h"
#include "tools/compiler/ModelFlags.h"

namespace reshard::cli {
namespace {

ModelFlags flags(compileCommand());
TextFlag rollout(compileCommand(), "rollout", "layout",
                 "The engine's layout, as vllm:tp=2,replicas=4");
TextFlag emit(compileCommand(), "emit", "plan|mlir",
              "Write the plan (the default), or the IR before any pass");
TextFlag output(compileCommand(), "o", "file", "Where to write, or -");

CompileInput readInput() {
  const std::string &path = flags.modelPath();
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

} // namespace

llvm::cl::SubCommand &compileCommand() {
  static llvm::cl::SubCommand command(
      "compile",
      "MODEL is a config.json, its folder, a hub id or an .mlir file");
  return command;
}

void runCompile() {
  constexpr std::string_view kinds[] = {"plan", "mlir"};
  bool emitsIR = emit.choice(kinds) == 1;
  if (!emitsIR && !output.given())
    throw UsageError("-o is missing; say where to write the plan");
  output.protect(flags.modelPath());
  output.protect(flags.modelPath() + "/config.json");

  CompileOptions options = flags.options();
  CompileInput input = readInput();
  writeFileAtomically(output.given() ? output.getValue() : standardStream,
                      emitsIR ? emitIR(input, options)
                              : serializePlan(compile(input, options)));
}

} // namespace reshard::cli
