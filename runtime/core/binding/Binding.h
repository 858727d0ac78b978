// All that a process keeps from binding, and the steps that make it.

#ifndef RESHARD_RUNTIME_CORE_BINDING_BINDING_H
#define RESHARD_RUNTIME_CORE_BINDING_BINDING_H

#include "runtime/core/Executor.h"
#include "runtime/core/background/Image.h"
#include "runtime/core/binding/KeptValues.h"
#include "runtime/core/binding/Schedule.h"
#include "runtime/core/meeting/Coordinator.h"

namespace reshard {

/// The caller's tensors on one side.
struct BoundSide {
  TensorTable table;
  /// Its `tensors` are gone once they have been matched.
  SideTensors caller;
};

/// Another process whose train tensors this one reads.
struct PullSource {
  Process process = noId;
  TensorTable table;
  int32_t firstBase = 0;
};

class Binding {
public:
  /// Collective.
  Binding(BindOptions options, Roles roles);

  /// Runs `action` as a part of something collective. If it throws anything
  /// but a Refusal, the others are told, and this binding cannot be used again.
  void collectively(const std::function<void()> &action);

  /// Throws a binding error unless the train tensors that the plan takes for
  /// one still are.
  void requireTwins() const;

  /// Where background phases pack or unpack from now on.
  void setImage(std::byte *address);

  // In the order of their making: what comes later may refer to what is above.
  const std::shared_ptr<const Plan> plan;
  const Roles roles;
  const Rank rank;
  const std::shared_ptr<Device> device;
  /// The process that owns the rank's staging has `train`, if only an empty
  /// one.
  std::optional<BoundSide> train;
  std::optional<BoundSide> rollout;
  /// With `rollout`.
  std::optional<KeptValues> kept;
  std::shared_ptr<void> pullPermit;
  std::unique_ptr<Memory> staging;
  /// With a background plan.
  std::optional<Image> image;
  std::optional<Coordinator> coordinator;
  bool pulls = false;
  std::vector<PhasePart> parts;
  std::map<Rank, PullSource> origins;
  /// The processes that pull from this one.
  std::vector<Process> readers;
  ScheduleInputs inputs;
  std::unique_ptr<Memory> workspace;
  /// Holds one batch of inboxes at a time.
  std::shared_ptr<Memory> arena;
  Schedule schedule;
  std::unique_ptr<Program> program;
  /// The address of each base, as of this run.
  std::vector<std::byte *> bases;
  /// One for each lane, to see it idle.
  std::array<std::unique_ptr<Event>, numLanes> laneEnds;
  /// What verifying works with. It is kept here because work may still be using
  /// it after a failure.
  struct Scratch {
    std::unique_ptr<Memory> device;
    std::unique_ptr<Memory> host;
    std::unique_ptr<Program> program;
  } scratch;
  std::optional<TransportSetup> transportSetup;
  std::unique_ptr<Transport> transport;

  /// See BindOptions.
  std::function<void()> refresh;
  std::function<void()> releaseCache;
  Replay replay;
  Rehearsal rehearse;

  std::vector<std::string> warnings;
  /// Why it cannot be used again.
  std::optional<Error> failure;

private:
  void prepareAlone(BindOptions &options);
  void matchSide(Side side, std::optional<SideTensors> &given,
                 std::vector<std::string> &problems);
  void checkOverlaps() const;
  void placeInboxes();
  void settlePulls(bool wanted);
  void findOrigins();
  void compareSettings() const;
  void connect(const TransportFactory &factory);
  void load();
  void announcePulls();
  void compareDevice();
  void compareHosts();
  void publish();
  void abandon(const Error &cause) noexcept;
};

/// Whether the process fills the role for `side` of its rank.
bool fillsRole(const BindOptions &options, const Roles &roles, Side side);

/// What the process can say of itself before it looks at its tensors.
Member memberFor(const BindOptions &options, const Roles &roles);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_BINDING_H
