// The one exception type that the compiler and the runtime throw.

#ifndef RESHARD_RUNTIME_PLAN_ERROR_H
#define RESHARD_RUNTIME_PLAN_ERROR_H

#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace reshard {

enum class ErrorKind { Input, Binding, Peer, Timeout, Memory, Mismatch };

class Error : public std::runtime_error {
public:
  Error(ErrorKind kind, const std::string &message, std::vector<int> peers = {})
      : std::runtime_error(message), kind(kind), peers(std::move(peers)) {}

  ErrorKind kind;
  /// The ranks at fault, where they are known.
  std::vector<int> peers;
  /// False once a failed run may have written part of the rollout's weights.
  bool weightsIntact = true;
};

/// Streams `parts` into one string.
template <typename... Parts> std::string concat(const Parts &...parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

/// Throws an input error whose message is `parts`.
template <typename... Parts> [[noreturn]] void refuse(const Parts &...parts) {
  throw Error(ErrorKind::Input, concat(parts...));
}

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_ERROR_H
