// The subcommands of the compiler. Each registers its own flags.

#ifndef RESHARD_TOOLS_COMPILER_COMMANDS_H
#define RESHARD_TOOLS_COMPILER_COMMANDS_H

#include "tools/compiler/Flags.h"

namespace reshard::cli {

llvm::cl::SubCommand &compileCommand();
llvm::cl::SubCommand &verifyCommand();
llvm::cl::SubCommand &explainCommand();
llvm::cl::SubCommand &suggestCommand();

void runCompile();
void runVerify();
void runExplain();
void runSuggest();

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_COMMANDS_H
