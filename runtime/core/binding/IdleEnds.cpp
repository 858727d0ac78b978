#include "runtime/core/binding/IdleEnds.h"

#include "runtime/plan/Mesh.h"

namespace reshard {

bool isIdleEnd(const Layouts &layouts, const Buffer &buffer, Rank rank) {
  if (buffer.side != Side::Rollout ||
      !layouts.rollout.label.starts_with("vllm:"))
    return false;
  std::vector<Rank> stages = ranksAlong(layouts.rollout, "pp", rank);
  auto isIn = [&](std::initializer_list<std::string_view> modules) {
    return std::ranges::any_of(modules, [&](std::string_view module) {
      return buffer.name.starts_with(module);
    });
  };
  if (isIn({"model.norm.", "transformer.ln_f.", "lm_head.", "score."}))
    return rank != stages.back();
  if (isIn({"visual."}))
    return rank != stages.front();
  // An embedding's alias is the head that is tied to it.
  bool isHead = rank == stages.back() && !buffer.aliases.empty();
  return isIn(
             {"model.embed_tokens.", "transformer.wte.", "transformer.wpe."}) &&
         rank != stages.front() && !isHead;
}

} // namespace reshard
