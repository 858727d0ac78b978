// A compiled switch: one global schedule, of which each rank expands its own
// part. This is all that the compiler and the runtime share.
//
// Moves are boxes. A stream lines moves up as one sequence of bytes. A phase is
// a loop: in round i every one of its streams advances by one window, which is
// packed into staging, carried by the phase's steps and unpacked. A plan's size
// therefore depends neither on the number of layers nor on the staging budget.

#ifndef RESHARD_RUNTIME_PLAN_PLAN_H
#define RESHARD_RUNTIME_PLAN_PLAN_H

#include "runtime/plan/Cluster.h"
#include "runtime/plan/Layouts.h"

#include <optional>

namespace reshard {

/// Windows, staging offsets and the slices of a stream are multiples of this.
inline constexpr int64_t streamAlignment = 16;

/// The same box of one tensor family, read from one piece and written to
/// another.
///
/// The source side converts to `wire`, as Conversion.h says, and the
/// destination side from it. A move into a workspace piece of a BlockScale
/// tensor keeps the larger of the old and the new value.
struct Move {
  Id source = noId;
  Id target = noId;
  Box box;
  DType wire = DType::BF16;
};

/// A place in the current staging slot on each of several ranks.
struct Places {
  Id ranks = noId;
  /// In bytes: one offset per rank, or a single one for them all.
  std::vector<int64_t> offsets;

  /// The offset on the `index`-th of the ranks.
  int64_t offsetAt(size_t index) const {
    return offsets[offsets.size() == 1 ? 0 : index];
  }
};

/// Moves that travel together; Slices.h defines the order of their bytes.
struct Stream {
  std::vector<Move> moves;
  /// Round i carries bytes [i * window, (i + 1) * window), if there are any.
  int64_t window = 0;
  /// The origin: one rank. A stream that never leaves its ranks may have many.
  Places pack;
  /// A rank that both packs and unpacks does so at one offset, and may skip
  /// staging by copying from tensor to tensor. In a pipelined phase, an origin
  /// may get its own window back at another offset.
  Places unpack;
};

/// Copies a stream's window from one rank's staging to others'. It carries
/// only the bytes that the round has, and is left out when there are none.
struct Send {
  /// An index into the phase's streams.
  Id stream = noId;
  Rank from = 0;
  int64_t offset = 0;
  Places to;
};

/// Copies a range of one rank's staging to others', or to another place in its
/// own. The range may hold many windows, and parts of them.
struct Forward {
  Rank from = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  Places to;
};

enum class CollectiveKind : uint8_t { Broadcast, AllGather };

/// An in-place collective on staging, at the same offset on every member.
/// Broadcast copies [offset, offset + bytes) from `root`. In an all-gather the
/// i-th member contributes `bytes` at `offset + i * bytes`.
struct Collective {
  CollectiveKind kind = CollectiveKind::Broadcast;
  /// An index into the plan's groups.
  Id group = noId;
  /// A rank of the world, not an index into the group.
  Rank root = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Transfers that may all be in flight at once: none reads what another
/// writes. Every rank issues its sends and receives, then its collectives, in
/// the order listed.
struct Step {
  std::vector<Send> sends;
  std::vector<Collective> collectives;
  /// A pipelined phase has these, and nothing else.
  std::vector<Forward> forwards;
};

/// Each round packs, runs the steps in order, and unpacks. A byte of a slot
/// holds one thing per round, though a collective may deliver a window to its
/// origin again, on top of the packed copy. Rounds take the slots in turn,
/// through the whole plan, so one round's steps overlap its neighbours' copies.
struct Phase {
  int64_t rounds = 1;
  /// The phase reads workspace: a rank must finish unpacking earlier phases
  /// before it measures or packs for this one.
  bool waits = false;
  /// Train pieces whose scales every holder computes, from its own elements
  /// alone, before the first round.
  std::vector<Id> measures;
  std::vector<Stream> streams;
  std::vector<Step> steps;
  /// Indices of the streams that a collective carries, or that a rank other
  /// than their origin sends on. The others go straight to where they unpack.
  std::vector<Id> relayed;
  /// The steps of successive rounds overlap, as Pipelining.h says.
  bool pipelined = false;
  /// In a rank's part of a plan: the buffers that the streams left out write.
  std::vector<Id> otherTargets;
  /// It has one round and no steps. Each stream is packed whole into its
  /// origin's image, and unpacked from its takers'; see Images.h.
  bool background = false;
};

enum class SyncMode : uint8_t {
  /// Both sides stand still while the weights travel.
  Blocking,
  /// Only background phases write the rollout, whose ranks are not the
  /// trainer's. The other phases stay among the trainer's ranks.
  Background,
  /// The same, and only what has changed travels.
  Delta,
};

/// The pinned memory that each of some ranks keeps for background phases.
struct HostBuffer {
  Id ranks = noId;
  /// In bytes. See spareBytes for the second.
  int64_t image = 0;
  int64_t spare = 0;
};

/// Who owns the rollout's weights between rollouts.
enum class RolloutMemory : uint8_t {
  /// They stay on the device.
  Resident,
  /// The engine wakes them whole, at fixed addresses.
  Engine,
  /// The runtime allocates each storage just before the first round that
  /// writes it, and frees them all on the way back.
  Managed,
};

enum class ActionKind : uint8_t {
  /// Copies a kind of state to pinned memory and frees it. It stands where the
  /// memory must be free: one that follows a Transfer copies during it.
  Offload,
  /// Frees gradients without a copy.
  Release,
  /// Undoes an offload.
  Reload,
  /// Undoes a release, with zeros.
  Rebuild,
  /// Has the engine wake its weights. It takes memory only in Engine mode.
  WakeWeights,
  /// Runs the phases, reading from pinned memory if the weights are there.
  Transfer,
  /// Runs the phases and offloads each weight storage after the last round
  /// that packs from it, before the next round allocates. Storages that no
  /// round reads leave first.
  TransferAndOffload,
  WakeCache,
  /// Gives up the KV cache and, unless they are resident, rollout weights.
  Sleep,
};

struct Action {
  ActionKind kind = ActionKind::Transfer;
  /// For the first four kinds.
  StateKind state = StateKind::Weights;
  /// Of an Offload: each rank keeps storages of up to this many bytes in all.
  int64_t stays = 0;

