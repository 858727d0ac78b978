#include "runtime/core/background/Publisher.h"

#include "runtime/core/meeting/Refusal.h"

#include <cmath>
#include <cstring>
#include <ctime>
#include <ranges>

namespace reshard {

static double threadSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) +
         static_cast<double>(time.tv_nsec) / 1e9;
}

Publisher::Publisher(const Setup &given, Ranks engines, Image *image)
    : setup(given), image(image), store(setup.store, setup.wait()),
      server(setup, stop, [this](Socket &socket, Purpose purpose) {
        if (purpose == Purpose::Subscribe)
          serve(socket);
        else if (this->image)
          this->image->serve(socket, setup, stop);
      }) {
  // Nobody gets in before the contact is in the store.
  for (const StreamEnds &stream : backgroundStreams(*setup.plan))
    if (stream.origin == setup.rank)
      for (Rank rank : stream.takers)
        if (contains(engines, rank))
          takers.try_emplace(rank);
  if (image)
    for (Part &part : image->parts)
      order.push_back(&part);
  std::ranges::stable_sort(order, {}, [&](const Part *part) {
    return part - image->partsOf(image->streams[part->stream]).data();
  });
  store.set(setup.contactKey(setup.rank), encode(server.contact()));
}

Publisher::~Publisher() {
  {
    std::lock_guard lock(mutex);
    stop.request();
  }
  offered.notify_all();
  if (image)
    image->wake();
  // The store may have gone, and the key may be a successor's by now. It is
  // only emptied, as a c10d client blocks on a key that goes while it reads it.
  refusalOf([&] {
    store.policy = {1};
    if (store.get(setup.contactKey(setup.rank)) == encode(server.contact()))
      store.set(setup.contactKey(setup.rank), "");
  });
}

/// Executors of one name follow each other, or live side by side, so a hello
/// may be meant for another trainer than this.
std::optional<Error> Publisher::reasonToRetry(const Hello &hello) {
  bool isBinding = !isOpen || refusal;
  if (hello.refusal && (!isBinding || hello.isRejoining))
    return hello.refusal;
  auto found = takers.find(hello.contact.rank);
  bool isKnown = found != takers.end();
  if (isBinding ||
      (isKnown && found->second.contact.token == hello.contact.token))
    return std::nullopt;
  // One that was meant for this trainer has come while that was binding.
  if (hello.isRejoining)
    return Error(ErrorKind::Binding, "the trainer has bound without it");
  if (!isKnown)
    return std::nullopt;
  Taker &taker = found->second;
  if (taker.isConnected && !isSilent(taker))
    return Error(ErrorKind::Binding, "another executor has bound this rank");
  // A trainer that is about to close has nothing for a new engine. This one
  // shows that it is not, by offering a version or by staying.
  taker.isConnected = false;
  taker.heard = Clock::now();
  if (taker.successor.token != hello.contact.token)
    taker.successor = {hello.contact.token, Clock::now(), offer.version.id};
  if (taker.successor.version == offer.version.id &&
      secondsSince(taker.successor.since) < setup.patience() / 2)
    return Error(ErrorKind::Binding, "the trainer has yet to let it in");
  return std::nullopt;
}

void Publisher::serve(Socket &socket) {
  WaitPolicy policy{setup.timeout};
  auto hello = decode<Hello>(socket.receiveMessage({setup.patience()}));
  Rank rank = hello.contact.rank;
  if (hello.checksum != setup.checksum)
    hello.refusal = mergeRefusals(
        {{rank, Error(ErrorKind::Binding,
                      concat("has a different plan from rank ", setup.rank,
                             "; load the same plan everywhere"))}});
  std::unique_lock lock(mutex);
  if (std::optional<Error> reason = reasonToRetry(hello)) {
    lock.unlock();
    return socket.sendMessage(encode(Welcome{reason, true}), policy);
  }
  Taker &taker = takers[rank];
  int64_t connection = taker.connection + 1;
  taker = {hello.contact, connection, hello.refusal};
  taker.before = offer.version.id;
  changed.notify_all();
  offered.wait(lock, [&] { return isOpen || stop.requested(); });
  stop.check();
  taker.heard = Clock::now();
  lock.unlock();
  socket.sendMessage(encode(Welcome{refusal}), policy);
  lock.lock();
  taker.isAnswered = true;
  changed.notify_all();
  lock.unlock();
  if (!refusal)
    refusalOf([&] { converse(socket, taker, connection); });
  lock.lock();
  taker.isConnected &= taker.connection != connection;
}

