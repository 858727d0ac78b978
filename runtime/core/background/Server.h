// Takes connections, each on a thread of its own.

#ifndef RESHARD_RUNTIME_CORE_BACKGROUND_SERVER_H
#define RESHARD_RUNTIME_CORE_BACKGROUND_SERVER_H

#include "runtime/core/background/Protocol.h"

#include <list>

namespace reshard {

/// Starts a thread that leaves Ctrl-C to the others and, when it wakes, does
/// not push the caller's work off its core. What `work` throws ends the thread.
std::jthread startInBackground(std::function<void()> work);

/// How many threads a rank's deltas may use.
int deltaThreads();

class Server {
public:
  using Handler = std::function<void(Socket &, Purpose)>;

  Server(const Setup &setup, Stop &stop, Handler handle);
  /// Requests the stop, and waits for the handlers.
  ~Server() { stop.request(); }

  const Contact &contact() const { return own; }

private:
  struct Connection {
    std::atomic<bool> ended = false;
    std::jthread thread;
  };

  void accept();

  const Setup &setup;
  Stop &stop;
  Handler handle;
  Listener listener;
  Contact own;
  std::list<Connection> connections;
  std::jthread acceptor;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BACKGROUND_SERVER_H
