#include "tools/compiler/Pictures.h"

#include "runtime/plan/Error.h"

#include "llvm/Support/FormatVariadic.h"

namespace json = llvm::json;

namespace reshard::cli {
namespace {

constexpr std::string_view page =
#include "tools/compiler/Page.inc"
    ;
constexpr std::string_view dataMarker = "REPORT_DATA";

const char *laneName(SimulatedLane lane) {
  constexpr std::array names{"pack", "wire", "unpack"};
  return names[static_cast<size_t>(lane)];
}

/// Rounded to a binary fraction, which prints short.
json::Value microseconds(double seconds) {
  return static_cast<double>(static_cast<int64_t>(seconds * 1e6 * 64)) / 64;
}

json::Object timeline(const Simulation &simulation) {
  json::Object lanes;
  for (const SimulatedSpan &span : simulation.spans) {
    std::string lane(span.lane == SimulatedLane::Wire
                         ? resourceName(span.cost.resource)
                         : laneName(span.lane));
    lanes.try_emplace(lane, json::Array())
        .first->second.getAsArray()
        ->push_back(json::Array{microseconds(span.start),
                                microseconds(span.cost.seconds), span.phase});
  }
  return lanes;
}

json::Array memoryOverTime(const Report &report) {
  const std::vector<double> &ends = report.simulation.actionEnds;
  json::Array points;
  for (const MemoryState &state :
       MemoryModel(report.plan)
           .timeline(report.memory.rank, report.plan.memory.enter)) {
    double start = state.action > 0 ? ends[state.action - 1] : 0;
    double end = state.action < 0 ? 0 : ends[state.action];
    double done = state.round < 0 ? 1
                                  : static_cast<double>(state.round) /
                                        static_cast<double>(report.rounds);
    points.push_back(json::Object{{"seconds", start + done * (end - start)},
                                  {"moment", state.moment},
                                  {"bytes", json::Array(state.device)}});
  }
  return points;
}

json::Object pageData(const Report &report) {
  json::Array matrix;
  for (auto [pair, bytes] : report.traffic.matrix)
    matrix.push_back(json::Array{pair.first, pair.second, bytes});
  json::Array uses;
  for (int use = 0; use < numMemoryUses; ++use)
    uses.push_back(jsonText(memoryUseName(static_cast<MemoryUse>(use))));

  json::Object data = reportAsJson(report);
  data["summary"] = jsonText(reportAsText(report));
  data["ranks_per_host"] = report.plan.cluster.ranksPerHost;
  data["device_limit"] = report.deviceLimit();
  data["matrix"] = std::move(matrix);
  data["timeline"] = timeline(report.simulation);
  data["memory_uses"] = std::move(uses);
  data["memory"] = memoryOverTime(report);
  return data;
}

} // namespace

std::string reportAsHtml(const Report &report) {
  // Without a `<`, no name can end the script element that holds the data.
  std::string data;
  for (char c : llvm::formatv("{0}", json::Value(pageData(report))).str())
    data += c == '<' ? std::string_view("\\u003c") : std::string_view(&c, 1);
  return std::string(page).replace(page.find(dataMarker), dataMarker.size(),
                                   data);
}

std::string reportAsTrace(const Report &report) {
  json::Array events;
  const Simulation &simulation = report.simulation;
  for (double start : {0.0, simulation.seconds - simulation.barrierSeconds})
    events.push_back(
        json::Object{{"name", "barrier"},
                     {"ph", "X"},
                     {"pid", "simulated"},
                     {"tid", "wire"},
                     {"ts", microseconds(start)},
                     {"dur", microseconds(simulation.barrierSeconds)}});
  for (const SimulatedSpan &span : simulation.spans) {
    events.push_back(json::Object{
        {"name", concat("round ", span.tick)},
        {"ph", "X"},
        {"pid", "simulated"},
        {"tid", laneName(span.lane)},
        {"ts", microseconds(span.start)},
        {"dur", microseconds(span.cost.seconds)},
        {"args",
         json::Object{{"phase", span.phase},
                      {"limited by", concat(resourceName(span.cost.resource),
                                            " of rank ", span.cost.rank)}}}});
  }
  return llvm::formatv(
      "{0}\n", json::Value(json::Object{{"traceEvents", std::move(events)}}));
}

} // namespace reshard::cli
