// `reshard explain`.

#include "runtime/plan/Files.h"
#include "runtime/plan/PlanFile.h"
#include "tools/compiler/Commands.h"
#include "tools/compiler/Report.h"

namespace cl = llvm::cl;

namespace reshard::cli {
namespace {

cl::opt<std::string> planPath(cl::Positional, cl::Required, cl::desc("PLAN"),
                              cl::sub(explainCommand()),
                              cl::cat(flagCategory()));
cl::opt<bool> asJson("json", cl::desc("Print the figures as JSON"),
                     cl::sub(explainCommand()), cl::cat(flagCategory()));

} // namespace

cl::SubCommand &explainCommand() {
  static cl::SubCommand command(
      "explain", "Say whether a plan fits, how long it takes, and why");
  return command;
}

void runExplain() {
  Plan plan = loadPlan(planPath.getValue());
  Report report(plan);
  writeFileAtomically(standardStream,
                      asJson ? reportAsJson(report) : reportAsText(report));
}

} // namespace reshard::cli
