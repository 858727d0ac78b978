#include "runtime/core/background/Protocol.h"

#include <array>

namespace reshard {
namespace {

// Each message lists its fields once, for a writer and a reader alike.

template <typename T, typename U>
concept Is = std::same_as<std::remove_const_t<T>, U>;

void fields(auto &visit, Is<VersionId> auto &id) {
  visit(id.session, id.serial);
}
void fields(auto &visit, Is<Version> auto &version) {
  visit(version.id, version.label, version.verify, version.audit);
}
void fields(auto &visit, Is<Contact> auto &contact) {
  visit(contact.rank, contact.host, contact.endpoint.address,
        contact.endpoint.port, contact.token);
}
void fields(auto &visit, Is<Hello> auto &hello) {
  visit(hello.contact, hello.checksum, hello.refusal, hello.isRejoining);
}
void fields(auto &visit, Is<Welcome> auto &welcome) {
  visit(welcome.refusal, welcome.mayRetry);
}
void fields(auto &visit, Is<Status> auto &status) {
  visit(status.known, status.edition, status.wish, status.isBehind, status.done,
        status.bytes, status.audited, status.verdict);
}
void fields(auto &visit, Is<Offer> auto &offer) {
  visit(offer.version, offer.isLate, offer.edition, offer.relays);
}
void fields(auto &visit, Is<Request> auto &request) {
  visit(request.version, request.stream.first, request.stream.second,
        request.bases);
}

struct Writer {
  void operator()(const auto &...values) { (put(values), ...); }

  void put(const std::string &text) { out.text(text); }
  void put(const std::optional<Error> &error) { out.error(error); }
  void put(const std::optional<int64_t> &number) {
    out.number(number.has_value()).number(number.value_or(0));
  }
  template <typename T> void put(const std::vector<T> &list) {
    out.number(std::ssize(list));
    for (const T &item : list)
      put(item);
  }
  template <typename T> void put(const T &value) {
    if constexpr (std::is_class_v<T>)
      fields(*this, value);
    else
      out.number(static_cast<int64_t>(value));
  }

  Encoder out;
};

struct Reader {
  void operator()(auto &...values) { (get(values), ...); }

  void get(std::string &text) { text = in.text(); }
  void get(std::optional<Error> &error) { error = in.error(); }
  void get(std::optional<int64_t> &number) {
    bool isSet = in.number() != 0;
    int64_t value = in.number();
    number = isSet ? std::optional(value) : std::nullopt;
  }
  template <typename T> void get(std::vector<T> &list) {
    for (int64_t left = in.number(); left > 0; --left)
      get(list.emplace_back());
  }
  template <typename T> void get(T &value) {
    if constexpr (std::is_class_v<T>)
      fields(*this, value);
    else
      value = static_cast<T>(in.number());
  }

  Decoder in;
};

/// Changes with any message, so that two releases do not misread each other.
constexpr uint64_t revision = 1;

using Opening = std::array<uint64_t, 2>;

} // namespace

template <typename Message> std::string encode(const Message &message) {
  Writer writer;
  writer(message);
  return std::move(writer.out.bytes);
}

template <typename Message> Message decode(std::string bytes) {
  Reader reader{Decoder(std::move(bytes))};
  Message message;
  reader(message);
  return message;
}

template std::string encode(const Contact &);
template std::string encode(const Hello &);
template std::string encode(const Welcome &);
template std::string encode(const Status &);
template std::string encode(const Offer &);
template std::string encode(const Request &);
template Contact decode(std::string);
template Hello decode(std::string);
template Welcome decode(std::string);
template Status decode(std::string);
template Offer decode(std::string);
template Request decode(std::string);

Socket dial(const Contact &contact, Purpose purpose, const Stop &stop,
            const WaitPolicy &policy) {
  Socket socket(contact.endpoint, stop, policy);
  Opening opening{contact.token + revision, static_cast<uint64_t>(purpose)};
  socket.send(std::as_bytes(std::span(opening)), {}, policy);
  return socket;
}

Purpose answer(Socket &socket, uint64_t token, const WaitPolicy &policy) {
  Opening opening{};
  socket.receive(std::as_writable_bytes(std::span(opening)), policy);
  if (opening[0] != token + revision)
    throw Error(ErrorKind::Peer, "the connection is for another executor");
  return opening[1] == 0 ? Purpose::Subscribe : Purpose::Fetch;
}

} // namespace reshard
