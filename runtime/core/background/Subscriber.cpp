#include "runtime/core/background/Subscriber.h"

#include "runtime/core/meeting/Refusal.h"

namespace reshard {
namespace {

/// How often in a row a link tries for a version, and gets no further.
constexpr int mostAttempts = 3;

std::vector<Rank> originsOf(const Plan &plan, Rank taker) {
  std::vector<Rank> origins;
  for (const StreamEnds &stream : backgroundStreams(plan))
    if (contains(stream.takers, taker))
      origins.push_back(stream.origin);
  // A rank that takes nothing still has to hear of the versions.
  if (origins.empty())
    origins.push_back(plan.layouts.train.ranks.front());
  makeSet(origins);
  return origins;
}

auto duration(double seconds) { return std::chrono::duration<double>(seconds); }

} // namespace

Subscriber::Subscriber(const Setup &given, Image *image,
                       std::optional<Error> refusal)
    : setup(given), image(image), ownRefusal(std::move(refusal)),
      store(setup.store, {setup.timeout, [this] { stop.check(); }}),
      server(setup, stop, [this](Socket &socket, Purpose purpose) {
        if (purpose == Purpose::Fetch && this->image)
          this->image->serve(socket, setup, stop);
      }) {
  for (Rank origin : originsOf(*setup.plan, setup.rank))
    links.push_back({.origin = origin});
  try {
    for (Link &link : links)
      link.thread = startInBackground([this, &link] { follow(link); });
  } catch (...) {
    close();
    throw;
  }
}

Subscriber::~Subscriber() { close(); }

void Subscriber::close() {
  {
    std::lock_guard lock(mutex);
    stop.request();
  }
  changed.notify_all();
  if (image)
    image->wake();
  // Each of them looks at all links.
  for (Link &link : links)
    link.thread = {};
}

// The links' threads.

/// Without a connection, it tries in turn the origin that it had, which may
/// only be silent, and the one in the store, which may be another executor's.
void Subscriber::follow(Link &link) {
  bool triesOwn = false;
  for (Clock::time_point since = Clock::now();;) {
    std::optional<Socket> socket;
    try {
      socket.emplace(subscribe(
          link, triesOwn ? link.contact : lookUp(link, secondsSince(since))));
      converse(link, *socket);
    } catch (const std::exception &cause) {
      const auto *error = dynamic_cast<const Error *>(&cause);
      std::lock_guard lock(mutex);
      if (triesOwn && !socket && error && error->kind == ErrorKind::Peer) {
        link.isGone = true;
        link.isLost |= std::exchange(link.isCurrent, false);
      }
      link.trouble = cause.what();
      link.offer = {};
      changed.notify_all();
    }
    triesOwn = link.hasJoined && !link.isGone && (socket || !triesOwn);
    if (socket)
      since = Clock::now();
    socket.reset();
    stop.sleep(std::clamp(secondsSince(since) / 8, 0.002, setup.beat() / 2));
  }
}

Contact Subscriber::lookUp(const Link &link, double secondsAlone) {
  // A new trainer is first for new engines, unless this one waits for it. This
  // one may be about to close.
  if (std::unique_lock lock(mutex);
      link.hasJoined && !wish && secondsAlone < setup.patience() / 2)
    throw Error(ErrorKind::Peer, link.trouble);
  std::lock_guard lock(storeMutex);
  std::optional<std::string> found;
  if (hasStore)
    hasStore =
        !refusalOf([&] { found = store.get(setup.contactKey(link.origin)); });
  if (found && !found->empty())
    return decode<Contact>(*found);
  // Under the lock, so that a rank asks no more often for many origins.
  stop.sleep(setup.beat() / 32);
  throw Error(ErrorKind::Peer,
              hasStore ? "it is not in the store" : "the store has gone");
}

Socket Subscriber::subscribe(Link &link, const Contact &origin) {
  WaitPolicy policy{2 * setup.patience()};
  Socket socket = dial(origin, Purpose::Subscribe, stop, policy);
  socket.sendMessage(encode(Hello{server.contact(), setup.checksum, ownRefusal,
                                  link.hasJoined}),
                     policy);
  auto welcome = decode<Welcome>(socket.receiveMessage({setup.timeout}));
  if (welcome.mayRetry)
    throw Error(welcome.refusal.value());
  std::unique_lock lock(mutex);
  link.refusal = welcome.refusal;
  changed.notify_all();
  if (welcome.refusal) {
    lock.unlock();
    stop.sleep(setup.patience());
    throw Error(*welcome.refusal);
  }
  // A new trainer may give other weights the label that this version has.
  if (link.hasJoined && link.contact != origin && !isClaimed)
    spent = target.id;
  link.contact = origin;
  link.hasJoined = true;
  link.isGone = link.isLost = false;
  link.status.edition = 0;
  return socket;
}

void Subscriber::tell(Link &link, Socket &socket, Status::Wish wanted) {
  std::unique_lock lock(mutex);
  link.status.wish = wanted;
  link.status.known = link.offer.version.id;
  Status status = link.status;
  lock.unlock();
  socket.sendMessage(encode(status), {setup.patience()});
  lock.lock();
  if (std::exchange(link.reported, status.audited) != status.audited)
    changed.notify_all();
}

void Subscriber::converse(Link &link, Socket &socket) {
  VersionId attempted;
  int attempts = 0;
  for (Status::Wish next = Status::Wish::Offer;;) {
    tell(link, socket, next);
    noteOffer(link,
              decode<Offer>(socket.receiveMessage({2 * setup.patience()})));
    // Only this thread writes them.
    VersionId id = link.offer.version.id;
    if (std::exchange(attempted, id) != id)
      attempts = 0;
    next = Status::Wish::NewOffer;
    if (!id || id == link.status.done || attempts == mostAttempts)
      continue;
    if (!awaitTurn(link)) {
      next = Status::Wish::Offer;
    } else if (Clock::time_point start = Clock::now(); !fetch(link, socket)) {
      std::lock_guard lock(mutex);
      attempts = image->lastProgress() > start ? 0 : attempts + 1;
      link.status.isBehind = attempts == mostAttempts;
      next = Status::Wish::Offer;
    }
  }
}

void Subscriber::noteOffer(Link &link, Offer offer) {
  std::lock_guard lock(mutex);
  if (std::exchange(link.status.edition, offer.edition) != offer.edition)
    link.relays = std::exchange(offer.relays, {});
  link.isCurrent |= !offer.isLate || offer.edition == 0;
  if (offer.version.id == link.offer.version.id)
    return;
  link.offer = std::move(offer);
  link.offeredAt = Clock::now();
  beginIfDue();
  changed.notify_all();
}

/// Whether the image is being filled with the link's offer. If so, the caller
/// counts among the fetchers.
bool Subscriber::awaitTurn(Link &link) {
  std::unique_lock lock(mutex);
  bool isDue = changed.wait_for(lock, duration(setup.beat() / 8), [&] {
    stop.check();
    beginIfDue();
    return target.id == link.offer.version.id;
  });
  fetchers += isDue;
  // It is behind if the engine sits on an earlier version, or another origin
  // does not offer this one.
  link.status.isBehind =
      !isDue && secondsSince(mayReplace() ? link.offeredAt : heldSince) >
                    setup.patience() + setup.beat() / 4;
  return isDue;
}

bool Subscriber::fetch(Link &link, Socket &socket) {
  Clock::time_point told;
  auto keepInTouch = [&] {
    if (secondsSince(told) < setup.beat())
      return;
    told = Clock::now();
    tell(link, socket, Status::Wish::Nothing);
  };
  VersionId id = link.offer.version.id;
  int64_t bytes = 0;
  std::optional<std::string> trouble;
  try {
    Fetcher(*image, decoders, server.contact(), stop,
            {setup.patience(), keepInTouch}, bytes)
        .fetch(id, {link.contact, link.relays});
  } catch (const std::exception &error) {
    trouble = error.what();
  }
  std::lock_guard lock(mutex);
  --fetchers;
  link.status.bytes += bytes;
  link.trouble = trouble.value_or("");
  if (!trouble) {
    link.status.done = id;
    heldSince = Clock::now();
  }
  changed.notify_all();
  return !trouble;
}

// What the image holds.

bool Subscriber::isHeld() const {
  return target.id && target.id != spent &&
         std::ranges::all_of(links, [&](const Link &link) {
           return link.status.done == target.id;
         });
}

bool Subscriber::isWanted(const Version &version) const {
  if (!wish || failure || wish->audit != version.audit)
    return false;
  // An audit that the trainer has given up on would never be answered.
  if (version.audit)
    return links.front().offer.version.id == version.id;
  return !wish->label || !version.label || wish->label == version.label;
}

bool Subscriber::mayReplace() const {
  if (!isHeld())
    return true;
  if (isClaimed || isWanted(target))
    return false;
  return target.audit || wish || isIdle ||
         secondsSince(heldSince) > setup.patience();
}

/// A version that not all origins offer could never be whole.
void Subscriber::beginIfDue() {
  const Version &next = links.front().offer.version;
  if (!next.id || next.id == target.id || fetchers > 0 ||
      !std::ranges::all_of(
          links,
          [&](const Link &link) { return link.offer.version.id == next.id; }) ||
      !mayReplace())
    return;
  isIdle |= isHeld() && !wish && !target.audit;
  target = next;
  image->begin(target.id);
  for (Link &link : links)
    link.status.bytes = 0;
  changed.notify_all();
}

// The engine's thread.

std::optional<Error> Subscriber::awaitOrigins() {
  WaitPolicy policy = ownRefusal ? setup.farewell() : setup.wait();
  std::optional<Error> refusal = ownRefusal;
  std::vector<Rank> absent;
  std::string trouble;
  Clock::time_point start = Clock::now();
  for (Deadline deadline(policy); !deadline.expired();) {
    std::unique_lock lock(mutex);
    changed.wait_for(lock, Deadline::slice);
    absent.clear();
    for (const Link &link : links) {
      // Each origin stays until it has given its refusal, so all are heard out.
      if (link.refusal && !refusal) {
        refusal = link.refusal;
        policy.seconds =
            std::min(policy.seconds, secondsSince(start) + setup.patience());
      }
      if (!link.hasJoined && !link.refusal) {
        absent.push_back(link.origin);
        trouble = link.trouble;
      }
    }
    if (absent.empty())
      return refusal;
  }
  return refusal.value_or(
      Error(ErrorKind::Timeout,
            concat("timed out after ", policy.seconds,
                   " s waiting for the train side of ", nameRanks(absent),
                   trouble.empty() ? "" : ": ", trouble),
            absent));
}

void Subscriber::ask(Wish given) {
  std::lock_guard lock(mutex);
  wish = given;
  isClaimed = isIdle = false;
  failure.reset();
  asked = Clock::now();
  hasStore = true;
  changed.notify_all();
}

void Subscriber::extend() {
  std::lock_guard lock(mutex);
  // The version may have come after all.
  if (auto earlier = std::exchange(failure, std::nullopt);
      !isHeld() || !isWanted(target))
    failure = earlier;
  asked = Clock::now();
}

Error Subscriber::timeout() const {
  std::vector<Rank> late;
  std::string trouble;
  for (const Link &link : links)
    if (target.id == spent || link.status.done != target.id) {
      late.push_back(link.origin);
      trouble = link.trouble.empty() ? trouble : " (" + link.trouble + ')';
    }
  std::string message =
      concat("timed out after ", setup.timeout, " s waiting for ",
             wish->audit   ? "the trainer's audit"
             : wish->label ? concat("version ", *wish->label)
                           : "a version",
             late.empty() ? "" : " from " + nameRanks(late), trouble);
  if (target.label && wish->label && target.label != wish->label)
    message += concat("; the trainer's last was version ", *target.label);
  return {ErrorKind::Timeout, message, late};
}

std::optional<Error> Subscriber::findFailure() {
  for (const Link &link : links) {
    if (link.refusal)
      return link.refusal;
    // An origin is free to leave once it has sent its part.
    if (link.isLost && !(link.status.done == target.id && target.id != spent &&
                         isWanted(target)))
      return Error(ErrorKind::Peer,
                   concat("the trainer of rank ", link.origin,
                          " has died or closed its executor"),
                   {link.origin});
    const Version &offered = link.offer.version;
    if (wish->label && offered.label > wish->label && !link.offer.isLate &&
        offered.id != spent && offered.id != refused) {
      refused = offered.id;
      return Error(ErrorKind::Input,
                   concat("version is ", *wish->label,
                          " here, but the trainer has gone on to ",
                          *offered.label,
                          "; pass that, or none to take the trainer's"));
    }
  }
  if (target.id != spent && isWanted(target))
    asked = std::max(asked, image->lastProgress());
  if (secondsSince(asked) > setup.timeout)
    return timeout();
  return std::nullopt;
}

Subscriber::Outlook Subscriber::look(double seconds) {
  std::unique_lock lock(mutex);
  changed.wait_for(lock, duration(seconds), [&] {
    isClaimed = isClaimed || (isHeld() && isWanted(target));
    if (!isClaimed && !failure)
      failure = findFailure();
    return isClaimed || failure;
  });
  return isClaimed ? Outlook{target} : Outlook{.failure = failure};
}

void Subscriber::dropIfOld() {
  std::lock_guard lock(mutex);
  if (std::ranges::all_of(links, [&](const Link &link) {
        return link.offer.version.id == target.id;
      }))
    return;
  spent = target.id;
  isClaimed = false;
  changed.notify_all();
}

void Subscriber::release(bool taken) {
  std::lock_guard lock(mutex);
  if (taken)
    spent = target.id;
  // Once it has heard that the trainer has gone, it may wait for a new one.
  for (Link &link : links)
    if (!taken) {
      link.isLost = false;
      link.refusal.reset();
    }
  wish.reset();
  isClaimed = false;
  changed.notify_all();
}

int64_t Subscriber::bytesReceived() {
  std::lock_guard lock(mutex);
  int64_t bytes = 0;
  for (const Link &link : links)
    bytes += link.status.bytes;
  return bytes;
}

void Subscriber::report(VersionId id, const std::optional<Error> &verdict) {
  std::unique_lock lock(mutex);
  for (Link &link : links) {
    link.status.audited = id;
    link.status.verdict = verdict;
  }
  // The verdict may end this process.
  changed.wait_for(lock, duration(setup.patience()), [&] {
    return std::ranges::all_of(
        links, [&](const Link &link) { return link.reported == id; });
  });
}

} // namespace reshard
