// A report's forms for a browser.

#ifndef RESHARD_TOOLS_COMPILER_PICTURES_H
#define RESHARD_TOOLS_COMPILER_PICTURES_H

#include "tools/compiler/Report.h"

namespace reshard::cli {

/// One page that loads nothing else.
std::string reportAsHtml(const Report &report);

/// The simulated rounds, on the lanes that a real run's trace has.
std::string reportAsTrace(const Report &report);

} // namespace reshard::cli

#endif // RESHARD_TOOLS_COMPILER_PICTURES_H
