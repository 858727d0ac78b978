// The process in the first role leads. Keys of earlier bindings, finished or
// not, may still be in the store, and a restarted process has no count of them.
// So each follower says hello with a random word, and believes only a reply
// that repeats it. The reply names a random session, under which all else goes.

#include "runtime/core/meeting/Rendezvous.h"

#include "runtime/core/meeting/Refusal.h"
#include "runtime/core/support/Serialization.h"
#include "runtime/core/support/System.h"

namespace reshard {
namespace {

constexpr const char *memberListKey = "members";

std::string keyOf(std::string_view what, Role role) {
  return concat(what, '/', role.rank, '/', sideName(role.side));
}

void encode(Encoder &out, const Member &member) {
  out.number(member.rank).number(member.train).number(member.rollout);
  out.number(member.checksum).text(member.replicas).text(member.device);
  out.text(member.host).number(member.pid);
  out.text(member.controlBlock).error(member.refusal);
  out.number(std::ssize(member.settings));
  for (const TransportSetting &setting : member.settings)
    out.text(setting.name).text(setting.value).number(setting.perHost);
  out.number(member.subsetChecksum);
}

Member decodeMember(Decoder &in) {
  // A braced list is evaluated from left to right.
  Member member{static_cast<Rank>(in.number()),
                in.number() != 0,
                in.number() != 0,
                static_cast<uint64_t>(in.number()),
                in.text(),
                in.text(),
                in.text(),
                static_cast<int32_t>(in.number()),
                in.text(),
                in.error()};
  for (int64_t left = in.number(); left > 0; --left)
    member.settings.push_back({in.text(), in.text(), in.number() != 0});
  member.subsetChecksum = in.number();
  return member;
}

std::string deviceKind(const Member &member) {
  return member.device.substr(0, member.device.find(':'));
}

/// Why `member` cannot work with `leader`, or with the other process of its
/// rank.
std::optional<std::string> disagreement(const Member &member,
                                        const Member &leader,
                                        const Member &partner) {
  if (member.checksum != leader.checksum)
    return concat("has a different plan from rank ", leader.rank, " (checksum ",
                  std::hex, member.checksum, ", not ", leader.checksum,
                  "); load the same plan everywhere");
  if (member.replicas != leader.replicas)
    return concat("binds replicas ", member.replicas, " but rank ", leader.rank,
                  " binds ", leader.replicas, "; pass the same everywhere");
  if (member.refusal || leader.refusal || partner.refusal)
    return std::nullopt;
  if (deviceKind(member) != deviceKind(leader))
    return concat("has ", deviceKind(member), " tensors but rank ", leader.rank,
                  " has ", deviceKind(leader), " tensors");
  if (&partner != &member && member.train)
    return "two processes bind its train side";
  if (&partner != &member && partner.rollout)
    return "two processes bind its rollout side";
  if (member.host != partner.host)
    return "its two processes must be on one host, as one user, in the same "
           "pid and network namespaces";
  if (member.device != partner.device)
    return concat("its trainer is on ", partner.device, " but its engine on ",
                  member.device, "; two processes of a rank share one device");
  return std::nullopt;
}

std::vector<std::pair<Rank, Error>>
collectRefusals(const std::vector<Member> &members, const Member &leader) {
  std::vector<std::pair<Rank, Error>> refusals;
  std::map<Rank, const Member *> first;
  for (const Member &member : members) {
    const Member &partner = *first.emplace(member.rank, &member).first->second;
    if (auto reason = disagreement(member, leader, partner))
      refusals.emplace_back(member.rank, Error(ErrorKind::Binding, *reason));
    else if (member.refusal)
      refusals.emplace_back(member.rank, *member.refusal);
  }
  return refusals;
}

/// The error for a binding that `empty` roles never joined.
Error absence(const std::vector<Role> &empty, double seconds) {
  std::string message =
      concat("timed out after ", seconds, " s waiting for a process to bind");
  std::vector<Rank> all;
  for (Side side : {Side::Train, Side::Rollout}) {
    std::vector<Rank> ranks;
    for (Role role : empty)
      if (role.side == side)
        ranks.push_back(role.rank);
    if (!ranks.empty())
      message += concat(all.empty() ? " the " : " and the ", sideName(side),
                        " side of ", nameRanks(ranks));
    all.insert(all.end(), ranks.begin(), ranks.end());
  }
  makeSet(all);
  return {ErrorKind::Timeout, message, all};
}

class Leader {
public:
  Leader(StoreClient &store, const Roles &roles, const Member &self)
      : store(store), self(self), empty(roles.all()) {
    admit(self);
  }

  /// Returns the member list: the reason for failing, if any, then the members.
  std::string gather();

  const std::string session = concat(std::hex, randomWord(), '/');

private:
  void admit(const Member &member);
  void serve(Role role);
  bool sweep();

