#include "tools/compiler/Provenance.h"

#include "runtime/plan/Error.h"
#include "tools/compiler/Report.h"

namespace reshard::cli {
namespace {

/// If `name` is `pattern` with numbers for its placeholders, the part of `box`
/// that it names. The pattern numbers the box's corner as `corner` does.
std::optional<Box> matchMember(llvm::StringRef pattern, llvm::StringRef name,
                               Box box, Address corner) {
  while (!pattern.empty()) {
    bool isLayer = pattern.consume_front(layerPlaceholder);
    if (isLayer || pattern.consume_front(expertPlaceholder)) {
      uint32_t number = 0;
      if (name.consumeInteger(10, number))
        return std::nullopt;
      Range &range = box[isLayer ? Layer : Expert];
      int64_t index =
          range.lo + number - (isLayer ? corner.layer : corner.expert);
      range = intersect(range, {index, index + 1});
    } else if (name.consume_front(pattern.take_front())) {
      pattern = pattern.drop_front();
    } else {
      return std::nullopt;
    }
  }
  return name.empty() && !box.empty() ? std::optional(box) : std::nullopt;
}

/// The part of a move that `name` asks about.
std::optional<Box> select(const Layouts &layouts, const Move &move,
                          const std::string &name) {
  const Piece &target = layouts.pieces[move.target];
  const Buffer &buffer = layouts.bufferOf(target);
  if (buffer.side != Side::Rollout)
    return std::nullopt;
  std::vector<std::pair<std::string_view, Address>> patterns{
      {buffer.name, locate(buffer, target, move.box)},
      {layouts.tensors[target.tensor].name,
       {move.box[Layer].lo, move.box[Expert].lo}}};
  for (const std::string &alias : buffer.aliases)
    patterns.emplace_back(alias, patterns.front().second);
  for (auto [pattern, corner] : patterns) {
    if (pattern.find(name) != std::string_view::npos)
      return move.box;
    if (std::optional<Box> box = matchMember(pattern, name, move.box, corner))
      return box;
  }
  return std::nullopt;
}

/// Fills in each placeholder for which `box` has just one value.
std::string nameFor(std::string name, const Box &box, Address corner) {
  for (auto [placeholder, dim, number] :
       {std::tuple(layerPlaceholder, Layer, corner.layer),
        std::tuple(expertPlaceholder, Expert, corner.expert)})
    if (size_t at = name.find(placeholder);
        at != std::string::npos && box[dim].size() == 1)
      name.replace(at, placeholder.size(), concat(number));
  return name;
}

Origin describeMove(const Layouts &layouts, const Move &move, const Box &box) {
  auto localName = [&](Id id) {
    const Piece &piece = layouts.pieces[id];
    const Buffer &buffer = layouts.bufferOf(piece);
    return nameFor(buffer.name, box, locate(buffer, piece, box));
  };
  return {.target = localName(move.target),
          .tensor =
              nameFor(layouts.tensors[layouts.pieces[move.target].tensor].name,
                      box, {box[Layer].lo, box[Expert].lo}),
          .box = box,
          .source = localName(move.source)};
}

} // namespace

std::vector<Origin> findOrigins(const Plan &plan, const std::string &name,
                                std::optional<int64_t> rank) {
  const Layouts &layouts = plan.layouts;
  std::vector<Origin> origins;
  for (size_t index = 0; index < plan.phases.size(); ++index) {
    const Phase &phase = plan.phases[index];
    for (Id id = 0; id < std::ssize(phase.streams); ++id) {
      const Stream &stream = phase.streams[id];
      Ranks ranks = layouts.rankSets[stream.unpack.ranks];
      if (rank && !contains(ranks, static_cast<Rank>(*rank)))
        continue;
      for (const Move &move : stream.moves) {
        std::optional<Box> box = select(layouts, move, name);
        if (!box)
          continue;
        Origin &origin =
            origins.emplace_back(describeMove(layouts, move, *box));
        origin.ranks = rank ? concat(*rank) : formatRanks(ranks);
        if (stream.pack.ranks != stream.unpack.ranks)
          origin.from = layouts.rankSets[stream.pack.ranks].front();
        origin.relayed = std::ranges::binary_search(phase.relayed, id);
        origin.phase = index;
      }
    }
  }
  if (origins.empty())
    refuse(
        "no rollout tensor", rank ? concat(" on rank ", *rank) : "",
        name.empty() ? "" : concat(" is named '", name, "'"),
        "; `reshard explain --json` lists the names and the rollout's ranks");
  std::ranges::stable_sort(origins, {}, [](const Origin &origin) {
    return std::tie(origin.target, origin.tensor, origin.box);
  });
  return origins;
}

std::string originsAsText(std::span<const Origin> origins) {
  std::ostringstream out;
  const Origin *last = nullptr;
  for (const Origin &origin : origins) {
    bool newTarget = !last || last->target != origin.target;
    if (newTarget)
      out << origin.target << "\n";
    if (newTarget || last->tensor != origin.tensor ||
        last->source != origin.source)
      out << "  " << origin.tensor
          << (origin.source == origin.tensor
                  ? ""
                  : concat(", the trainer's ", origin.source))
          << "\n";
    out << "    " << origin.box << " on rank " << origin.ranks << " from "
        << (origin.from ? concat("rank ", *origin.from) : "itself")
        << (origin.relayed ? ", relayed" : "") << ", in phase " << origin.phase
        << "\n";
    last = &origin;
  }
  return out.str();
}

llvm::json::Array originsAsJson(std::span<const Origin> origins) {
  llvm::json::Array list;
  for (const Origin &origin : origins)
    list.push_back(llvm::json::Object{{"target", jsonText(origin.target)},
                                      {"ranks", origin.ranks},
                                      {"tensor", jsonText(origin.tensor)},
                                      {"box", concat(origin.box)},
                                      {"source", jsonText(origin.source)},
                                      {"from", origin.from},
                                      {"relayed", origin.relayed},
                                      {"phase", origin.phase}});
  return list;
}

} // namespace reshard::cli
