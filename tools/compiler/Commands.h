// The subcommands of the compiler. Each registers its own flags.

#ifndef RESHARD_TOOLS_COMPILER_COMMANDS_H
#define RESHARD_TOOLS_COMPILER_COMMANDS_H

#include "llvm/Support/CommandLine.h"

#include <stdexcept>

namespace reshard::cli {

/// A command line that cannot mean anything, whatever the files hold.
class UsageError : public std::runtime_error {
public:
  using std::runtime_error::runtime_error;
};

/// Keeps LLVM's own flags out of `--help`.
llvm::cl::OptionCategory &flagCategory();

llvm::cl::SubCommand &compileCommand();
llvm::cl::SubCommand &verifyCommand();
llvm::cl::SubCommand &explainCommand();

void runCompile();
void runVerify();
void runExplain();

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_COMMANDS_H
