// `reshard explain`.

#include "runtime/plan/Files.h"
#include "runtime/plan/PlanFile.h"
#include "tools/compiler/Commands.h"
#include "tools/compiler/Pictures.h"
#include "tools/compiler/Provenance.h"

namespace reshard::cli {
namespace {

Operand planPath(explainCommand(), "PLAN");
Switch asJson(explainCommand(), "json", "Print JSON");
TextFlag param(explainCommand(), "param", "name",
               "List where each piece of this rollout or checkpoint tensor "
               "comes from");
TextFlag rank(explainCommand(), "rank", "N",
              "List where each piece on this rank comes from");
TextFlag html(explainCommand(), "html", "file",
              "Write a page with the traffic, the timeline and the memory");
TextFlag trace(explainCommand(), "trace", "file",
               "Write the simulated rounds as a Chrome trace");

std::string answer(const Report &report) {
  if (!param.given() && !rank.given())
    return asJson ? printJson(reportAsJson(report)) : reportAsText(report);
  std::vector<Origin> origins = findOrigins(
      report.plan, param, rank.number({0, report.plan.layouts.worldSize}));
  return asJson ? printJson(originsAsJson(origins)) : originsAsText(origins);
}

} // namespace

llvm::cl::SubCommand &explainCommand() {
  static llvm::cl::SubCommand command(
      "explain", "Say whether a plan fits, how long it takes, and why");
  return command;
}

void runExplain() {
  html.protect(planPath);
  trace.protect(planPath);
  Plan plan = loadPlan(planPath.getValue());
  Report report(plan);
  std::string text = answer(report);
  if (html.given())
    writeFileAtomically(html.getValue(), reportAsHtml(report));
  if (trace.given())
    writeFileAtomically(trace.getValue(), reportAsTrace(report));
  writeFileAtomically(standardStream, text);
}

} // namespace reshard::cli
