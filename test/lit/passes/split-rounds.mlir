// RUN: reshard-opt %s --reshard-split-rounds --split-input-file --verify-diagnostics | FileCheck %s

// 1,056 bytes pass through slots of 512.
// CHECK-LABEL: "above the budget"
// CHECK: reshard.phase rounds 3
// CHECK-NEXT: window 352
reshard.transition "above the budget" ranks 2 level moves attributes {staging = 1024} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [264]
  %from = reshard.buffer train "w" [264] float32 on [0]
  %to = reshard.buffer rollout "w" [264] float32 on [1]
  %a = reshard.piece %w [0:264] in %from
  %b = reshard.piece %w [0:264] in %to
  %m = reshard.move %a -> %b [0:264] as float32 to [1] from 0
  reshard.phase {
    %s = reshard.stream (%m)
  }
}

// -----

// A slot holds one smallest window, so the streams take turns.
// CHECK-LABEL: "too many streams"
// CHECK: reshard.phase rounds 2
// CHECK-NEXT: window 16
// CHECK-NEXT: }
// CHECK-NEXT: reshard.phase rounds 64
reshard.transition "too many streams" ranks 2 level moves attributes {staging = 32} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [264]
  %from = reshard.buffer train "w" [264] float32 on [0]
  %to = reshard.buffer rollout "w" [264] float32 on [1]
  %a = reshard.piece %w [0:264] in %from
  %b = reshard.piece %w [0:264] in %to
  %m0 = reshard.move %a -> %b [0:8] as float32 to [1] from 0
  %m1 = reshard.move %a -> %b [8:264] as float32 to [1] from 0
  reshard.phase {
    %s0 = reshard.stream (%m0)
    %s1 = reshard.stream (%m1)
  }
}

// -----

// expected-error @below {{staging of 31 bytes is too small; it must be at least 32}}
reshard.transition "bad" ranks 2 level moves attributes {staging = 31} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  reshard.phase {
  }
}
