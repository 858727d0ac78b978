// Sizes and times as people write and read them.

#ifndef RESHARD_DIALECT_QUANTITIES_H
#define RESHARD_DIALECT_QUANTITIES_H

#include <cstdint>
#include <string>
#include <string_view>

namespace reshard {

/// Reads `1024`, `256MiB` or `1.5 GB`. Throws an input error that calls the
/// value `what`.
int64_t parseBytes(std::string_view text, std::string_view what);

/// Reads `0.5`, `2ms` or `10us`.
double parseSeconds(std::string_view text, std::string_view what);

/// Prints `1.50 GiB`.
std::string formatBytes(int64_t bytes);

/// Prints `18.2 ms`.
std::string formatSeconds(double seconds);

} // namespace reshard

#endif // RESHARD_DIALECT_QUANTITIES_H
