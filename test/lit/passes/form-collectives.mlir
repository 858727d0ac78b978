// RUN: reshard-opt %s --reshard-form-collectives --split-input-file --verify-diagnostics | FileCheck %s

// Everyone has an equal part of what everyone wants.
// CHECK-LABEL: "shards"
// CHECK: from 0 via 0 over [0-2]
// CHECK-COUNT-3: by all_gather
reshard.transition "shards" ranks 3 level moves {
  reshard.mesh train "t" ["dp"] [3] on [0-2]
  reshard.mesh rollout "r" ["tp"] [3] on [0-2]
  %w = reshard.tensor "w" [3072]
  %from = reshard.buffer train "w" [1024] float32 on [0-2]
  %to = reshard.buffer rollout "w" [3072] float32 on [0-2]
  %b = reshard.piece %w [0:3072] in %to
  %a0 = reshard.piece %w [0:1024] in %from on [0]
  %m0 = reshard.move %a0 -> %b [0:1024] as float32 to [0-2] from 0
  %a1 = reshard.piece %w [1024:2048] in %from on [1]
  %m1 = reshard.move %a1 -> %b [1024:2048] as float32 to [0-2] from 1
  %a2 = reshard.piece %w [2048:3072] in %from on [2]
  %m2 = reshard.move %a2 -> %b [2048:3072] as float32 to [0-2] from 2
  reshard.phase {
    %s0 = reshard.stream (%m0)
    %s1 = reshard.stream (%m1)
    %s2 = reshard.stream (%m2)
  }
}

// -----

// Its link would carry three copies.
// CHECK-LABEL: "one sender"
// CHECK: from 0 via 0 over [0-3]
// CHECK: by broadcast
reshard.transition "one sender" ranks 4 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [3] on [1-3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1-3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1-3] from 0
  reshard.phase {
    %s = reshard.stream (%m)
  }
}

// -----

// An all-gather of one full lane and two empty ones would take longer.
// CHECK-LABEL: "one lane"
// CHECK: by broadcast
reshard.transition "one lane" ranks 4 level moves {
  reshard.cluster "c" ranks_per_host 1 nics_per_host 1 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [3] on [1-3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1-3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1-3] from 0 via 1 over [1-3]
  reshard.phase {
    %s = reshard.stream (%m)
  }
}

// -----

// CHECK-LABEL: "pair"
// CHECK: reshard.stream (%move){{$}}
reshard.transition "pair" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1] from 0
  reshard.phase {
    %s = reshard.stream (%m)
  }
}

// -----

// CHECK-LABEL: "disabled"
// CHECK-NOT: by
reshard.transition "disabled" ranks 3 level moves attributes {disabled = ["collectives"]} {
  reshard.mesh train "t" ["dp"] [3] on [0-2]
  reshard.mesh rollout "r" ["tp"] [3] on [0-2]
  %w = reshard.tensor "w" [3072]
  %from = reshard.buffer train "w" [1024] float32 on [0-2]
  %to = reshard.buffer rollout "w" [3072] float32 on [0-2]
  %b = reshard.piece %w [0:3072] in %to
  %a0 = reshard.piece %w [0:1024] in %from on [0]
  %m0 = reshard.move %a0 -> %b [0:1024] as float32 to [0-2] from 0
  %a1 = reshard.piece %w [1024:2048] in %from on [1]
  %m1 = reshard.move %a1 -> %b [1024:2048] as float32 to [0-2] from 1
  %a2 = reshard.piece %w [2048:3072] in %from on [2]
  %m2 = reshard.move %a2 -> %b [2048:3072] as float32 to [0-2] from 2
  reshard.phase {
    %s0 = reshard.stream (%m0)
    %s1 = reshard.stream (%m1)
    %s2 = reshard.stream (%m2)
  }
}