void Publisher::converse(Socket &socket, Taker &taker, int64_t connection) {
  WaitPolicy policy{setup.timeout};
  while (true) {
    auto status = decode<Status>(socket.receiveMessage(policy));
    std::unique_lock lock(mutex);
    if (taker.connection != connection)
      return;
    taker.isConnected = true;
    taker.heard = Clock::now();
    taker.status = status;
    changed.notify_all();
    if (status.wish == Status::Wish::Nothing)
      continue;
    if (status.wish == Status::Wish::NewOffer)
      offered.wait_for(lock, std::chrono::duration<double>(setup.beat()), [&] {
        return offer.version.id != status.known || stop.requested();
      });
    std::string reply = encode(offerFor(taker));
    lock.unlock();
    socket.sendMessage(reply, policy);
  }
}

Offer Publisher::offerFor(const Taker &taker) const {
  return {offer.version, offer.version.id == taker.before, offer.edition,
          taker.status.edition == offer.edition ? std::vector<Contact>()
                                                : offer.relays};
}

bool Publisher::awaitWithin(const WaitPolicy &policy,
                            const std::function<bool()> &done) {
  for (Deadline deadline(policy); !deadline.expired();) {
    std::unique_lock lock(mutex);
    if (changed.wait_for(lock, Deadline::slice, done))
      return true;
  }
  return false;
}

std::vector<Rank> Publisher::takersWhere(const TakerTest &test) const {
  std::vector<Rank> ranks;
  for (const auto &[rank, taker] : takers)
    if (test(taker))
      ranks.push_back(rank);
  return ranks;
}

std::optional<Error> Publisher::awaitTakers() {
  std::optional<Error> found;
  std::vector<Rank> absent;
  if (awaitWithin(setup.wait(), [&] {
        absent = takersWhere([&](const Taker &taker) {
          found = found ? found : taker.refusal;
          return taker.connection == 0;
        });
        return found || absent.empty();
      }))
    return found;
  return Error(ErrorKind::Timeout,
               concat("timed out after ", setup.timeout,
                      " s waiting for a process to bind the rollout side of ",
                      nameRanks(absent), ", and to reach this one at ",
                      server.contact().endpoint.name(),
                      " (RESHARD_SOCKET_IFNAME can name another interface)"),
               absent);
}

void Publisher::admit(const std::optional<Error> &reason) {
  {
    std::lock_guard lock(mutex);
    isOpen = true;
    refusal = reason;
  }
  offered.notify_all();
  // After a timeout, those that are not here will not come.
  bool awaitsAbsent = reason && reason->kind != ErrorKind::Timeout;
  awaitWithin(setup.farewell(), [&] {
    return takersWhere([&](const Taker &taker) {
             return !taker.isAnswered && (awaitsAbsent || taker.connection > 0);
           })
        .empty();
  });
}

std::vector<Rank> Publisher::disconnected() {
  std::lock_guard lock(mutex);
  return takersWhere([](const Taker &taker) { return !taker.isConnected; });
}

std::byte *Publisher::open() {
  {
    std::lock_guard lock(mutex);
    offer.version = {};
  }
  image->withdraw();
  encoder = {};
  return image->hasDeltas ? image->spare : image->data;
}

bool Publisher::isSilent(const Taker &taker) const {
  // One whose connection has ended gets just the time to bind anew.
  return secondsSince(taker.heard) >
         setup.patience() / (taker.isConnected ? 1 : 2);
}

