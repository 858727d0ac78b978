// A stand-in for the network between hosts, on local sockets.

#ifndef RESHARD_TEST_RUNTIME_SOCKETNETWORK_H
#define RESHARD_TEST_RUNTIME_SOCKETNETWORK_H

#include "runtime/cpu/Network.h"

namespace reshard::test {

std::unique_ptr<Network> connectSockets(const TransportSetup &setup);

} // namespace reshard::test

#endif // RESHARD_TEST_RUNTIME_SOCKETNETWORK_H
