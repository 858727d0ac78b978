#include "runtime/core/meeting/Coordinator.h"

#include <unistd.h>

namespace reshard {

/// How long a process that closes waits for each answer of the store.
constexpr double leavingSeconds = 1;

static Membership joinAs(Member self, const SharedMemory &block,
                         StoreClient &store, const std::string &name,
                         const Roles &roles) {
  self.host = concat(hostIdentity(), '/', self.host);
  self.pid = getpid();
  self.controlBlock = block.handle();
  store.prefix = prefixOf(name);
  return join(store, roles, self);
}

Coordinator::Coordinator(std::shared_ptr<Store> store, const std::string &name,
                         const WaitPolicy &policy, const Roles &roles,
                         Member self, int64_t numAddresses)
    : Coordinator(makeControlBlock(numAddresses), std::move(store), name,
                  policy, roles, std::move(self)) {}

Coordinator::Coordinator(std::unique_ptr<SharedMemory> block,
                         std::shared_ptr<Store> sharedStore,
                         const std::string &name, const WaitPolicy &callers,
                         const Roles &roles, Member self)
    : policy(callers), store(std::move(sharedStore), policy),
      members(joinAs(std::move(self), *block, store, name, roles)),
      host(members, std::move(block)), watchdog(store, members, host),
      barrier(store, members, host, watchdog, watchful) {
  watchful = {policy.seconds, [this] {
                if (policy.interrupt)
                  policy.interrupt();
                watchdog.check(barrier.completed());
              }};
}

void Coordinator::meetNeighbours(Rank numRanks) {
  bool complete = false;
  std::optional<Error> refusal = refusalOf([&] { complete = host.open(); });
  host.adopt(barrier.wait({.flag = !complete, .refusal = refusal}), numRanks);
}

void Coordinator::finishBinding() {
  store.sweep();
  // Until they had met, the processes of one host watched the store too.
  if (host.numHosts == 1 && members.index == 0)
    watchdog.clearStore();
}

Coordinator::~Coordinator() {
  if (host.own().state == ControlBlock::Failed)
    return;
  // The store may have gone with the process that served it.
  refusalOf([&] {
    store.policy = {leavingSeconds};
    store.sweep();
    if (host.numHosts > 1 && watchdog.leave(barrier.completed()))
      store.erase(barrier.lastKey());
  });
}

} // namespace reshard