/// One that cannot keep up would only keep others waiting.
void Publisher::chooseRelays() {
  std::vector<Contact> relays;
  for (const Taker &taker : takers | std::views::values)
    if (taker.isConnected && !isSilent(taker) && !taker.status.isBehind)
      relays.push_back(taker.contact);
  if (relays != offer.relays) {
    offer.relays = std::move(relays);
    ++offer.edition;
  }
}

void Publisher::publish(const Version &version) {
  if (image->hasDeltas)
    std::swap(image->data, image->spare);
  // The last version's deltas lay here.
  for (Range gap : image->gaps)
    std::memset(image->data + gap.lo, 0, gap.size());
  image->begin(version.id);
  std::lock_guard lock(mutex);
  encoder = startInBackground([this] { encodeAll(); });
  offer.version = version;
  encodeSeconds.reset();
  encodeFailure.reset();
  chooseRelays();
  offered.notify_all();
}

void Publisher::encodeAll() {
  std::atomic<double> spent = 0;
  std::optional<Error> failure;
  for (Part &part : image->parts)
    part.base = std::exchange(part.digest, 0);
  try {
    pool.forEach(std::ssize(order), [&](int64_t index) {
      stop.check();
      double start = threadSeconds();
      encodePart(*order[index]);
      spent += threadSeconds() - start;
    });
  } catch (const std::exception &error) {
    failure.emplace(ErrorKind::Memory,
                    concat("cannot encode the version: ", error.what()));
  }
  std::lock_guard lock(mutex);
  encodeSeconds = spent;
  encodeFailure = failure;
  changed.notify_all();
}

/// Its delta takes the place of the version before, which has then served.
void Publisher::encodePart(Part &part) {
  Bytes now = image->bytesOf(part);
  std::optional<int64_t> length;
  if (image->hasDeltas && part.base != 0) {
    thread_local std::vector<std::byte> scratch;
    std::span<std::byte> room = image->spareOf(part);
    scratch.resize(std::max(scratch.size(), room.size()));
    length = encodeDelta({room.data(), now.size()}, now, part.width,
                         std::span(scratch).first(room.size()));
    std::copy_n(scratch.begin(), length.value_or(0), room.begin());
    part.delta = room.first(length.value_or(0));
  }
  if (!length)
    part.base = 0;
  part.digest = digestOf(now);
  image->complete(part);
}

bool Publisher::isSentLocked() const {
  VersionId id = offer.version.id;
  return encodeSeconds &&
         std::ranges::all_of(takers | std::views::values,
                             [&](const Taker &taker) {
                               const Status &status = taker.status;
                               return status.done == id || isSilent(taker) ||
                                      (status.known == id && status.isBehind);
                             });
}

bool Publisher::isSent() {
  std::lock_guard lock(mutex);
  return isSentLocked();
}

void Publisher::awaitSent(RunStats &stats) {
  // A taker that gets nowhere says so, or falls silent.
  awaitWithin({INFINITY, setup.interrupt}, [&] { return isSentLocked(); });
  std::lock_guard lock(mutex);
  if (encodeFailure)
    throw Error(*encodeFailure);
  stats.phases.emplace_back("encode", *encodeSeconds);
  for (const auto &[rank, taker] : takers)
    if (taker.status.done == offer.version.id)
      stats.bytesSent += taker.status.bytes;
    else
      stats.missed.push_back(rank);
}

std::optional<Error> Publisher::awaitVerdicts() {
  RunStats unused;
  awaitSent(unused);
  std::vector<Rank> owing;
  bool isComplete = awaitWithin(setup.wait(), [&] {
    owing = takersWhere([&](const Taker &taker) {
      return taker.status.audited != offer.version.id;
    });
    return owing.empty();
  });
  open();
  if (!isComplete)
    return Error(ErrorKind::Timeout,
                 concat("timed out after ", setup.timeout, " s waiting for ",
                        nameRanks(owing), " to audit"),
                 owing);
  std::lock_guard lock(mutex);
  for (const Taker &taker : takers | std::views::values)
    if (taker.status.verdict)
      return taker.status.verdict;
  return std::nullopt;
}

} // namespace reshard
