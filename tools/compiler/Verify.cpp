// `reshard verify`.

#include "passes/check/Checker.h"
#include "runtime/plan/Files.h"
#include "runtime/plan/PlanFile.h"
#include "tools/compiler/Commands.h"

#include <iostream>

namespace cl = llvm::cl;

namespace reshard::cli {
namespace {

Operand planPath(verifyCommand(), "PLAN");
Switch formatOnly(verifyCommand(), "format-only",
                  "Only check that the file is a whole plan");

} // namespace

cl::SubCommand &verifyCommand() {
  static cl::SubCommand command("verify", "Run the checker on a plan");
  return command;
}

void runVerify() {
  // Every rank of a job does this, and then decodes its own part.
  if (formatOnly && planPath == standardStream) {
    parsePlanFor(readFile(planPath.getValue()), /*rank=*/-1);
    return;
  }
  Plan plan = loadPlan(planPath.getValue());
  if (formatOnly)
    return;
  checkPlan(plan);
  std::cout << "ok: every rollout element is written once, from the right "
               "source, within the memory limits\n";
}

} // namespace reshard::cli
