// Commits a delta by writing only what has changed, where the engine's tensors
// are in host memory.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_PATCHER_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_PATCHER_H

#include "runtime/core/binding/Binding.h"

namespace reshard {

/// It trusts nothing about the tensors: it hashes each part there, and
/// writes the part whole unless they held the delta's base.
class Patcher {
public:
  /// The device must have host threads.
  explicit Patcher(Binding &binding);

  /// Whether that is likely to be quicker than writing all of the image.
  bool pays() const;
  /// Writes all that the image has for the engine's own tensors.
  void write();
  /// After any commit, which leaves the tensors with what the image has.
  void noteWritten();

private:
  /// Rows of a tensor that follow each other in the image.
  struct Rows {
    /// From the start of the part.
    int64_t offset = 0;
    int64_t bytes = 0;
    Copy copy;
  };
  struct Target {
    const Part *part = nullptr;
    /// Empty unless the tensors hold the image's very bytes.
    std::vector<Rows> rows;
    /// The batch that writes it whole, or noId.
    Id whole = noId;
    uint64_t written = 0;
  };

  void addStream(const ImageStream &stream, CopyBuilder &builder,
                 CopyTable &table);
  static bool isPromising(const Target &target);
  bool patch(const Target &target) const;

  Binding &binding;
  std::vector<Target> targets;
  std::unique_ptr<Program> program;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_PATCHER_H
