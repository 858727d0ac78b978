// What the processes of a background sync tell each other.
//
// Each of the trainer's ranks leaves its Contact in the store. An engine's rank
// keeps one connection to each of its origins: a Hello, answered by a Welcome,
// and then Statuses, of which those that ask are answered by an Offer. Weights
// take a connection for each stream: a Request, answered by its parts.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_PROTOCOL_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_PROTOCOL_H

#include "runtime/core/Store.h"
#include "runtime/core/background/Socket.h"
#include "runtime/core/support/Serialization.h"
#include "runtime/plan/Slices.h"

namespace reshard {

/// What both ends of the protocol are made from.
struct Setup {
  std::shared_ptr<const Plan> plan;
  uint64_t checksum = 0;
  Rank rank = 0;
  /// Equal for the ranks of one host.
  std::string host;
  /// Where to listen.
  std::string address;
  std::shared_ptr<Store> store;
  /// Starts the keys of the trainer's contacts.
  std::string prefix;
  /// The caller's policy. Only its own thread may run the interrupt.
  std::atomic<double> timeout;
  std::function<void()> interrupt;

  WaitPolicy wait() const { return {timeout, interrupt}; }
  std::string contactKey(Rank origin) const { return concat(prefix, origin); }
  /// For so many seconds a silent peer is waited for, and a version is kept for
  /// an engine that has not asked for it.
  double patience() const { return std::min(timeout / 2, 3.0); }
  /// A peer that lives is heard from this often.
  double beat() const { return patience() / 5; }
  /// A process that refuses to bind stays so long to tell the other side.
  WaitPolicy farewell() const { return {2 * patience(), interrupt}; }
};

/// The trainer's binding, and a number that grows with each of its versions.
struct VersionId {
  uint64_t session = 0;
  int64_t serial = 0;

  explicit operator bool() const { return serial != 0; }
  bool operator==(const VersionId &) const = default;
};

struct Version {
  VersionId id;
  /// The caller's number.
  std::optional<int64_t> label;
  bool verify = false;
  /// It is only to be compared with the engine's weights.
  bool audit = false;
};

/// How to reach a rank.
struct Contact {
  Rank rank = 0;
  std::string host;
  Endpoint endpoint;
  /// Starts each connection, so that a stranger on a reused port gets nothing.
  uint64_t token = 0;

  bool operator==(const Contact &) const = default;
};

enum class Purpose : uint8_t { Subscribe, Fetch };

struct Hello {
  Contact contact;
  uint64_t checksum = 0;
  std::optional<Error> refusal;
  /// An earlier trainer has let it in.
  bool isRejoining = false;
};

struct Welcome {
  std::optional<Error> refusal;
  /// The refusal is only for now, and another trainer may be the right one.
  bool mayRetry = false;
};

struct Status {
  /// The last offer that it has seen, and the edition of its relays.
  VersionId known;
  int64_t edition = 0;
  enum class Wish : uint8_t { Nothing, Offer, NewOffer };
  Wish wish = Wish::Nothing;
  /// It cannot take `known`, at least for now.
  bool isBehind = false;
  /// The last version of which it has all this origin's parts, and what they
  /// came to.
  VersionId done;
  int64_t bytes = 0;
  /// The last audit that it has finished, and what that found.
  VersionId audited;
  std::optional<Error> verdict;
};

struct Offer {
  Version version;
  /// It was published before this engine subscribed.
  bool isLate = false;
  /// The takers that pass streams on, ascending. They are left out if the
  /// status has this edition.
  int64_t edition = 0;
  std::vector<Contact> relays;
};

struct Request {
  VersionId version;
  StreamKey stream;
  /// For each of the stream's last parts, the digest of what the taker has
  /// there, or 0.
  std::vector<int64_t> bases;
};

/// Comes before each part.
struct [[gnu::packed]] PartHeader {
  static constexpr int32_t whole = -1;
  /// The part is yet to come.
  static constexpr int32_t wait = -2;

  /// One of the above, or the length of a delta against the taker's base.
  int32_t length = whole;
  /// Of the part, once it is complete.
  uint64_t digest = 0;
};

/// Decoding throws a peer error at bytes that are no such message.
template <typename Message> std::string encode(const Message &message);
template <typename Message> Message decode(std::string bytes);

/// Opens a connection and says what it is for.
Socket dial(const Contact &contact, Purpose purpose, const Stop &stop,
            const WaitPolicy &policy);
/// The other end of that. Throws unless the token is right.
Purpose answer(Socket &socket, uint64_t token, const WaitPolicy &policy);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_PROTOCOL_H
