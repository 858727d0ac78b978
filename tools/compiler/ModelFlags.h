// The flags that say what to compile, for the commands that compile.

#ifndef RESHARD_TOOLS_COMPILER_MODELFLAGS_H
#define RESHARD_TOOLS_COMPILER_MODELFLAGS_H

#include "dialect/import/Import.h"
#include "passes/Compiler.h"
#include "tools/compiler/Flags.h"

namespace reshard::cli {

class ModelFlags {
public:
  explicit ModelFlags(llvm::cl::SubCommand &command);

  const std::string &modelPath() const { return model; }
  bool describesLayouts() const { return train.given() || placement.given(); }

  /// Reads the model's config.
  ImportRequest request(const std::string &rollout) const;
  CompileOptions options(CompileOptions defaults = {}) const;

private:
  Operand model;
  TextFlag train;
  TextFlag placement;
  TextFlag staging;
  TextFlag cluster;
  TextFlag offload;
  TextFlag rolloutMemory;
  TextFlag kvCache;
  TextFlag reserve;
  TextFlag device;
  TextFlag deviceMemory;
  TextFlag hostMemory;
  TextFlag trainState;
  TextFlag strategy;
  TextFlag disable;
  Switch background;
  Switch delta;
};

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_MODELFLAGS_H
