// TCP, with waits that end.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_SOCKET_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_SOCKET_H

#include "runtime/core/Wait.h"
#include "runtime/delta/Scans.h"

#include <atomic>
#include <memory>
#include <optional>
#include <utility>

namespace reshard {

struct Endpoint {
  /// Numeric.
  std::string address;
  int32_t port = 0;

  std::string name() const { return concat(address, ':', port); }
  bool operator==(const Endpoint &) const = default;
};

class Descriptor {
public:
  /// Throws a peer error for -1, with errno's text after `action`.
  Descriptor(int number, std::string_view action);
  Descriptor(Descriptor &&other) noexcept
      : number(std::exchange(other.number, -1)) {}
  ~Descriptor();

  int get() const { return number; }

private:
  int number;
};

/// Ends the waits of many threads at once.
class Stop {
public:
  Stop();

  void request();
  bool requested() const { return isRequested; }
  /// Each throws a peer error once it is requested.
  void check() const;
  void sleep(double seconds) const;
  /// Whether `events` of poll() came within `seconds`.
  bool await(int descriptor, int events, double seconds) const;

private:
  Descriptor bell;
  std::atomic<bool> isRequested = false;
};

/// A wait throws a timeout error once no byte has moved for
/// WaitPolicy::seconds, and a peer error if the connection has ended. It calls
/// WaitPolicy::interrupt at least ten times a second, also while bytes move.
class Socket {
public:
  Socket(const Endpoint &peer, const Stop &stop, const WaitPolicy &policy);
  Socket(Descriptor accepted, const Stop &stop);
  Socket(Socket &&) = default;
  ~Socket();

  /// Sends both. If `hold` is set, the bytes are read only while what it
  /// returns is alive, and that is never during a wait.
  void send(Bytes first, Bytes second, const WaitPolicy &policy,
            const std::function<std::shared_ptr<void>()> &hold = nullptr);
  void receive(std::span<std::byte> target, const WaitPolicy &policy);
  /// Whether there are bytes to receive at once.
  bool hasInput() const;

  /// Bytes that follow their length.
  void sendMessage(const std::string &message, const WaitPolicy &policy);
  std::string receiveMessage(const WaitPolicy &policy);

private:
  void await(int events, const WaitPolicy &policy);

  Descriptor descriptor;
  const Stop &stop;
};

class Listener {
public:
  /// On a free port. Throws a binding error if it cannot.
  explicit Listener(const std::string &address);
  ~Listener();

  const Endpoint &endpoint() const { return bound; }
  /// Nothing if none came for a while.
  std::optional<Socket> accept(const Stop &stop);

private:
  Descriptor descriptor;
  Endpoint bound;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_SOCKET_H
