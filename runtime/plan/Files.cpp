#include "runtime/plan/Files.h"

#include "runtime/plan/Error.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <random>
#include <unistd.h>

namespace reshard {
namespace {

namespace fs = std::filesystem;

/// FlatBuffers ends at 2 GiB, and an endless device must not fill memory.
constexpr size_t maxFileBytes = size_t{1} << 30;

using File = std::unique_ptr<FILE, decltype([](FILE *file) {
                               if (file != stdin && file != stdout)
                                 std::fclose(file);
                             })>;

bool writeAll(const File &file, std::string_view bytes) {
  return file &&
         std::fwrite(bytes.data(), 1, bytes.size(), file.get()) ==
             bytes.size() &&
         std::fflush(file.get()) == 0;
}

[[noreturn]] void fail(const char *verb, const fs::path &path, int code) {
  refuse("cannot ", verb, " ", path.string(), ": ", std::strerror(code));
}

} // namespace

std::string readFile(const fs::path &path) {
  File file(path == standardStream ? stdin : std::fopen(path.c_str(), "rbe"));
  if (!file)
    fail("read", path, errno);
  std::string bytes;
  std::array<char, 65536> block;
  while (!std::feof(file.get())) {
    bytes.append(block.data(),
                 std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()))
      fail("read", path, errno);
    if (bytes.size() > maxFileBytes)
      refuse(path.string(), " is larger than 1 GiB; is it the right file?");
  }
  return bytes;
}

void writeFileAtomically(const fs::path &path, std::string_view bytes) {
  // A pipe or a device must be written to, not replaced.
  std::error_code unknown;
  if (path == standardStream || fs::is_other(path, unknown)) {
    File file(path == standardStream ? stdout : std::fopen(path.c_str(), "we"));
    if (!writeAll(file, bytes))
      fail("write", path, errno);
    return;
  }

  fs::path target = fs::weakly_canonical(path, unknown);
  if (unknown)
    fail("write", path, unknown.value());
  fs::path temporary =
      target.parent_path() / concat(".", std::random_device()(), ".tmp");
  File file(std::fopen(temporary.c_str(), "wbxe"));
  if (!file)
    fail("write", path, errno);
  if (!writeAll(file, bytes) || fsync(fileno(file.get())) != 0 ||
      std::rename(temporary.c_str(), target.c_str()) != 0) {
    int code = errno;
    fs::remove(temporary, unknown);
    fail("write", path, code);
  }
}

} // namespace reshard
