#include "runtime/core/background/Server.h"

#include "runtime/core/background/Address.h"
#include "runtime/core/support/System.h"

#include <csignal>
#include <pthread.h>
#include <sched.h>

namespace reshard {

std::jthread startInBackground(std::function<void()> work) {
  return std::jthread([work = std::move(work)] {
    sigset_t signals;
    sigemptyset(&signals);
    for (int signal : {SIGINT, SIGTERM, SIGALRM, SIGCHLD})
      sigaddset(&signals, signal);
    pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    sched_param priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &priority);
    try {
      work();
    } catch (const std::exception &) { // NOLINT(bugprone-empty-catch)
      // Its peer sees the connection close.
    }
  });
}

int deltaThreads() {
  // More would only wait for memory, which the host's other ranks use too.
  constexpr int most = 8;
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0
             ? std::min(CPU_COUNT(&cores), most)
             : most;
}

Server::Server(const Setup &setup, Stop &stop, Handler handle)
    : setup(setup), stop(stop), handle(std::move(handle)),
      listener(ownAddress(setup.address)),
      own{setup.rank, setup.host, listener.endpoint(), randomWord()},
      acceptor(startInBackground([this] {
        while (true)
          accept();
      })) {}

void Server::accept() try {
  std::optional<Socket> socket = listener.accept(stop);
  connections.remove_if(
      [](const Connection &each) { return each.ended.load(); });
  if (!socket)
    return;
  Connection &connection = connections.emplace_back();
  std::shared_ptr<Socket> owned(new Socket(std::move(*socket)),
                                [&connection](Socket *spent) {
                                  delete spent;
                                  connection.ended = true;
                                });
  connection.thread = startInBackground([this, owned = std::move(owned)] {
    handle(*owned, answer(*owned, own.token, {setup.patience()}));
  });
} catch (const std::exception &) {
  // Descriptors or threads have run out, and the peer will try again.
  stop.sleep(setup.beat());
}

} // namespace reshard
