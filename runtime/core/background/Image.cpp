#include "runtime/core/background/Image.h"

#include "runtime/core/support/HostUsage.h"
#include "runtime/plan/Images.h"
#include "runtime/plan/Slices.h"

#include <cstring>

namespace reshard {
namespace {

[[noreturn]] void throwGone() {
  throw Error(ErrorKind::Peer, "the version is not here");
}

int64_t mebibytes(int64_t bytes) { return ceilDiv(bytes, int64_t{1} << 20); }

} // namespace

std::vector<StreamEnds> backgroundStreams(const Plan &plan) {
  const RankSets &sets = plan.layouts.rankSets;
  std::vector<StreamEnds> found;
  for (int64_t phase = 0; phase < std::ssize(plan.phases); ++phase)
    for (int64_t index = 0; const Stream &stream : plan.phases[phase].streams) {
      if (plan.phases[phase].background && !stream.moves.empty())
        found.push_back({{phase, index},
                         sets[stream.pack.ranks].front(),
                         sets[stream.unpack.ranks]});
      ++index;
    }
  return found;
}

Image::Image(const Plan &plan, Rank rank, Side side, Device &device)
    : side(side), hasDeltas(plan.mode == SyncMode::Delta) {
  for (const StreamEnds &ends : backgroundStreams(plan)) {
    const Stream &stream = plan.phases[ends.key.first].streams[ends.key.second];
    const Places &places = side == Side::Train ? stream.pack : stream.unpack;
    Ranks ranks = plan.layouts.rankSets[places.ranks];
    if (auto at = std::ranges::find(ranks, rank); at != ranks.end())
      addStream(plan.layouts, stream, ends,
                places.offsetAt(at - ranks.begin()));
  }
  completed.resize(parts.size());
  advanced = std::vector<std::condition_variable>(streams.size());

  HostBuffer buffer = hostBufferOf(plan, rank);
  if (buffer.spare < spareBytes(plan.mode, side, buffer.image))
    refuse("the plan's host buffer is too small for deltas; run `reshard "
           "verify` on it");
  if (buffer.image > 0)
    allocate(buffer, device);
}

void Image::addStream(const Layouts &layouts, const Stream &stream,
                      StreamEnds ends, int64_t offset) {
  int64_t first = std::ssize(parts);
  for (const Slice &slice : slicesOf(layouts, stream.moves)) {
    int width = std::min<int>(byteWidth(slice.move->wire), sizeof(uint32_t));
    int64_t end = offset + roundUp(slice.bytes.hi, streamAlignment);
    if (offset + slice.bytes.hi < end)
      gaps.push_back({offset + slice.bytes.hi, end});
    for (int64_t at = offset + slice.bytes.lo; at < end;) {
      if (std::ssize(parts) == first || parts.back().width != width ||
          parts.back().bytes.size() == partBytes)
        parts.push_back({{at, at}, width, static_cast<Id>(streams.size())});
      Range &bytes = parts.back().bytes;
      at = bytes.hi = std::min(end, bytes.lo + partBytes);
    }
  }
  streams.push_back(
      {ends, offset, {first, std::ssize(parts)}, payloadBytes(stream.moves)});
}

void Image::allocate(const HostBuffer &buffer, Device &device) {
  int64_t image = roundUp(buffer.image, streamAlignment);
  int64_t bytes = image + buffer.spare;
  if (int64_t left = readHostUsage().available.value_or(INT64_MAX);
      bytes > left)
    throw Error(
        ErrorKind::Memory,
        concat("a background sync needs ", mebibytes(bytes),
               " MiB of host memory here, and ", left >> 20, " MiB are left; ",
               hasDeltas && image <= left
                   ? concat("without delta it needs ", mebibytes(image), " MiB")
                   : "put fewer ranks on a host, or use a blocking sync"));
  memory = device.allocateHost(bytes);
  // No sync should wait for pages, or be the one to find that there are none.
  std::memset(memory->data(), 0, bytes);
  data = memory->data();
  spare = data + image;
}

std::span<std::byte> Image::spareOf(const Part &part) const {
  int64_t start = spareBytes(SyncMode::Delta, side, part.bytes.lo);
  return {spare + start, static_cast<size_t>(part.bytes.size() / deltaShare)};
}

const ImageStream &Image::streamOf(StreamKey key) const {
  auto found = std::ranges::lower_bound(streams, key, {}, &ImageStream::key);
  if (found == streams.end() || found->key != key)
    throw Error(ErrorKind::Peer, "the stream is not here");
  return *found;
}

void Image::wake() {
  std::lock_guard lock(mutex);
  for (std::condition_variable &each : advanced)
    each.notify_all();
}

void Image::withdraw() {
  std::unique_lock lock(mutex);
  isServed = false;
  unread.wait(lock, [&] { return readers == 0; });
  lock.unlock();
  wake();
}

void Image::begin(VersionId next) {
  withdraw();
  progress = Clock::now();
  std::lock_guard lock(mutex);
  completed.assign(parts.size(), false);
  version = next;
  isServed = true;
}

void Image::complete(const Part &part) {
  progress = Clock::now();
  std::lock_guard lock(mutex);
  completed[&part - parts.data()] = true;
  advanced[part.stream].notify_all();
}

std::span<Part> Image::missingOf(const ImageStream &stream) {
  std::lock_guard lock(mutex);
  int64_t first = stream.parts.lo;
  while (first < stream.parts.hi && completed[first])
    ++first;
  return partsOf(stream).subspan(first - stream.parts.lo);
}

std::shared_ptr<void> Image::hold(VersionId wanted) {
  std::unique_lock lock(mutex);
  if (!isServed || version != wanted)
    throwGone();
  ++readers;
  lock.unlock();
  return {this, [](Image *image) {
            std::lock_guard lock(image->mutex);
            if (--image->readers == 0)
              image->unread.notify_all();
          }};
}

bool Image::await(VersionId wanted, const Part &part, Clock::time_point asked,
                  const Setup &setup, const Stop &stop) {
  std::unique_lock lock(mutex);
  auto isThere = [&] {
    stop.check();
    if (version.session != wanted.session || version.serial < wanted.serial)
      return false;
    if (!isServed || version != wanted)
      throwGone();
    return static_cast<bool>(completed[&part - parts.data()]);
  };
  if (advanced[part.stream].wait_for(
          lock, std::chrono::duration<double>(setup.beat()), isThere))
    return true;
  // A relay may be about to begin, or be waiting for a silent one of its own.
  if (version == wanted ? secondsSince(progress) > 2 * setup.patience()
                        : secondsSince(asked) > setup.patience() / 2)
    throwGone();
  return false;
}

void Image::serve(Socket &socket, const Setup &setup, const Stop &stop) {
  WaitPolicy policy{setup.timeout};
  auto request = decode<Request>(socket.receiveMessage({setup.patience()}));
  std::span<Part> all = partsOf(streamOf(request.stream));
  if (request.bases.size() > all.size())
    throw Error(ErrorKind::Peer, "the stream is shorter here");
  auto held = [&] { return hold(request.version); };
  auto send = [&](PartHeader header, Bytes bytes) {
    socket.send(std::as_bytes(std::span(&header, 1)), bytes, policy,
                bytes.empty() ? nullptr : std::function(held));
  };
  Clock::time_point asked = Clock::now();
  for (size_t index = 0; const Part &part : all.last(request.bases.size())) {
    while (!await(request.version, part, asked, setup, stop))
      send({PartHeader::wait}, {});
    auto base = static_cast<uint64_t>(request.bases[index++]);
    std::shared_ptr<void> reading = held();
    PartHeader header{PartHeader::whole, part.digest};
    Bytes bytes = bytesOf(part);
    if (base != 0 && (base == part.digest || base == part.base)) {
      bytes = base == part.digest ? Bytes() : part.delta;
      header.length = static_cast<int32_t>(bytes.size());
    }
    reading.reset();
    send(header, bytes);
  }
}

} // namespace reshard
