// The key-value store through which ranks meet.

#ifndef RESHARD_RUNTIME_CORE_STORE_H
#define RESHARD_RUNTIME_CORE_STORE_H

#include <cstdint>
#include <optional>
#include <string>

namespace reshard {

/// No call waits for another rank; the executor polls. It calls from a thread
/// of its own, so that a frozen server cannot hold it past its deadline, and
/// reports any exception as the loss of a peer.
class Store {
public:
  virtual ~Store() = default;

  /// Values are bytes. A key may be set again.
  virtual void set(const std::string &key, const std::string &value) = 0;
  /// Returns nothing if the key is absent.
  virtual std::optional<std::string> get(const std::string &key) = 0;
  /// Adds to a counter that starts at 0, atomically, and returns the sum.
  virtual int64_t add(const std::string &key, int64_t amount) = 0;
  /// Removes a value or a counter, if it is there.
  virtual void erase(const std::string &key) = 0;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_STORE_H
