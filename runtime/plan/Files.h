// Whole-file input and output. Failures are input errors that name the path.

#ifndef RESHARD_RUNTIME_PLAN_FILES_H
#define RESHARD_RUNTIME_PLAN_FILES_H

#include <filesystem>
#include <string>
#include <string_view>

namespace reshard {

/// The path that stands for standard input or output.
inline constexpr std::string_view standardStream = "-";

std::string readFile(const std::filesystem::path &path);

/// Leaves either the old file or the whole new one at `path`.
void writeFileAtomically(const std::filesystem::path &path,
                         std::string_view bytes);

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_FILES_H
