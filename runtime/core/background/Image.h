// A rank's weights in host memory, as parts that others can fetch.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_IMAGE_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_IMAGE_H

#include "runtime/core/Device.h"
#include "runtime/core/background/Protocol.h"
#include "runtime/delta/Delta.h"

#include <condition_variable>
#include <mutex>

namespace reshard {

/// A stretch of a stream whose elements have one width. Whoever fills it has it
/// to itself until Image::complete.
struct Part {
  /// In the image.
  Range bytes;
  int width = 1;
  /// An index into the image's streams.
  Id stream = noId;

  /// Of the bytes that it has, or 0 if that is not known.
  uint64_t digest = 0;
  /// If not 0, the digest of the bytes that `delta` turns into these.
  uint64_t base = 0;
  Bytes delta;
  /// What that delta changes, if an engine has room for the list.
  std::optional<std::span<const Change>> changes;
};

struct StreamEnds {
  StreamKey key;
  Rank origin = 0;
  Ranks takers;
};

/// Those that the plan has in full, which for a rank's part are its own.
std::vector<StreamEnds> backgroundStreams(const Plan &plan);

struct ImageStream : StreamEnds {
  /// Where it starts in the image.
  int64_t offset = 0;
  /// A range of the image's parts.
  Range parts;
  int64_t payload = 0;
};

class Image {
public:
  /// Takes the rank's host buffer. Throws a memory error if there is no room.
  Image(const Plan &plan, Rank rank, Side side, Device &device);

  /// The two halves of the host buffer. A trainer with deltas swaps them.
  std::byte *data = nullptr;
  std::byte *spare = nullptr;
  std::span<std::byte> bytesOf(const Part &part) const {
    return {data + part.bytes.lo, data + part.bytes.hi};
  }
  /// Where the part's delta is kept.
  std::span<std::byte> spareOf(const Part &part) const;
  std::span<Part> partsOf(const ImageStream &stream) {
    return std::span(parts).subspan(stream.parts.lo, stream.parts.size());
  }
  const ImageStream &streamOf(StreamKey key) const;

  /// Serves nothing any more. On return nobody reads the memory.
  void withdraw();
  /// Withdraws, and serves each part as `version` once it is complete.
  void begin(VersionId version);
  void complete(const Part &part);
  /// Its parts that are yet to be completed, from the first such.
  std::span<Part> missingOf(const ImageStream &stream);

  /// When it last began a version or completed a part.
  Clock::time_point lastProgress() const { return progress; }

  /// Answers a request. Throws if it does not have that version, and is not
  /// about to.
  void serve(Socket &socket, const Setup &setup, const Stop &stop);
  /// Has `serve` look at its `stop`.
  void wake();

  const Side side;
  const bool hasDeltas;
  std::vector<ImageStream> streams;
  std::vector<Part> parts;
  /// What lies between slices, and has to be zero.
  std::vector<Range> gaps;

private:
  void addStream(const Layouts &layouts, const Stream &stream, StreamEnds ends,
                 int64_t offset);
  void allocate(const HostBuffer &buffer, Device &device);
  /// Keeps `withdraw` waiting. Throws unless `wanted` is served.
  std::shared_ptr<void> hold(VersionId wanted);
  /// False if it has to be waited for longer.
  bool await(VersionId wanted, const Part &part, Clock::time_point asked,
             const Setup &setup, const Stop &stop);

  std::unique_ptr<Memory> memory;
  std::atomic<Clock::time_point> progress;

  std::mutex mutex;
  /// The last that it has begun.
  VersionId version;
  bool isServed = false;
  std::vector<bool> completed;
  /// By stream.
  std::vector<std::condition_variable> advanced;
  int readers = 0;
  std::condition_variable unread;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_IMAGE_H
