// A rank's part in each phase: which streams it sends and takes, and how.

#ifndef RESHARD_RUNTIME_CORE_BINDING_ROUTES_H
#define RESHARD_RUNTIME_CORE_BINDING_ROUTES_H

#include "runtime/core/meeting/Roles.h"
#include "runtime/plan/Pipelining.h"

namespace reshard {

enum class Delivery : uint8_t {
  /// The rank has no use for the stream: its engine is left out.
  None,
  /// Tensor to tensor, within one process.
  Local,
  /// Tensor to tensor, read by the destination from another process.
  Pull,
  /// Packed into staging and unpacked from it.
  Staged,
};

/// A stream whose origin is this rank, and that some rank takes.
struct Outgoing {
  Id stream = noId;
  /// In the staging slot.
  int64_t offset = 0;
  /// This rank unpacks it or a relay carries it, so it has to be in staging.
  bool staged = false;
  /// The ranks that it is sent straight to, and those that pull it.
  std::vector<Rank> sentTo;
  std::vector<Rank> pulledBy;
  /// The ranks that take it, ascending; this one may be among them.
  std::vector<Rank> takers;
  /// The ticks from the start of a round to its packing.
  int64_t lag = 0;
};

struct Incoming {
  Id stream = noId;
  int64_t offset = 0;
  Rank origin = 0;
  Delivery delivery = Delivery::Staged;
  /// It comes straight from another rank, and this one does not send it on.
  bool endsHere = false;
  /// Of a staged one: the parts of its window.
  std::vector<Landing> arrivals;
};

/// A stream's window, to or from a peer.
struct Hop {
  Id stream = noId;
  Rank peer = 0;
  int64_t offset = 0;
  /// Of a forward, which has no stream.
  int64_t bytes = 0;
};

struct StepPart {
  std::vector<Hop> sends;
  std::vector<Hop> receives;
  std::vector<Collective> collectives;
  /// The ticks from the start of a round to this step.
  int64_t lag = 0;
};

struct PhasePart {
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  /// Only those in which the rank does something.
  std::vector<StepPart> steps;
  /// All steps of a tick are in flight together.
  bool pipelined = false;
  /// As in WireStep. All ranks agree on it once they have their parts.
  bool manyPeers = false;
};

/// What all ranks know alike about the binding, and this one's place in it.
struct RoutingContext {
  const Plan &plan;
  const Roles &roles;
  Rank rank = 0;
  /// As TransportSetup::hosts.
  std::span<const int32_t> hosts;
  /// Whether this rank's two sides are in two processes.
  bool split = false;
  bool pulls = false;
  /// The plan's steps give way to sends from each origin to its takers, because
  /// a relay may be absent or is of no use.
  bool direct = false;
};

/// One part for each phase.
std::vector<PhasePart> routesOf(const RoutingContext &context);

/// The side that a move writes.
inline Side targetSide(const Layouts &layouts, const Move &move) {
  return layouts.bufferOf(layouts.pieces[move.target]).side;
}

} // namespace reshard

#endif // RESHARD_RUNTIME_CORE_BINDING_ROUTES_H
