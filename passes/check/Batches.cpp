#include "passes/check/Coverage.h"
#include "passes/check/Finding.h"

namespace reshard {

static std::string describeTarget(const Buffer &buffer) {
  return buffer.isInbox()
             ? concat("inbox ", buffer.name, " of batch ", buffer.batch)
             : buffer.name;
}

void checkBatches(const Plan &plan) {
  const Layouts &layouts = plan.layouts;
  const Buffer *last = nullptr;
  const Move *lastMove = nullptr;
  for (const Phase &phase : plan.phases) {
    bool begun = false;
    for (const Stream &stream : phase.streams)
      for (const Move &move : stream.moves) {
        const Buffer &target = layouts.bufferOf(layouts.pieces[move.target]);
        if (target.side != Side::Rollout)
          continue;
        if (last &&
            (begun ? target.batch != last->batch : target.batch < last->batch))
          throw Finding(
              &move, describeTarget(target), " is written ",
              begun ? "in one phase with " : "after ", describeTarget(*last),
              "; each batch needs phases of its own, after the engine's "
              "tensors and earlier batches")
              .note(lastMove, "the other is written here");
        last = &target;
        lastMove = &move;
        begun = true;
      }
  }
}

} // namespace reshard
