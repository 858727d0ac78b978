// A store that forked processes share: a folder with a file for each key.

#ifndef RESHARD_TEST_RUNTIME_FILESTORE_H
#define RESHARD_TEST_RUNTIME_FILESTORE_H

#include "runtime/core/Store.h"

#include <filesystem>

namespace reshard::test {

class FileStore final : public Store {
public:
  /// Makes a temporary folder, which the destructor removes.
  FileStore();
  ~FileStore() override;

  void set(const std::string &key, const std::string &value) override;
  std::optional<std::string> get(const std::string &key) override;
  int64_t add(const std::string &key, int64_t amount) override;
  void erase(const std::string &key) override;

  int64_t countKeys() const;
  /// Makes every later call in this process throw.
  void disconnect() { connected = false; }

private:
  std::filesystem::path pathOf(std::string key) const;

  std::filesystem::path folder;
  bool connected = true;
};

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_FILESTORE_H
