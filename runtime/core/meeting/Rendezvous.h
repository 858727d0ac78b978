// How the processes of a binding find each other through the store.

#ifndef RESHARD_RUNTIME_CORE_MEETING_RENDEZVOUS_H
#define RESHARD_RUNTIME_CORE_MEETING_RENDEZVOUS_H

#include "runtime/core/Transport.h"
#include "runtime/core/meeting/Roles.h"
#include "runtime/core/meeting/StoreClient.h"

namespace reshard {

/// What a process tells the others about itself.
struct Member {
  Rank rank = 0;
  bool train = false;
  bool rollout = false;
  /// All members must agree on these three.
  uint64_t checksum = 0;
  std::string replicas;
  std::string device;
  std::string host;
  int32_t pid = 0;
  /// A handle of shared memory.
  std::string controlBlock;
  std::optional<Error> refusal;
  std::vector<TransportSetting> settings;
  /// Of its plan for just these replicas, in a SubsetPoll; 0 if it has none.
  uint64_t subsetChecksum = 0;

  bool fills(Side side) const { return side == Side::Train ? train : rollout; }
};

/// An index into the members.
using Process = int32_t;

/// All the processes of a binding, and this one's place among them.
struct Membership {
  Process size() const { return static_cast<Process>(members.size()); }
  const Member &operator[](Process process) const { return members[process]; }
  const Member &self() const { return members[index]; }
  /// The process in a role, or noId.
  Process processOf(Rank rank, Side side) const;

  /// By rank, with a rank's trainer first.
  std::vector<Member> members;
  Process index = 0;
  /// The process that has this rank's other side, if that is another.
  Process partner = noId;
};

/// A peer error; `how` completes "rank 3" or "the engine of rank 3".
Error lostMember(const Member &member, std::string_view how);

/// Where the processes of the executors with this name meet.
inline std::string prefixOf(const std::string &name) {
  return concat("reshard/", name.size(), '/', name, '/');
}

/// Meets the other processes. Moves `store` to a prefix that no earlier binding
/// has used. If any member refuses, or they disagree, all throw.
Membership join(StoreClient &store, const Roles &roles, const Member &self);

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_MEETING_RENDEZVOUS_H
