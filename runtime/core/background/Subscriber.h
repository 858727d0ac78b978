// An engine's rank in a background sync: its threads take each version into the
// image, whatever the engine is doing, and keep it there for a commit.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_SUBSCRIBER_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_SUBSCRIBER_H

#include "runtime/core/background/Fetcher.h"
#include "runtime/core/background/Server.h"
#include "runtime/core/meeting/StoreClient.h"

namespace reshard {

/// The image holds one version. A newer one takes its place once it has been
/// committed, if the engine asks for another, or if it has asked for none
/// within Setup::patience.
class Subscriber {
public:
  /// Without an image it only tells the trainer of `refusal`.
  Subscriber(const Setup &setup, Image *image, std::optional<Error> refusal);
  ~Subscriber();

  /// Waits for the trainer. Returns why the binding fails, if it does.
  std::optional<Error> awaitOrigins();

  /// What the engine asks for: the version with this label, or else the next.
  struct Wish {
    std::optional<int64_t> label;
    bool audit = false;
  };
  void ask(Wish wish);
  /// The timeout counts from now, unless `look` has found it over.
  void extend();

  /// At most one is set.
  struct Outlook {
    /// It is whole, and stays in the image until `release`.
    std::optional<Version> version;
    std::optional<Error> failure;
  };
  /// Waits for either, for up to `seconds`.
  Outlook look(double seconds);
  /// Gives up the version that it holds, unless that is still the newest.
  void dropIfOld();
  /// Ends the wish. Unless it is `taken`, the version can be asked for again.
  void release(bool taken);

  /// Ends its threads. It gets nothing more, and passes nothing on.
  void close();

  /// Of the version that it holds.
  int64_t bytesReceived();
  /// Tells the trainer what the audit of `id` has found.
  void report(VersionId id, const std::optional<Error> &verdict);

private:
  /// To one origin, with a thread of its own.
  struct Link {
    Rank origin = 0;
    /// Only its thread uses these.
    Contact contact;
    std::vector<Contact> relays;
    /// Nobody listens where `contact` says.
    bool isGone = false;
    /// The rest changes under the mutex.
    bool hasJoined = false;
    /// Why the origin has turned it away.
    std::optional<Error> refusal;
    /// What went wrong last.
    std::string trouble;
    /// The origin was in step with this engine, and then is known to be gone.
    bool isCurrent = false;
    bool isLost = false;
    Offer offer;
    Clock::time_point offeredAt;
    Status status;
    /// The last audit that it has told of.
    VersionId reported;
    std::jthread thread;
  };

  void follow(Link &link);
  Contact lookUp(const Link &link, double secondsAlone);
  Socket subscribe(Link &link, const Contact &origin);
  void converse(Link &link, Socket &socket);
  void tell(Link &link, Socket &socket, Status::Wish wish);
  void noteOffer(Link &link, Offer offer);
  bool awaitTurn(Link &link);
  bool fetch(Link &link, Socket &socket);

  // These need the mutex.
  bool isHeld() const;
  bool isWanted(const Version &version) const;
  bool mayReplace() const;
  void beginIfDue();
  std::optional<Error> findFailure();
  Error timeout() const;

  const Setup &setup;
  Image *const image;
  const std::optional<Error> ownRefusal;
  Stop stop;
  Decoders decoders{.pool = ThreadPool(deltaThreads())};

  std::mutex storeMutex;
  StoreClient store;
  /// Asking a store that has gone fills the log, so it waits for a wish.
  std::atomic<bool> hasStore = true;

  std::mutex mutex;
  std::condition_variable changed;
  /// What the image is filled with.
  Version target;
  int fetchers = 0;
  Clock::time_point heldSince;
  /// The last version that has been taken, dropped or refused.
  VersionId spent;
  VersionId refused;
  std::optional<Wish> wish;
  /// `look` has given the version out.
  bool isClaimed = false;
  /// The engine has let a version go by, and no other waits for it until it
  /// asks again.
  bool isIdle = false;
  /// From when the timeout counts.
  Clock::time_point asked;
  /// Why the wish has failed.
  std::optional<Error> failure;

  Server server;
  std::list<Link> links;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_SUBSCRIBER_H
