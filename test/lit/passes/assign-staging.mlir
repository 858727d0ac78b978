// RUN: reshard-opt %s --reshard-assign-staging --split-input-file --verify-diagnostics | FileCheck %s

// Across hosts on each rail, then inside each host. Rank 3 heads the second rail.
// CHECK-LABEL: "two levels"
// CHECK: reshard.pack %stream on [0] at [0]
// CHECK-NEXT: reshard.step
// CHECK-NEXT: reshard.send %stream from 0 at 0 to [3] at [128]
// CHECK: reshard.all_gather 64 bytes at 0 over [2, 4]
// CHECK-NEXT: reshard.all_gather 64 bytes at 128 over [3, 5]
// CHECK: reshard.step
// CHECK-NEXT: reshard.all_gather 128 bytes at 0 over [2-3]
// CHECK-NEXT: reshard.all_gather 128 bytes at 0 over [4-5]
// CHECK: reshard.unpack %stream on [2-5] at [128]
reshard.transition "two levels" ranks 6 level moves {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [4] on [2-5]
  %w = reshard.tensor "w" [16]
  %from = reshard.buffer train "w" [16] float32 on [0]
  %to = reshard.buffer rollout "w" [16] float32 on [2-5]
  %a = reshard.piece %w [0:16] in %from
  %b = reshard.piece %w [0:16] in %to
  %m = reshard.move %a -> %b [0:16] as float32 to [2-5] from 0 via 3 over [2-5]
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) by all_gather window 64
  }
}

// -----

// Without collectives, a window still enters each host once.
// CHECK-LABEL: "tree of sends"
// CHECK: from 0 at 0 to [3] at [0]
// CHECK: reshard.step
// CHECK-NEXT: from 3 at 0 to [5] at [0]
// CHECK: reshard.step
// CHECK-NEXT: from 3 at 0 to [2] at [0]
// CHECK-NEXT: from 5 at 0 to [4] at [0]
reshard.transition "tree of sends" ranks 6 level moves {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [4] on [2-5]
  %w = reshard.tensor "w" [16]
  %from = reshard.buffer train "w" [16] float32 on [0]
  %to = reshard.buffer rollout "w" [16] float32 on [2-5]
  %a = reshard.piece %w [0:16] in %from
  %b = reshard.piece %w [0:16] in %to
  %m = reshard.move %a -> %b [0:16] as float32 to [2-5] from 0 via 3 over [2-5]
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) window 64
  }
}

// -----

// No rank has more than 256 calls in a step.
// CHECK-LABEL: "many peers"
// CHECK: to [1-299:2] at [0]
// CHECK: reshard.step
// CHECK-NEXT: to [2-300:2] at [0]
reshard.transition "many peers" ranks 301 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [300] on [1-300]
  %w = reshard.tensor "w" [16]
  %from = reshard.buffer train "w" [16] float32 on [0]
  %to = reshard.buffer rollout "w" [16] float32 on [1-300]
  %a = reshard.piece %w [0:16] in %from
  %b = reshard.piece %w [0:16] in %to
  %m = reshard.move %a -> %b [0:16] as float32 to [1-300] from 0
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) window 64
  }
}
