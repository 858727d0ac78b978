#include "runtime/delta/Delta.h"

#include "runtime/delta/Bits.h"

#include <algorithm>
#include <array>

namespace reshard {
namespace {

/// With more than one change in so many elements, sending them all is quicker.
constexpr int64_t sparseness = 4;

/// The best for gaps that are geometrically distributed.
int riceParameter(int64_t elements, int64_t changes) {
  return std::bit_width(static_cast<uint64_t>((elements - changes) / changes) |
                        1) -
         1;
}

template <typename Word> Word load(const std::byte *array, int64_t index) {
  Word word;
  std::memcpy(&word, array + index * sizeof word, sizeof word);
  return word;
}

/// A change as it is coded.
struct Step {
  int64_t gap = 0;
  bool isDown = false;
  uint32_t magnitude = 0;
};

inline void putStep(BitWriter &out, Step step, int rice) {
  int64_t quotient = step.gap >> rice;
  int rest = std::bit_width(step.magnitude) - 1;
  uint64_t middle = lowBits(step.gap, rice) | uint64_t{step.isDown} << rice;
  if (int64_t length = quotient + rice + 2 * int64_t{rest} + 3;
      length <= mostBits) {
    uint64_t gamma = (lowBits(step.magnitude, rest) << 1 | 1) << rest;
    return out.put(((gamma << (rice + 1) | middle) << 1 | 1) << quotient,
                   static_cast<int>(length));
  }
  out.putUnary(quotient);
  out.put(middle, rice + 1);
  out.putGamma(step.magnitude);
}

inline Step takeStep(BitReader &in, int rice) {
  uint64_t bits = in.peek();
  // The bit above those that are shown keeps both counts in range.
  constexpr uint64_t stop = uint64_t{1} << mostBits;
  int quotient = std::countr_zero(bits | stop);
  uint64_t middle = bits >> (quotient + 1);
  uint64_t gamma = middle >> (rice + 1);
  int rest = std::countr_zero(gamma | stop);
  if (int length = quotient + rice + 2 * rest + 3; length <= mostBits) {
    in.skip(length);
    return {static_cast<int64_t>(quotient << rice | lowBits(middle, rice)),
            (middle >> rice & 1) != 0,
            static_cast<uint32_t>(uint64_t{1} << rest |
                                  lowBits(gamma >> (rest + 1), rest))};
  }
  Step step{in.takeUnary() << rice};
  step.gap |= static_cast<int64_t>(in.take(rice));
  step.isDown = in.take(1) != 0;
  step.magnitude = in.takeGamma();
  return step;
}

template <typename Word>
void putBlock(BitWriter &writer, const std::byte *before,
              const std::byte *after, int64_t elements,
              std::span<const uint16_t> positions) {
  // A local copy stays in registers, which stores of bytes could not reach.
  BitWriter out = writer;
  int rice = riceParameter(elements, std::ssize(positions));
  int64_t next = 0;
  for (int64_t at : positions) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to extend.
    int64_t difference = static_cast<std::make_signed_t<Word>>(
        load<Word>(after, at) - load<Word>(before, at));
    putStep(out,
            {at - next, difference < 0,
             static_cast<uint32_t>(std::abs(difference))},
            rice);
    next = at + 1;
  }
  writer = out;
}

/// From a few samples, so that a dense step costs next to nothing here.
bool looksDense(Bytes before, Bytes after, int width, const Scans &scans) {
  constexpr int64_t samples = 16, length = 64;
  int64_t total = std::ssize(after) / width, changed = 0;
  if (total < blockElements)
    return false;
  std::array<uint16_t, length + positionSlack> positions{};
  for (int64_t sample = 0; sample < samples; ++sample) {
    int64_t at = sample * total / samples * width;
    changed += scans.findChanges(&before[at], &after[at], length, width,
                                 positions.data());
  }
  return changed > samples * length / sparseness;
}

template <typename Word>
std::optional<int64_t> encodeWords(Bytes before, Bytes after,
                                   std::span<std::byte> delta,
                                   const Scans &scans) {
  constexpr int64_t width = sizeof(Word);
  // Filling it first would cost as much as a small array's scan.
  std::array<uint16_t, blockElements + positionSlack> positions;
  BitWriter out(delta);
  int64_t total = std::ssize(after) / width, allowed = total / sparseness;
  for (int64_t first = 0; first < total; first += blockElements) {
    int64_t elements = std::min(blockElements, total - first);
    const std::byte *old = before.data() + first * width;
    const std::byte *now = after.data() + first * width;
    int64_t count =
        scans.findChanges(old, now, elements, width, positions.data());
    allowed -= count;
    if (allowed < 0 || out.isFull())
      return std::nullopt;
    out.putGamma(count + 1);
    if (count > 0)
      putBlock<Word>(out, old, now, elements,
                     std::span(positions).first(count));
  }
  return out.isFull() ? std::nullopt : std::optional(out.size());
}

template <typename Word>
std::optional<int64_t> applyWords(Bytes delta, std::span<std::byte> array,
                                  std::span<Change> changes) {
  constexpr int64_t width = sizeof(Word);
  BitReader in(delta);
  int64_t total = std::ssize(array) / width, applied = 0;
  for (int64_t first = 0; first < total; first += blockElements) {
    int64_t end = std::min(first + blockElements, total);
    int64_t count = int64_t{in.takeGamma()} - 1;
    if (count < 0 || count > end - first || in.isPastEnd())
      return std::nullopt;
    int rice = count > 0 ? riceParameter(end - first, count) : 0;
    for (int64_t at = first; count > 0; --count, ++at, ++applied) {
      Step step = takeStep(in, rice);
      at += step.gap;
      if (at >= end || step.magnitude == 0)
        return std::nullopt;
      // All ones negates, without a branch that would fail every other time.
      uint32_t sign = 0U - static_cast<uint32_t>(step.isDown);
      auto word = static_cast<Word>(load<Word>(array.data(), at) +
                                    ((step.magnitude ^ sign) - sign));
      std::memcpy(&array[at * width], &word, width);
      if (applied < std::ssize(changes))
        changes[applied] = {static_cast<uint32_t>(at * width), word};
    }
  }
  return in.isAtEnd() ? std::optional(applied) : std::nullopt;
}

} // namespace

std::optional<int64_t> encodeDelta(Bytes before, Bytes after, int width,
                                   std::span<std::byte> delta,
                                   const Scans &scans) {
  if (looksDense(before, after, width, scans))
    return std::nullopt;
  auto *encode = width == 1   ? encodeWords<uint8_t>
                 : width == 2 ? encodeWords<uint16_t>
                              : encodeWords<uint32_t>;
  return encode(before, after, delta, scans);
}

std::optional<int64_t> applyDelta(Bytes delta, std::span<std::byte> array,
                                  int width, std::span<Change> changes) {
  auto *apply = width == 1   ? applyWords<uint8_t>
                : width == 2 ? applyWords<uint16_t>
                             : applyWords<uint32_t>;
  return apply(delta, array, changes);
}

} // namespace reshard
