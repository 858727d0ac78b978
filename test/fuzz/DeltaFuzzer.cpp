// An input's first three bytes give an array's width and length. The rest is
// taken as a delta of that array, and then as changes to make and encode.

#include "runtime/delta/Delta.h"
#include "test/fuzz/Seeds.h"

using namespace reshard;

namespace {

using Array = std::vector<std::byte>;

Array encodeWith(const Scans &scans, Bytes before, Bytes after, int width) {
  Array delta(after.size() / 2);
  delta.resize(encodeDelta(before, after, width, delta, scans).value_or(0));
  delta.shrink_to_fit();
  return delta;
}

void requireRoundTrip(Array before, const Array &after, int width) {
  Array delta = encodeWith(bestScans(), before, after, width);
  if (delta != encodeWith(scalarScans(), before, after, width))
    std::abort();
  if (!delta.empty() && (!applyDelta(delta, before, width) || before != after))
    std::abort();
}

} // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" int LLVMFuzzerInitialize(int *, char ***) {
  for (char kind : {0, 1, 2}) {
    Array before(size_t{0x8100} << kind), after = before;
    for (size_t at = 5; at < after.size(); at += at / 3 + 1)
      after[at] = static_cast<std::byte>(at);
    Array delta = encodeWith(bestScans(), before, after, 1 << kind);
    test::addSeed(std::string{kind, '\x81', 0}.append(
        reinterpret_cast<const char *>(delta.data()), delta.size()));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 3)
    return 0;
  int width = 1 << data[0] % 3;
  const Array before(static_cast<size_t>(data[1] << 8 | data[2]) * width);
  Bytes rest = std::as_bytes(std::span(data, size)).subspan(3);

  Array after = before;
  std::vector<Change> changes(data[0] / 3);
  if (applyDelta(rest, after, width, changes))
    requireRoundTrip(before, after, width);

  // The encoder is slow under the sanitizers, and the decoder matters more.
  if (size % 16 != 0)
    return 0;
  after = before;
  for (size_t i = 0, at = 0; i + 1 < rest.size() && !after.empty(); i += 2) {
    at += std::to_integer<size_t>(rest[i]) * std::to_integer<size_t>(rest[i]);
    after[at % after.size()] = rest[i + 1];
  }
  requireRoundTrip(before, after, width);
  return 0;
}
// NOLINTEND(readability-identifier-naming)