  bool transfers() const {
    return kind == ActionKind::Transfer ||
           kind == ActionKind::TransferAndOffload;
  }
};

/// The kind of device on which a plan's peaks hold.
enum class TargetDevice : uint8_t { Cpu, Cuda };

/// The switch around the transfer. Sizes are bytes.
struct MemoryPlan {
  RolloutMemory rollout = RolloutMemory::Resident;
  /// On each rollout rank.
  int64_t kvCache = 0;
  /// On each rank.
  int64_t reserve = 0;
  /// For one rank.
  std::optional<int64_t> deviceLimit;
  /// For all the pinned memory of one host.
  std::optional<int64_t> hostLimit;
  /// Every rank does these in order, skipping what belongs to a side it lacks.
  std::vector<Action> enter;
  std::vector<Action> exit;
  /// Plans of the first release state none.
  std::optional<TargetDevice> device;
};

struct Plan {
  Layouts layouts;
  Cluster cluster;
  MemoryPlan memory;
  /// The most staging that a rank may have, over all slots.
  int64_t stagingLimit = 0;
  int32_t slots = 2;
  /// The size of one slot on each rank.
  std::vector<int64_t> slotBytes;
  /// The rank sets that collectives run over; each needs a communicator.
  std::vector<Id> groups;
  std::vector<Phase> phases;
  /// Set if this is only one rank's part. It has the messages that the rank
  /// sends or gets, and the streams that it does not handle have no moves.
  std::optional<Rank> partOf;
  SyncMode mode = SyncMode::Blocking;
  std::vector<HostBuffer> hostBuffers;
};

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_PLAN_H
