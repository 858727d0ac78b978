// Version 1 names the last pass that ran. It prints as it is, until a pass reads it.
// RUN: reshard-opt %s --split-input-file | FileCheck %s --check-prefix KEPT
// RUN: reshard-opt %s --split-input-file --mlir-print-op-generic \
// RUN:   | reshard-opt --split-input-file --reshard-pipeline --reshard-check | FileCheck %s

// The relay pass has run, so none is added.
// KEPT: "no relay" ranks 3 after relay
// CHECK-LABEL: "no relay" ranks 3 level rounds version 4
// CHECK-NOT: disabled
// CHECK: reshard.send %stream from 0 at 0 to [1-2]
reshard.transition "no relay" ranks 3 after relay {
  reshard.cluster "c" ranks_per_host 1 nics_per_host 1 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 0.0]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1-2] from 0
}

// -----

// Version 1 kept routes that its rounds did not follow.
// CHECK-LABEL: "stale" ranks 3 level rounds version 4
// CHECK-NOT: gather
// CHECK: as float32 to [1-2]{{$}}
// CHECK: reshard.stream (%move) window 16
reshard.transition "stale" ranks 3 after assign_staging attributes {gather} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1] from 0
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) by broadcast window 16
    reshard.pack %s on [0] at [0]
    reshard.step {
      reshard.send %s from 0 at 0 to [1-2] at [0]
    }
    reshard.unpack %s on [1-2] at [0]
  }
}
