// The flags that say what to compile, for the commands that compile.

#ifndef RESHARD_TOOLS_COMPILER_MODELFLAGS_H
#define RESHARD_TOOLS_COMPILER_MODELFLAGS_H

#include "dialect/import/Import.h"
#include "passes/Compiler.h"
#include "tools/compiler/Commands.h"

namespace reshard::cli {

/// A flag that takes text, which is parsed later to give better messages.
class TextFlag : public llvm::cl::opt<std::string> {
public:
  TextFlag(llvm::cl::SubCommand &command, llvm::StringRef name,
           llvm::StringRef placeholder, llvm::StringRef help)
      : opt(name, llvm::cl::value_desc(placeholder), llvm::cl::desc(help),
            llvm::cl::sub(command), llvm::cl::cat(flagCategory())) {}

  bool given() const { return getNumOccurrences() > 0; }
  /// As typed, such as `--staging`.
  std::string spelling() const { return "--" + ArgStr.str(); }

  std::optional<int64_t> bytes() const;
  /// The index of the value among `choices`.
  std::optional<size_t> choice(std::span<const std::string_view> choices) const;
};

class ModelFlags {
public:
  explicit ModelFlags(llvm::cl::SubCommand &command);

  const std::string &modelPath() const { return model; }
  bool describesLayouts() const { return train.given() || placement.given(); }

  /// Reads the model's config.
  ImportRequest request(const std::string &rollout) const;
  CompileOptions options() const;

private:
  llvm::cl::opt<std::string> model;
  TextFlag train;
  TextFlag placement;
  TextFlag staging;
  TextFlag cluster;
  TextFlag offload;
  TextFlag rolloutMemory;
  TextFlag kvCache;
  TextFlag reserve;
  TextFlag deviceMemory;
  TextFlag hostMemory;
  TextFlag trainState;
  TextFlag strategy;
  TextFlag disable;
};

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_MODELFLAGS_H
