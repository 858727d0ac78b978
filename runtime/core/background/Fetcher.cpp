#include "runtime/core/background/Fetcher.h"

#include "runtime/core/meeting/Refusal.h"
#include "runtime/plan/Images.h"

namespace reshard {

/// So many parts are decoded at once, if they have come in a row.
constexpr size_t mostArrivals = 16;

void Fetcher::fetch(VersionId version, Sources sources) {
  // All takers go in this order, so none waits for a relay that waits for it.
  for (const ImageStream &stream : image.streams) {
    if (stream.origin != sources.origin.rank)
      continue;
    const Contact &supplier = supplierOf(stream, sources);
    if (&supplier != &sources.origin && !failedRelays.contains(supplier.rank) &&
        refusalOf([&] { fetchFrom(supplier, version, stream); }))
      failedRelays.insert(supplier.rank);
    fetchFrom(sources.origin, version, stream);
  }
}

const Contact &Fetcher::supplierOf(const ImageStream &stream,
                                   Sources sources) const {
  std::map<Rank, const Contact *> contacts;
  for (const Contact &relay : sources.relays)
    if (contains(stream.takers, relay.rank))
      contacts[relay.rank] = &relay;
  contacts[self.rank] = &self;
  std::vector<Rank> takers;
  takers.reserve(contacts.size());
  for (auto [rank, contact] : contacts)
    takers.push_back(rank);
  contacts[stream.origin] = &sources.origin;
  std::map<std::string_view, Rank> firstOfHost;
  for (auto [rank, contact] : contacts)
    firstOfHost.emplace(contact->host, rank);
  std::vector<Rank> suppliers =
      suppliersOf(stream.origin, takers, stream.key.second,
                  [&](Rank rank) { return firstOfHost[contacts[rank]->host]; });
  return *contacts[suppliers[std::ranges::find(takers, self.rank) -
                             takers.begin()]];
}

void Fetcher::fetchFrom(const Contact &supplier, VersionId version,
                        const ImageStream &stream) {
  std::span<Part> missing = image.missingOf(stream);
  if (missing.empty())
    return;
  Request request{version, stream.key};
  for (const Part &part : missing)
    request.bases.push_back(image.hasDeltas ? static_cast<int64_t>(part.digest)
                                            : 0);
  Socket socket = dial(supplier, Purpose::Fetch, stop, policy);
  socket.sendMessage(encode(request), policy);
  std::vector<Arrival> arrivals;
  for (Part &part : missing) {
    arrivals.push_back(receive(socket, part));
    if (arrivals.size() == mostArrivals || !socket.hasInput() ||
        arrivals.back().header.length == PartHeader::whole)
      settle(std::exchange(arrivals, {}));
  }
  settle(arrivals);
  if (!image.hasDeltas)
    bytes += stream.payload;
}

Fetcher::Arrival Fetcher::receive(Socket &socket, Part &part) {
  PartHeader header;
  do
    socket.receive(std::as_writable_bytes(std::span(&header, 1)), policy);
  while (header.length == PartHeader::wait);

  std::span<std::byte> target = image.bytesOf(part);
  if (header.length == PartHeader::whole) {
    part.digest = 0;
  } else if (image.hasDeltas && header.length >= 0 &&
             header.length <= std::ssize(image.spareOf(part))) {
    target = image.spareOf(part).first(header.length);
  } else {
    throw Error(ErrorKind::Peer, "a part has come with a wrong length");
  }
  socket.receive(target, policy);
  if (image.hasDeltas)
    bytes += static_cast<int64_t>(sizeof header + target.size());
  return {&part, header};
}

void Fetcher::settle(std::span<const Arrival> arrivals) {
  std::unique_lock lock(decoders.mutex, std::try_to_lock);
  if (lock)
    decoders.pool.forEach(std::ssize(arrivals),
                          [&](int64_t index) { decode(arrivals[index]); });
  else
    for (Arrival arrival : arrivals)
      decode(arrival);
  // In order, and only now: after a failure, those that follow are taken again.
  for (Arrival arrival : arrivals)
    image.complete(*arrival.part);
}

void Fetcher::decode(Arrival arrival) {
  Part &part = *arrival.part;
  int32_t length = arrival.header.length;
  part.base = std::exchange(part.digest, 0);
  part.delta = {};
  part.changes.reset();
  if (length == 0) {
    part.changes.emplace();
  } else if (length > 0) {
    std::span<std::byte> spare = image.spareOf(part);
    part.delta = spare.first(length);
    spare = spare.subspan(roundUp(length, sizeof(Change)));
    std::span room(reinterpret_cast<Change *>(spare.data()),
                   spare.size() / sizeof(Change));
    std::optional<int64_t> count =
        applyDelta(part.delta, image.bytesOf(part), part.width, room);
    if (!count)
      throw Error(ErrorKind::Mismatch, "a delta has come damaged");
    if (*count <= std::ssize(room))
      part.changes = room.first(*count);
  }
  if ((length == 0 ? part.base : digestOf(image.bytesOf(part))) !=
      arrival.header.digest)
    throw Error(ErrorKind::Mismatch, "a part has come damaged");
  part.digest = arrival.header.digest;
}

} // namespace reshard
