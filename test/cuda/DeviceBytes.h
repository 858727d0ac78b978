// Device memory that tests fill and read from the host.

#ifndef RESHARD_TEST_CUDA_DEVICEBYTES_H
#define RESHARD_TEST_CUDA_DEVICEBYTES_H

#include "runtime/core/Device.h"

#include <vector>

namespace reshard::test {

using Bytes = std::vector<std::byte>;

inline const WaitPolicy patient{60, {}};

/// Waits for all that `lane` has been given.
inline void drain(Device &device, Lane lane,
                  const WaitPolicy &policy = patient) {
  std::unique_ptr<Event> event = device.createEvent(false);
  device.record(lane, *event);
  device.wait(*event, policy);
}

inline void write(Device &device, std::byte *target, const Bytes &bytes) {
  device.copy(Lane::Host, target, bytes.data(), bytes.size());
  drain(device, Lane::Host);
}

inline std::unique_ptr<Memory> upload(Device &device, const Bytes &bytes) {
  std::unique_ptr<Memory> memory = device.allocate(bytes.size());
  write(device, memory->data(), bytes);
  return memory;
}

inline Bytes read(Device &device, const std::byte *source, int64_t count) {
  Bytes bytes(count);
  device.copy(Lane::Host, bytes.data(), source, count);
  drain(device, Lane::Host);
  return bytes;
}

inline Bytes download(Device &device, const Memory &memory) {
  return read(device, memory.data(), memory.size());
}

inline Bytes filled(int64_t count, int value) {
  return Bytes(count, static_cast<std::byte>(value));
}

/// A copy of `bytes` bytes from base `from` to base `to`.
inline Copy byteCopy(int32_t from, int32_t to, int64_t bytes) {
  return {.shape = {1, 1, bytes},
          .source = {from, 0, {0, 0, 1}},
          .target = {to, 0, {0, 0, 1}}};
}

} // namespace reshard::test

#endif // RESHARD_TEST_CUDA_DEVICEBYTES_H
