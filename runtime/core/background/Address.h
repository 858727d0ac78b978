// The address at which other hosts reach this one.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_ADDRESS_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_ADDRESS_H

#include <string>

namespace reshard {

/// Chooses as BackgroundOptions::address says, and returns it in numeric form.
std::string ownAddress(const std::string &given);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_ADDRESS_H
