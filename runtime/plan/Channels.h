// How the CUDA back end uses NCCL, which the simulator follows.

#ifndef RESHARD_RUNTIME_PLAN_CHANNELS_H
#define RESHARD_RUNTIME_PLAN_CHANNELS_H

namespace reshard {

/// NCCL rates a network channel at 14 GB/s, so it takes four to fill a 400G
/// link. Left alone, it gives a peer in a large job only one.
inline constexpr int channelsPerNetworkPeer = 4;
/// Where one communicator carries all messages, peers on the same host get no
/// more channels than the others, and need more than that.
inline constexpr int channelsPerOverlappingPeer = 8;
inline constexpr double channelBandwidth = 14e9;

/// The most peers that a rank sends to, or receives from, in one NCCL group: on
/// other hosts, and again on its own.
inline constexpr int peersPerNcclGroup = 128;

/// Where a rank has more, the NCCL group of a message among `size` ranks. Each
/// takes its share of the near and the far, and of every rail, and so loads all
/// links alike.
inline int bandOf(int from, int to, int size) {
  int bands = (size + peersPerNcclGroup - 1) / peersPerNcclGroup;
  int distance = (to - from + size) % size;
  // Each run of `bands` distances has every band, starting at a scattered one.
  unsigned start = static_cast<unsigned>(distance / bands) * 0x9e3779b1U >> 16;
  return static_cast<int>((start + distance) % bands);
}

} // namespace reshard

#endif // RESHARD_RUNTIME_PLAN_CHANNELS_H
