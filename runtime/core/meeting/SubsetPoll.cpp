#include "runtime/core/meeting/SubsetPoll.h"

#include "runtime/core/support/System.h"

namespace reshard {

SubsetPoll::SubsetPoll(std::shared_ptr<Store> sharedStore,
                       const std::string &name, const WaitPolicy &policy,
                       const Roles &roles, Member self)
    : store(std::move(sharedStore), policy) {
  // It has no control block, but two that claim one rank must differ.
  self.controlBlock = concat(randomWord());
  // Those that bind all engines are there too, and so hear that they disagree.
  store.prefix = prefixOf(name);
  unanimous = std::ranges::all_of(
      join(store, roles, self).members, [&](const Member &member) {
        return member.subsetChecksum != 0 &&
               member.subsetChecksum == self.subsetChecksum;
      });
}

} // namespace reshard
