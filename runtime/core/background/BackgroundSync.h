// What an executor does differently for a background plan. The trainer and each
// engine are bindings of their own, which run the plan's rounds against their
// images. So one that fails takes no other with it.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_BACKGROUNDSYNC_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_BACKGROUNDSYNC_H

#include "runtime/core/background/Patcher.h"
#include "runtime/core/background/Publisher.h"
#include "runtime/core/background/Subscriber.h"

namespace reshard {

class BackgroundSync {
public:
  /// Narrows `options` and `roles` to the trainer, or to this rank's engine.
  BackgroundSync(BindOptions &options, Roles &roles);

  /// Collective over both sides, or in an engine that joins later over that.
  /// `bound` is null if `refusal` says why. If any refuses, all throw.
  void meet(Binding *bound, std::optional<Error> refusal);

  const bool isTrainer;
  /// From a start until its commit has ended, in whatever way.
  bool isPending = false;
  /// Whether `commit` would find what it waits for.
  bool ready();
  void setTimeout(double seconds) { setup.timeout = seconds; }

  /// Gives the binding the image that the trainer packs into.
  void open();
  /// After the barrier that ends the packing.
  void publish(std::optional<int64_t> label, bool verify, bool audit);
  Publisher &trainer() { return *publisher; }

  void ask(Subscriber::Wish wish);
  /// Collective over the engine. Waits until all its ranks hold one version.
  Version claim();
  /// Null if the whole image should be written.
  Patcher *patcher() {
    return patches && patches->pays() ? &*patches : nullptr;
  }
  /// The version has been written, or only compared.
  void finish(bool written);
  /// After a failure. It may have no wish.
  void giveUp();
  Subscriber &engine() { return *subscriber; }

private:
  std::optional<Version> awaitOnAllRanks();

  Setup setup;
  std::vector<Rank> engines;
  Binding *binding = nullptr;
  std::optional<Publisher> publisher;
  std::optional<Subscriber> subscriber;
  std::optional<Patcher> patches;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_BACKGROUNDSYNC_H
