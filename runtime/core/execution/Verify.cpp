#include "runtime/core/execution/Verify.h"

#include "runtime/core/execution/Digester.h"
#include "runtime/core/support/Serialization.h"

namespace reshard {
namespace {

/// The parts of a stream that write the rollout.
std::vector<Fragment> fragmentsOf(const Plan &plan, StreamKey key) {
  const Stream &stream = plan.phases[key.first].streams[key.second];
  std::vector<Fragment> fragments;
  for (const Slice &slice : slicesOf(plan.layouts, stream.moves))
    if (targetSide(plan.layouts, *slice.move) == Side::Rollout)
      cutForDigests(plan.layouts, slice, fragments);
  return fragments;
}

void digestSent(Binding &binding, std::span<SentDigests> streams) {
  Digester digester(binding);
  for (SentDigests &entry : streams)
    for (const Fragment &fragment : fragmentsOf(*binding.plan, entry.stream)) {
      digester.addSource(fragment);
      entry.digests.emplace_back();
    }
  Digests all = digester.finish();
  auto next = all.begin();
  for (SentDigests &entry : streams)
    for (int64_t &digest : entry.digests)
      digest = *next++;
}

void digestTaken(Binding &binding, std::span<TakenDigests> streams) {
  Digester digester(binding);
  for (TakenDigests &entry : streams)
    for (const Fragment &fragment : fragmentsOf(*binding.plan, entry.stream)) {
      if (digester.hasTarget(fragment))
        digester.addTarget(fragment);
      else
        entry.skipped.push_back(entry.digests.size());
      entry.digests.emplace_back();
    }
  Digests all = digester.finish();
  auto next = all.begin();
  for (TakenDigests &entry : streams)
    for (size_t i = 0; i < entry.digests.size(); ++i)
      if (!std::ranges::binary_search(entry.skipped, i))
        entry.digests[i] = *next++;
}

std::string targetName(const Binding &binding, const Fragment &fragment) {
  const Layouts &layouts = binding.plan->layouts;
  const Piece &piece = layouts.pieces[fragment.move->target];
  const Buffer &buffer = layouts.bufferOf(piece);
  Address address = locate(buffer, piece, fragment.box);
  if (!binding.rollout)
    return instanceName(buffer.name, address.layer, address.expert);
  const TensorTable &table = binding.rollout->table;
  return table.nameOf(
      table.entryOf(piece.buffer, address.layer, address.expert));
}

std::string changedKey(Process process) { return concat("changed/", process); }

/// One error for all ranks, in which each name stands once.
Error describeChanges(Coordinator &coordinator) {
  std::set<std::string> names;
  std::vector<Rank> ranks;
  for (Process process = 0; process < coordinator.members.size(); ++process)
    for (Decoder in(coordinator.store.get(changedKey(process)).value_or(""));
         !in.done();) {
      names.insert(in.text());
      ranks.push_back(coordinator.members[process].rank);
    }
  makeSet(ranks);
  return {ErrorKind::Mismatch,
          concat("a run would change ", names.size(),
                 " of the engine's tensors, on ", nameRanks(ranks), ": ",
                 listOf(names, "and"),
                 ". If both sides have just loaded one checkpoint, a layout is "
                 "wrong about them; read the layouts from the live models"),
          ranks};
}

} // namespace

void Verifier::attempt(const std::function<void()> &work) {
  if (refusal)
    return;
  refusal = refusalOf([&] {
    if (binding.releaseCache && !binding.scratch.device)
      binding.releaseCache();
    work();
  });
  // Lack of memory is found before any work is queued, and harms nothing.
  if (refusal && refusal->kind != ErrorKind::Memory)
    throw Error(*refusal);
}

void Verifier::digestTargets(int32_t batch) {
  if (!digested.insert(batch).second)
    return;
  size_t first = taken.size();
  for (int64_t phase = 0; phase < std::ssize(binding.parts); ++phase)
    if (binding.schedule.phaseBatches[phase] == batch)
      for (const Incoming &incoming : binding.parts[phase].incoming)
        taken.push_back({{phase, incoming.stream}, incoming.origin});
  attempt([&] { digestTaken(binding, std::span(taken).subspan(first)); });
}

std::vector<SentDigests> Verifier::digestSources(bool withInboxes) {
  std::vector<SentDigests> sent;
  for (int64_t phase = 0; phase < std::ssize(binding.parts); ++phase) {
    std::optional<int32_t> batch = binding.schedule.phaseBatches[phase];
    if (!batch || (*batch > 0 && !withInboxes))
      continue;
    for (const Outgoing &outgoing : binding.parts[phase].outgoing) {
      SentDigests &entry =
          sent.emplace_back(SentDigests{{phase, outgoing.stream}});
      std::ranges::copy_if(
          outgoing.takers, std::back_inserter(entry.takers),
          [&](Rank taker) { return binding.roles.has(taker, Side::Rollout); });
    }
  }
  attempt([&] { digestSent(binding, sent); });
  return sent;
}

std::optional<Verifier::Differences>
Verifier::compareWithImage(std::span<const SentDigests> sent) {
  binding.coordinator->barrier.wait({.refusal = refusal});
  Digester digester(binding);
  Differences wrong;
  auto check = [&](const auto &entry, Rank origin,
                   std::span<const size_t> skipped) {
    const std::byte *packed =
        binding.bases[imageBase] + binding.image->streamOf(entry.stream).offset;
    std::vector<Fragment> fragments = fragmentsOf(*binding.plan, entry.stream);
    for (size_t i = 0; i < fragments.size(); ++i)
      if (!std::ranges::binary_search(skipped, i) &&
          digester.ofPacked(fragments[i], packed) != entry.digests[i])
        wrong[targetName(binding, fragments[i])].push_back(origin);
  };
  for (const SentDigests &entry : sent)
    check(entry, binding.rank, {});
  for (const TakenDigests &entry : taken)
    check(entry, entry.origin, entry.skipped);
  return wrong.empty() ? std::nullopt : std::optional(wrong);
}

std::optional<Verifier::Differences> Verifier::compare(bool auditing) {
  std::vector<SentDigests> sent;
  if (binding.train)
    sent = digestSources(/*withInboxes=*/!auditing);
  if (binding.rollout)
    digestTargets(0);
  binding.scratch.device.reset();
  if (binding.image)
    return compareWithImage(sent);

  DigestVerdict verdict = exchangeDigests(
      *binding.coordinator, binding.roles, binding.train ? &sent : nullptr,
      binding.rollout ? &taken : nullptr, refusal, /*explainAll=*/auditing);
  if (!verdict.differs)
    return std::nullopt;
  std::map<size_t, std::vector<Fragment>> fragments;
  Differences wrong;
  for (auto [stream, fragment] : verdict.fragments) {
    if (!fragments.contains(stream))
      fragments[stream] = fragmentsOf(*binding.plan, taken[stream].stream);
    wrong[targetName(binding, fragments[stream][fragment])].push_back(
        taken[stream].origin);
  }
  return wrong;
}

void Verifier::verify() {
  if (auto wrong = compare(/*auditing=*/false)) {
    std::string names;
    for (auto &[name, origins] : *wrong) {
      makeSet(origins);
      names += concat(names.empty() ? ": " : ", ", name, " (from ",
                      nameRanks(origins), ')');
    }
    refusal.emplace(ErrorKind::Mismatch,
                    "rollout tensors differ from their sources" + names);
  }
  binding.coordinator->settle({.refusal = refusal});
}

void Verifier::audit(std::set<std::string> changed) {
  const Layouts &layouts = binding.plan->layouts;
  if (binding.rollout)
    attempt([&] {
      Digester digester(binding);
      for (const Padding &padding : layouts.paddings)
        if (!layouts.buffers[padding.buffer].isInbox() &&
            contains(layouts.rankSets[padding.ranks], binding.rank))
          for (Id entry : digester.findUnfilled(padding))
            changed.insert(binding.rollout->table.nameOf(entry));
    });
  if (auto wrong = compare(/*auditing=*/true))
    for (const auto &[name, origins] : *wrong)
      changed.insert(name);

  Coordinator &coordinator = *binding.coordinator;
  Encoder names;
  for (const std::string &name : changed)
    names.text(name);
  if (!changed.empty())
    coordinator.store.set(changedKey(coordinator.members.index), names.bytes);
  std::optional<Error> verdict;
  if (coordinator.barrier.wait({.flag = !changed.empty()}) &&
      coordinator.members.index == 0)
    verdict = describeChanges(coordinator);
  coordinator.settle();
  coordinator.barrier.announce(verdict);
}

} // namespace reshard
