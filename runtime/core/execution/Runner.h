// Replays a binding's rounds on its device.

#ifndef RESHARD_RUNTIME_CORE_EXECUTION_RUNNER_H
#define RESHARD_RUNTIME_CORE_EXECUTION_RUNNER_H

#include "runtime/core/background/Patcher.h"
#include "runtime/core/binding/Overlaps.h"
#include "runtime/core/execution/Verify.h"

namespace reshard {

/// Packing runs ahead of the wire, and the wire of unpacking, as far as the
/// slots allow: round i is packed and sent off before round i - 1 is unpacked.
class Runner {
public:
  explicit Runner(Binding &binding);

  /// Reads this process's addresses and shows them to its neighbours. Throws
  /// if memory is released. Comes before the barrier that starts a run.
  void prepare(const RunOptions &options);
  /// Returns when this process's own work is done, with the replay's failure if
  /// it had one. Either pointer may be null. A patcher writes the engine's own
  /// tensors in place of the rounds.
  std::optional<Error> transfer(const RunOptions &options, Verifier *verifier,
                                Patcher *patcher = nullptr);
  /// The same, but it leaves out all that writes the engine's tensors. Adds the
  /// names that the rehearsal gives to `changed`.
  std::optional<Error> rehearse(const RunOptions &options,
                                std::set<std::string> &changed);
  /// Reads the train addresses again, which offloading changes.
  void readTrainAddresses();
  /// After a traced transfer, which began at `start` seconds.
  std::vector<RoundSpan> spans(double start) const;

private:
  struct SlotEvents {
    std::unique_ptr<Event> packed;
    std::unique_ptr<Event> arrived;
    std::unique_ptr<Event> drained;
  };
  struct TimedSpan {
    RoundSpan span;
    std::unique_ptr<Event> start;
    std::unique_ptr<Event> end;
  };

  SlotEvents &eventsOf(int64_t round) { return slots[round % slots.size()]; }
  /// The event after which a round's slot holds all that it will.
  Event &arrivalOf(int64_t round);
  void setBase(int32_t base, std::byte *address);
  void readAddress(const BoundSide &side, const TensorBases &tensors, Id index);
  PlacedTensors placed(const TensorBases &tensors) const;
  void readRolloutAddresses();
  /// What to do in a round: nothing, if a rehearsal or a patch leaves it out.
  const Round &roundAt(int64_t index) const;
  void requireMapped(Id index) const;
  void readOriginAddresses();
  void launch(Lane lane, Id batch);
  template <typename Work> void timed(Lane lane, int64_t round, Work work);

  bool takeDue(std::span<const StorageUse> uses, size_t &next, int64_t round);
  void allocateFor(int64_t round);
  void claimSlot(int64_t round);
  void pack(int64_t round);
  void send(int64_t round);
  void unpackBefore(int64_t end);
  void offloadAfter(int64_t round);
  void completeTensors(int64_t round);
  void drain();
  void deliver(const InboxBatch &batch);
  void deliverBefore(int64_t round);
  std::optional<Error> runRounds(const RunOptions &runOptions);

  Binding &binding;
  Device &device;
  Coordinator &coordinator;
  Schedule &schedule;
  const WaitPolicy &policy;
  std::vector<SlotEvents> slots;
  /// The rollout's.
  std::multimap<int64_t, Id> entriesByStorage;
  /// Empty since one of the rollout's addresses has changed.
  std::optional<RolloutMap> rolloutMap;
  std::vector<Range> rolloutRanges;
  /// No address has changed since the sides were found apart.
  bool apart = false;

  /// The run under way, or the last; null before the first.
  const RunOptions *options = nullptr;
  Verifier *verifier = nullptr;
  /// Set in a rehearsal.
  std::set<std::string> *changed = nullptr;
  Patcher *patcher = nullptr;
  std::optional<Error> replayFailure;
  size_t delivered = 0;
  int64_t unpacked = 0;
  size_t allocated = 0;
  size_t offloaded = 0;
  std::vector<int64_t> due;
  std::unique_ptr<Event> origin;
  std::vector<TimedSpan> timedSpans;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_EXECUTION_RUNNER_H
