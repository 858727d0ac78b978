// Streams of bits, lowest first, that never leave their buffers.

#ifndef RESHARD_RUNTIME_DELTA_BITS_H
#define RESHARD_RUNTIME_DELTA_BITS_H

#include "runtime/delta/Scans.h"

#include <bit>
#include <cstring>

namespace reshard {

/// The most bits that one call writes or shows.
inline constexpr int mostBits = 56;

constexpr uint64_t lowBits(uint64_t value, int count) {
  return value & ((uint64_t{1} << count) - 1);
}

class BitWriter {
public:
  /// It needs 8 bytes more than it fills.
  explicit BitWriter(std::span<std::byte> out)
      : data(out.data()), limit(std::ssize(out) - 8) {}

  /// `value` has no bit set beyond `count`.
  void put(uint64_t value, int count) {
    if (isFull())
      return;
    held |= value << numHeld;
    numHeld += count;
    std::memcpy(data + filled, &held, sizeof held);
    filled += numHeld / 8;
    held >>= numHeld & ~7;
    numHeld %= 8;
  }
  /// So many zeros, and a one.
  void putUnary(int64_t zeros) {
    for (; zeros >= mostBits; zeros -= mostBits)
      put(0, mostBits);
    put(uint64_t{1} << zeros, static_cast<int>(zeros) + 1);
  }
  /// Elias's gamma code of a value from 1 up: in unary how many bits follow its
  /// highest, and then those.
  void putGamma(uint32_t value) {
    int rest = std::bit_width(value) - 1;
    putUnary(rest);
    put(lowBits(value, rest), rest);
  }

  /// If so, bits may have been dropped.
  bool isFull() const { return filled > limit; }
  int64_t size() const { return filled + (numHeld > 0); }

private:
  std::byte *data;
  int64_t limit;
  int64_t filled = 0;
  uint64_t held = 0;
  int numHeld = 0;
};

/// Past the end it reads zeros.
class BitReader {
public:
  explicit BitReader(Bytes in) : in(in) {}

  /// The next mostBits.
  uint64_t peek() const {
    uint64_t word = 0;
    if (size_t at = position / 8; at + sizeof word <= in.size())
      std::memcpy(&word, in.data() + at, sizeof word);
    else if (at < in.size())
      std::memcpy(&word, in.data() + at, in.size() - at);
    return lowBits(word >> position % 8, mostBits);
  }
  void skip(int count) { position += count; }
  uint64_t take(int count) {
    uint64_t value = lowBits(peek(), count);
    skip(count);
    return value;
  }
  /// The zeros before the next one, or before the end.
  int64_t takeUnary() {
    int64_t zeros = 0;
    for (; peek() == 0; zeros += mostBits) {
      skip(mostBits);
      if (isPastEnd())
        return zeros;
    }
    int last = std::countr_zero(peek());
    skip(last + 1);
    return zeros + last;
  }
  /// 0 for what is no code of 32 bits.
  uint32_t takeGamma() {
    int64_t rest = takeUnary();
    if (rest >= 32)
      return 0;
    return uint32_t{1} << rest | take(static_cast<int>(rest));
  }

  bool isPastEnd() const { return position > 8 * in.size(); }
  /// Whether just the zeros that fill the last byte are left.
  bool isAtEnd() const { return (position + 7) / 8 == in.size() && !peek(); }

private:
  Bytes in;
  size_t position = 0;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_DELTA_BITS_H
