#include "runtime/core/background/Socket.h"

#include "runtime/core/support/System.h"

#include <arpa/inet.h>
#include <cmath>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

namespace reshard {
namespace {

constexpr double sliceSeconds = 0.1;
/// The longest are a list of all ranks, and the digests of a stream.
constexpr uint32_t mostMessageBytes = uint32_t{16} << 20;
constexpr int socketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

[[noreturn]] void fail(std::string_view action) {
  std::string cause = systemError();
  throw Error(ErrorKind::Peer, concat("cannot ", action, ": ", cause));
}

bool mustWait() { return errno == EAGAIN || errno == EINTR; }

class SocketAddress {
public:
  explicit SocketAddress(const Endpoint &endpoint) {
    addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV,
                   .ai_socktype = SOCK_STREAM};
    addrinfo *list = nullptr;
    if (getaddrinfo(endpoint.address.c_str(),
                    std::to_string(endpoint.port).c_str(), &hints, &list) != 0)
      throw Error(ErrorKind::Binding,
                  concat('\'', endpoint.address, "' is no IP address"));
    found.reset(list);
  }

  const addrinfo *operator->() const { return found.get(); }
  Descriptor open() const {
    return {socket(found->ai_family, SOCK_STREAM | socketFlags, 0),
            "open a socket"};
  }

private:
  std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> found{nullptr,
                                                           freeaddrinfo};
};

} // namespace

Descriptor::Descriptor(int number, std::string_view action) : number(number) {
  if (number < 0)
    fail(action);
}

Descriptor::~Descriptor() {
  if (number >= 0)
    close(number);
}

Stop::Stop() : bell(eventfd(0, EFD_CLOEXEC), "open an eventfd") {}

void Stop::request() {
  isRequested = true;
  eventfd_write(bell.get(), 1);
}

void Stop::check() const {
  if (isRequested)
    throw Error(ErrorKind::Peer, "the executor is closed");
}

void Stop::sleep(double seconds) const { await(-1, 0, seconds); }

bool Stop::await(int descriptor, int events, double seconds) const {
  std::array watched{pollfd{descriptor, static_cast<int16_t>(events), 0},
                     pollfd{bell.get(), POLLIN, 0}};
  poll(watched.data(), watched.size(),
       static_cast<int>(std::ceil(seconds * 1e3)));
  check();
  return watched[0].revents != 0;
}

Socket::Socket(Descriptor accepted, const Stop &stop)
    : descriptor(std::move(accepted)), stop(stop) {
  int on = 1;
  setsockopt(descriptor.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Socket::Socket(const Endpoint &peer, const Stop &stop, const WaitPolicy &policy)
    : Socket(SocketAddress(peer).open(), stop) {
  SocketAddress address(peer);
  if (connect(descriptor.get(), address->ai_addr, address->ai_addrlen) != 0 &&
      errno != EINPROGRESS)
    fail("connect to " + peer.name());
  await(POLLOUT, policy);
  int status = 0;
  socklen_t size = sizeof status;
  getsockopt(descriptor.get(), SOL_SOCKET, SO_ERROR, &status, &size);
  errno = status;
  if (status != 0)
    fail("connect to " + peer.name());
}

// A forked child's copy of the descriptor would keep the connection open.
Socket::~Socket() { shutdown(descriptor.get(), SHUT_RDWR); }

void Socket::await(int events, const WaitPolicy &policy) {
  for (Deadline deadline(policy);
       !stop.await(descriptor.get(), events, sliceSeconds);)
    deadline.check("a connection");
}

void Socket::send(Bytes first, Bytes second, const WaitPolicy &policy,
                  const std::function<std::shared_ptr<void>()> &hold) {
  while (!first.empty() || !second.empty()) {
    std::array parts{
        iovec{const_cast<std::byte *>(first.data()), first.size()},
        iovec{const_cast<std::byte *>(second.data()), second.size()}};
    msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
    std::shared_ptr<void> held = hold ? hold() : nullptr;
    ssize_t sent = sendmsg(descriptor.get(), &message, MSG_NOSIGNAL);
    if (sent < 0 && !mustWait())
      fail("send");
    held.reset();
    if (sent < 0) {
      await(POLLOUT, policy);
      continue;
    }
    size_t ofFirst = std::min<size_t>(sent, first.size());
    first = first.subspan(ofFirst);
    second = second.subspan(sent - ofFirst);
  }
}

void Socket::receive(std::span<std::byte> target, const WaitPolicy &policy) {
  while (!target.empty()) {
    stop.check();
    if (policy.interrupt)
      policy.interrupt();
    ssize_t got = recv(descriptor.get(), target.data(), target.size(), 0);
    if (got == 0)
      throw Error(ErrorKind::Peer, "the connection has closed");
    if (got > 0)
      target = target.subspan(got);
    else if (mustWait())
      await(POLLIN, policy);
    else
      fail("receive");
  }
}

bool Socket::hasInput() const {
  return stop.await(descriptor.get(), POLLIN, 0);
}

void Socket::sendMessage(const std::string &message, const WaitPolicy &policy) {
  auto size = static_cast<uint32_t>(message.size());
  send(std::as_bytes(std::span(&size, 1)), std::as_bytes(std::span(message)),
       policy);
}

std::string Socket::receiveMessage(const WaitPolicy &policy) {
  uint32_t size = 0;
  receive(std::as_writable_bytes(std::span(&size, 1)), policy);
  if (size > mostMessageBytes)
    throw Error(ErrorKind::Peer, "the other end is not reshard");
  std::string message(size, '\0');
  receive(std::as_writable_bytes(std::span(message)), policy);
  return message;
}

Listener::Listener(const std::string &address)
    : descriptor(SocketAddress({address}).open()), bound{address} {
  SocketAddress wanted(bound);
  // The port lies at the same place in both families' addresses.
  sockaddr_in6 given{};
  socklen_t size = sizeof given;
  if (bind(descriptor.get(), wanted->ai_addr, wanted->ai_addrlen) != 0 ||
      listen(descriptor.get(), SOMAXCONN) != 0 ||
      getsockname(descriptor.get(), reinterpret_cast<sockaddr *>(&given),
                  &size) != 0) {
    std::string cause = systemError();
    throw Error(ErrorKind::Binding,
                concat("cannot listen on ", address, ": ", cause,
                       "; name an interface in RESHARD_SOCKET_IFNAME"));
  }
  bound.port = ntohs(given.sin6_port);
}

Listener::~Listener() { shutdown(descriptor.get(), SHUT_RDWR); }

std::optional<Socket> Listener::accept(const Stop &stop) {
  if (!stop.await(descriptor.get(), POLLIN, 1))
    return std::nullopt;
  return Socket({accept4(descriptor.get(), nullptr, nullptr, socketFlags),
                 "accept a connection"},
                stop);
}

} // namespace reshard
