#include "runtime/core/meeting/Barrier.h"

#include "runtime/core/meeting/Refusal.h"
#include "runtime/core/support/Serialization.h"

namespace reshard {

/// An arrival is four counts in one word, so that arrivals can be added.
constexpr int fieldBits = 16;
constexpr BarrierSum oneProcess = 1;
constexpr BarrierSum oneFlag = oneProcess << fieldBits;
constexpr BarrierSum oneRefusal = oneFlag << fieldBits;
constexpr BarrierSum oneRun = oneRefusal << fieldBits;

/// How many of `one` are in `sum`.
static int64_t countOf(BarrierSum sum, BarrierSum one) {
  return static_cast<int64_t>(static_cast<uint64_t>(sum) / one % oneFlag);
}

bool Barrier::wait(const Arrival &arrival) {
  std::vector<std::string> spent = std::exchange(spentKeys, {});
  if (arrival.refusal) {
    std::string counter = concat("refusals/", count);
    std::string key = concat(counter, '/', store.add(counter, 1));
    store.set(
        key,
        Encoder().number(members.self().rank).error(arrival.refusal).bytes);
    spentKeys = {counter, key};
  }
  versions = arrival.version ? Versions{*arrival.version, *arrival.version}
                             : Versions();
  BarrierSum sum = sumOverHost(oneProcess + (arrival.flag ? oneFlag : 0) +
                               (arrival.refusal ? oneRefusal : 0) +
                               (arrival.startsRun ? oneRun : 0));
  if (host.numHosts > 1)
    sum = sumOverHosts(sum);
  // One that arrived and then gave up may have changed what this one has read.
  host.check(count, /*thorough=*/false);
  ++count;
  for (const std::string &key : spent)
    store.erase(key);
  if (int64_t refusals = countOf(sum, oneRefusal))
    throwRefusals(refusals);
  // A run among barriers of another kind would read tensors that nobody holds
  // still.
  if (int64_t runs = countOf(sum, oneRun); runs != 0 && runs != members.size())
    throw Refusal(Error(
        ErrorKind::Binding,
        concat(
            runs, " of ", members.size(),
            " processes called run and the others enter_rollout or audit; make "
            "the same call everywhere")));
  if (versions.differ()) {
    std::optional<Error> refusal;
    if (arrival.version)
      refusal.emplace(ErrorKind::Input,
                      concat("version is ", *arrival.version,
                             " here and another elsewhere; pass the same in "
                             "every process, or none to take the others'"));
    wait({.refusal = refusal});
  }
  return countOf(sum, oneFlag) != 0;
}

std::optional<int64_t> Barrier::version() const {
  return versions.empty() ? std::nullopt : std::optional(versions.least);
}

BarrierSum Barrier::sumOverHost(BarrierSum own) {
  host.own().brought[count % 2] = own;
  host.own().versions[count % 2] = versions;
  host.own().arrivals.set(count + 1);
  for (Process other : host.neighbours) {
    host.await(other, &ControlBlock::arrivals, count + 1, policy);
    own += host.blockOf(other).brought[count % 2];
    versions.add(host.blockOf(other).versions[count % 2]);
  }
  return own;
}

BarrierSum Barrier::sumOverHosts(BarrierSum ofHost) {
  if (Process leader = host.leader(); leader != members.index) {
    host.await(leader, &ControlBlock::releases, count + 1, policy);
    versions = host.blockOf(leader).releasedVersions;
    return host.blockOf(leader).released;
  }
  if (!versions.empty())
    offerVersions();
  std::string key = keyOf(count);
  BarrierSum sum = store.add(key, ofHost);
  auto complete = [&] { return countOf(sum, oneProcess) == members.size(); };
  if (complete())
    spentKeys.push_back(key);
  Deadline deadline(policy);
  for (Clock::time_point start = Clock::now(); !complete();
       sum = store.add(key, 0)) {
    deadline.check("the other ranks");
    restBetweenPolls(deadline, Clock::now() - start, host.numHosts);
  }
  watchdog.checkStore(count);
  if (countOf(sum, oneRun) != 0)
    collectVersions();
  host.own().releasedVersions = versions;
  host.own().released = sum;
  host.own().releases.set(count + 1);
  return sum;
}

/// A store can only add. So hosts count their votes, in all and by version, and
/// agree if any one version has them all.
void Barrier::offerVersions() {
  std::string key = concat("versions/", count);
  std::string own = concat(key, '/', versions.least);
  store.set(key, std::to_string(versions.least));
  // Each that has set it erases it, or its client would remember it for ever.
  spentKeys.push_back(key);
  if (store.add(own, 1) == 1)
    spentKeys.push_back(own);
  int64_t votes = versions.differ() ? 2 : 1;
  if (store.add(key + "/votes", votes) == votes)
    spentKeys.push_back(key + "/votes");
}

void Barrier::collectVersions() {
  std::string key = concat("versions/", count);
  std::optional<std::string> some = store.get(key);
  if (!some)
    return;
  int64_t version = std::stoll(*some);
  bool agreed =
      store.add(concat(key, '/', version), 0) == store.add(key + "/votes", 0);
  versions =
      agreed ? Versions{version, version} : Versions{INT64_MIN, INT64_MAX};
}

void Barrier::throwRefusals(int64_t refusals) {
  std::string counter = concat("refusals/", count - 1);
  // One process reads them for all, or all would read each.
  std::optional<Error> merged;
  if (members.index == 0) {
    std::vector<std::pair<Rank, Error>> reasons;
    for (int64_t i = 1; i <= refusals; ++i) {
      Decoder decoder(store.require(concat(counter, '/', i)));
      auto rank = static_cast<Rank>(decoder.number());
      reasons.emplace_back(rank, decoder.error().value());
    }
    merged = mergeRefusals(std::move(reasons));
  }
  announce(merged);
}

void Barrier::announce(const std::optional<Error> &verdict) {
  std::string key = concat("verdicts/", count);
  if (verdict)
    store.set(key, Encoder().error(verdict).bytes);
  if (!wait({.flag = verdict.has_value()}))
    return;
  if (verdict)
    spentKeys.push_back(key);
  Error error = Decoder(store.require(key)).error().value();
  // The store often lives in a process that the error may end, so none leaves
  // until all have read it.
  try {
    wait();
  } catch (const Error &) {
    throw Error(error);
  }
  throw Refusal(error);
}

} // namespace reshard