  StoreClient &store;
  const Member &self;
  std::vector<Role> empty;
  std::vector<Member> members;
  /// The last hello that was answered, by key.
  std::map<std::string, std::string> answered;
  size_t announced = 0;
};

void Leader::admit(const Member &member) {
  members.push_back(member);
  std::erase_if(empty, [&](Role role) {
    return role.rank == member.rank && member.fills(role.side);
  });
}

void Leader::serve(Role role) {
  std::string hello = keyOf("hello", role);
  if (answered.contains(hello)) {
    std::string key = session + keyOf("card", role);
    if (std::optional<std::string> card = store.get(key)) {
      Decoder decoder(*card);
      admit(decodeMember(decoder));
      store.erase(key);
      return;
    }
  }
  std::optional<std::string> word = store.get(hello);
  if (word && std::exchange(answered[hello], *word) != *word)
    store.set(keyOf("reply", role), Encoder().text(*word).text(session).bytes);
}

bool Leader::sweep() {
  for (Role role : std::vector(empty))
    serve(role);
  // A follower whose time runs out first can then say who is missing.
  if (std::exchange(announced, empty.size()) != empty.size()) {
    Encoder missing;
    for (Role role : empty)
      missing.number(role.rank).number(static_cast<int64_t>(role.side));
    store.set(session + "missing", missing.bytes);
  }
  return empty.empty();
}

std::string Leader::gather() {
  Deadline deadline(store.policy);
  bool complete =
      pollStore(deadline, std::ssize(empty), [&] { return sweep(); });
  std::ranges::stable_sort(members, {}, [](const Member &member) {
    return std::pair(member.rank, !member.train);
  });
  std::optional<Error> failure;
  if (auto refusals = collectRefusals(members, self); !refusals.empty())
    failure = mergeRefusals(std::move(refusals));
  else if (!complete)
    failure = absence(empty, store.policy.seconds);

  Encoder list;
  list.error(failure);
  if (!failure)
    for (const Member &member : members)
      encode(list, member);
  store.set(session + memberListKey, list.bytes);
  if (failure) {
    // The store often lives in this process, which the error may end.
    WaitPolicy grace{2, store.policy.interrupt};
    Deadline reading(grace);
    if (pollWithin(reading, [&] {
          return store.add(session + "readers", 0) + 1 >= std::ssize(members);
        })) {
      store.erase(session + "readers");
      store.sweep();
    }
  }
  return list.bytes;
}

[[noreturn]] void throwAbsence(StoreClient &store, const Member &self,
                               Role leader) {
  // The leader has its own reason to give, unless it has died.
  Decoder missing(store.get("missing").value_or(""));
  std::vector<Role> empty;
  while (!missing.done())
    empty.push_back({static_cast<Rank>(missing.number()),
                     static_cast<Side>(missing.number())});
  if (empty.empty())
    empty = {leader};
  if (self.refusal)
    throw mergeRefusals({{self.rank, *self.refusal}});
  throw absence(empty, store.policy.seconds);
}

std::string follow(StoreClient &store, const Member &self, Role leader,
                   int64_t followers) {
  Role role{self.rank, self.train ? Side::Train : Side::Rollout};
  std::string word = concat(randomWord());
  store.set(keyOf("hello", role), word);
  Deadline deadline(store.policy);
  bool greeted = pollStore(deadline, followers, [&] {
    Decoder reply(store.get(keyOf("reply", role)).value_or(""));
    if (reply.done() || reply.text() != word)
      return false;
    store.prefix += reply.text();
    return true;
  });
  if (!greeted)
    throwAbsence(store, self, leader);

  Encoder card;
  encode(card, self);
  store.set(keyOf("card", role), card.bytes);
  std::optional<std::string> list;
  if (!pollStore(deadline, followers,
                 [&] { return (list = store.get(memberListKey)).has_value(); }))
    throwAbsence(store, self, leader);
  // The leader has read both the hello and the card.
  store.sweep();
  if (Decoder(*list).error())
    store.add("readers", 1);
  return *list;
}

} // namespace

Process Membership::processOf(Rank rank, Side side) const {
  for (auto at = std::ranges::lower_bound(members, rank, {}, &Member::rank);
       at != members.end() && at->rank == rank; ++at)
    if (at->fills(side))
      return static_cast<Process>(at - members.begin());
  return noId;
}

Error lostMember(const Member &member, std::string_view how) {
  std::string_view who = member.train == member.rollout ? ""
                         : member.train                 ? "the trainer of "
                                                        : "the engine of ";
  return {ErrorKind::Peer,
          concat(who, "rank ", member.rank, ' ', how),
          {member.rank}};
}

Membership join(StoreClient &store, const Roles &roles, const Member &self) {
  Role first = roles.all().front();
  std::string list;
  if (first.rank == self.rank && self.fills(first.side)) {
    Leader leader(store, roles, self);
    list = leader.gather();
    store.prefix += leader.session;
  } else {
    list = follow(store, self, first, roles.numRanks());
  }

  Decoder decoder(std::move(list));
  if (std::optional<Error> failure = decoder.error())
    throw Error(*failure);
  Membership all;
  while (!decoder.done())
    all.members.push_back(decodeMember(decoder));
  all.index =
      all.processOf(self.rank, self.train ? Side::Train : Side::Rollout);
  if (all.index == noId || all.self().controlBlock != self.controlBlock)
    throw Error(ErrorKind::Binding,
                concat("another process has bound rank ", self.rank,
                       "; give each executor its own rank, side or name"));
  for (Side side : {Side::Train, Side::Rollout})
    if (!self.fills(side))
      all.partner = all.processOf(self.rank, side);
  return all;
}

} // namespace reshard
