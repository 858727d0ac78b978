// A trainer's rank in a background sync: it encodes each version, offers it to
// the engines, and follows how far they are.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_PUBLISHER_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_PUBLISHER_H

#include "runtime/core/Executor.h"
#include "runtime/core/background/Image.h"
#include "runtime/core/background/Server.h"
#include "runtime/core/meeting/StoreClient.h"
#include "runtime/core/support/Threads.h"

namespace reshard {

class Publisher {
public:
  /// `engines` has the ranks of all that take part. Without an image it can
  /// only refuse them.
  Publisher(const Setup &setup, Ranks engines, Image *image);
  ~Publisher();

  /// Waits for this rank's takers. Returns why the binding fails, if it does.
  std::optional<Error> awaitTakers();
  /// Lets them in, or tells them why not.
  void admit(const std::optional<Error> &refusal);

  /// The takers whose connections have ended.
  std::vector<Rank> disconnected();

  /// Ends the last version, and returns where to pack the next.
  std::byte *open();
  /// Offers what has been packed.
  void publish(const Version &version);
  /// Whether each taker has the version, or is no longer waited for.
  bool isSent();
  /// Waits for that, and fills in the bytes and the ranks that have missed it.
  void awaitSent(RunStats &stats);
  /// Waits for what the takers' audits have found, and ends the version.
  std::optional<Error> awaitVerdicts();

private:
  struct Taker {
    Contact contact;
    /// Numbers the connections, of which only the last counts; 0 before one.
    int64_t connection = 0;
    std::optional<Error> refusal;
    bool isAnswered = false;
    bool isConnected = true;
    /// The last version from before it subscribed.
    VersionId before;
    Clock::time_point heard;
    Status status;
    /// Another executor that wants its place.
    struct {
      uint64_t token = 0;
      Clock::time_point since;
      VersionId version;
    } successor;
  };

  void serve(Socket &socket);
  std::optional<Error> reasonToRetry(const Hello &hello);
  void converse(Socket &socket, Taker &taker, int64_t connection);
  Offer offerFor(const Taker &taker) const;
  bool isSilent(const Taker &taker) const;
  bool isSentLocked() const;
  void chooseRelays();
  void encodeAll();
  void encodePart(Part &part);
  /// Waits for `done`, which is called with the mutex held. False after
  /// `policy`'s time.
  bool awaitWithin(const WaitPolicy &policy, const std::function<bool()> &done);
  using TakerTest = std::function<bool(const Taker &)>;
  std::vector<Rank> takersWhere(const TakerTest &test) const;

  const Setup &setup;
  Image *const image;
  StoreClient store;
  /// The parts, with the streams taking turns.
  std::vector<Part *> order;
  ThreadPool pool{deltaThreads()};
  Stop stop;

  std::mutex mutex;
  std::condition_variable changed;
  /// Apart from `changed`, so that a status does not wake every connection.
  std::condition_variable offered;
  std::map<Rank, Taker> takers;
  bool isOpen = false;
  std::optional<Error> refusal;
  Offer offer;
  /// Of processor time. It is set once the version is encoded.
  std::optional<double> encodeSeconds;
  std::optional<Error> encodeFailure;

  std::jthread encoder;
  Server server;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_PUBLISHER_H
