// Brings the streams of one version from one origin into an engine's image.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_FETCHER_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_FETCHER_H

#include "runtime/core/background/Image.h"
#include "runtime/core/support/Threads.h"

#include <set>

namespace reshard {

/// Threads that the fetchers of one rank take turns with.
struct Decoders {
  std::mutex mutex;
  ThreadPool pool;
};

/// Each stream comes from the rank that suppliersOf names, and from the origin
/// if that fails. A part counts only once it has the digest that came with it.
class Fetcher {
public:
  struct Sources {
    const Contact &origin;
    /// As in an Offer.
    std::span<const Contact> relays;
  };

  /// `policy` is that of all its waits, and `bytes` counts what has arrived.
  Fetcher(Image &image, Decoders &decoders, const Contact &self,
          const Stop &stop, WaitPolicy policy, int64_t &bytes)
      : image(image), decoders(decoders), self(self), stop(stop),
        policy(std::move(policy)), bytes(bytes) {}

  /// Fetches the parts that are missing. Throws if the origin fails.
  void fetch(VersionId version, Sources sources);

private:
  /// A part that has arrived, and is yet to be checked.
  struct Arrival {
    Part *part = nullptr;
    PartHeader header;
  };

  const Contact &supplierOf(const ImageStream &stream, Sources sources) const;
  void fetchFrom(const Contact &supplier, VersionId version,
                 const ImageStream &stream);
  Arrival receive(Socket &socket, Part &part);
  void settle(std::span<const Arrival> arrivals);
  void decode(Arrival arrival);

  Image &image;
  Decoders &decoders;
  const Contact &self;
  const Stop &stop;
  WaitPolicy policy;
  int64_t &bytes;
  std::set<Rank> failedRelays;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_FETCHER_H
