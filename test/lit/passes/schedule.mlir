// RUN: reshard-opt %s --reshard-schedule --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: "largest first"
// CHECK: %[[SMALL:.*]] = reshard.move {{.*}} [0:512]
// CHECK: %[[LARGE:.*]] = reshard.move {{.*}} [0:1024]
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[LARGE]])
// CHECK-NEXT: }
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[SMALL]])
reshard.transition "largest first" ranks 4 level moves attributes {staging = 1024} {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %small = reshard.tensor "small" [512]
  %from0 = reshard.buffer train "small" [512] float32 on [0]
  %to0 = reshard.buffer rollout "small" [512] float32 on [2]
  %a0 = reshard.piece %small [0:512] in %from0
  %b0 = reshard.piece %small [0:512] in %to0
  %large = reshard.tensor "large" [1024]
  %from1 = reshard.buffer train "large" [1024] float32 on [0]
  %to1 = reshard.buffer rollout "large" [1024] float32 on [2]
  %a1 = reshard.piece %large [0:1024] in %from1
  %b1 = reshard.piece %large [0:1024] in %to1
  %m0 = reshard.move %a0 -> %b0 [0:512] as float32 to [2] from 0
  %m1 = reshard.move %a1 -> %b1 [0:1024] as float32 to [2] from 0
}

// -----

// Families on different links share a phase.
// CHECK-LABEL: "idle links"
// CHECK: %[[SMALL:.*]] = reshard.move {{.*}} [0:512]
// CHECK: %[[LARGE:.*]] = reshard.move {{.*}} [0:1024]
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[LARGE]])
// CHECK-NEXT: reshard.stream (%[[SMALL]])
reshard.transition "idle links" ranks 4 level moves attributes {staging = 1024} {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %small = reshard.tensor "small" [512]
  %from0 = reshard.buffer train "small" [512] float32 on [0]
  %to0 = reshard.buffer rollout "small" [512] float32 on [2]
  %a0 = reshard.piece %small [0:512] in %from0
  %b0 = reshard.piece %small [0:512] in %to0
  %large = reshard.tensor "large" [1024]
  %from1 = reshard.buffer train "large" [1024] float32 on [1]
  %to1 = reshard.buffer rollout "large" [1024] float32 on [3]
  %a1 = reshard.piece %large [0:1024] in %from1
  %b1 = reshard.piece %large [0:1024] in %to1
  %m0 = reshard.move %a0 -> %b0 [0:512] as float32 to [2] from 0
  %m1 = reshard.move %a1 -> %b1 [0:1024] as float32 to [3] from 1
}

// -----

// What fits one slot is packed into one message.
// CHECK-LABEL: "packed"
// CHECK: %[[SMALL:.*]] = reshard.move {{.*}} [0:512]
// CHECK: %[[LARGE:.*]] = reshard.move {{.*}} [0:1024]
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[LARGE]], %[[SMALL]])
reshard.transition "packed" ranks 4 level moves {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %small = reshard.tensor "small" [512]
  %from0 = reshard.buffer train "small" [512] float32 on [0]
  %to0 = reshard.buffer rollout "small" [512] float32 on [2]
  %a0 = reshard.piece %small [0:512] in %from0
  %b0 = reshard.piece %small [0:512] in %to0
  %large = reshard.tensor "large" [1024]
  %from1 = reshard.buffer train "large" [1024] float32 on [0]
  %to1 = reshard.buffer rollout "large" [1024] float32 on [2]
  %a1 = reshard.piece %large [0:1024] in %from1
  %b1 = reshard.piece %large [0:1024] in %to1
  %m0 = reshard.move %a0 -> %b0 [0:512] as float32 to [2] from 0
  %m1 = reshard.move %a1 -> %b1 [0:1024] as float32 to [2] from 0
}

// -----

// CHECK-LABEL: "managed"
// CHECK: %[[SMALL:.*]] = reshard.move {{.*}} [0:512]
// CHECK: %[[LARGE:.*]] = reshard.move {{.*}} [0:1024]
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[LARGE]])
// CHECK-NEXT: }
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[SMALL]])
reshard.transition "managed" ranks 4 level moves
    attributes {rollout_memory = #reshard.rollout_memory<managed>, staging = 1024} {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %small = reshard.tensor "small" [512]
  %from0 = reshard.buffer train "small" [512] float32 on [0]
  %to0 = reshard.buffer rollout "small" [512] float32 on [2]
  %a0 = reshard.piece %small [0:512] in %from0
  %b0 = reshard.piece %small [0:512] in %to0
  %large = reshard.tensor "large" [1024]
  %from1 = reshard.buffer train "large" [1024] float32 on [1]
  %to1 = reshard.buffer rollout "large" [1024] float32 on [3]
  %a1 = reshard.piece %large [0:1024] in %from1
  %b1 = reshard.piece %large [0:1024] in %to1
  %m0 = reshard.move %a0 -> %b0 [0:512] as float32 to [2] from 0
  %m1 = reshard.move %a1 -> %b1 [0:1024] as float32 to [3] from 1
}

// -----

// CHECK-LABEL: "disabled"
// CHECK: %[[SMALL:.*]] = reshard.move {{.*}} [0:512]
// CHECK: %[[LARGE:.*]] = reshard.move {{.*}} [0:1024]
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[LARGE]])
// CHECK-NEXT: }
// CHECK-NEXT: reshard.phase
// CHECK-NEXT: reshard.stream (%[[SMALL]])
reshard.transition "disabled" ranks 4 level moves attributes {disabled = ["merge"]} {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %small = reshard.tensor "small" [512]
  %from0 = reshard.buffer train "small" [512] float32 on [0]
  %to0 = reshard.buffer rollout "small" [512] float32 on [2]
  %a0 = reshard.piece %small [0:512] in %from0
  %b0 = reshard.piece %small [0:512] in %to0
  %large = reshard.tensor "large" [1024]
  %from1 = reshard.buffer train "large" [1024] float32 on [1]
  %to1 = reshard.buffer rollout "large" [1024] float32 on [3]
  %a1 = reshard.piece %large [0:1024] in %from1
  %b1 = reshard.piece %large [0:1024] in %to1
  %m0 = reshard.move %a0 -> %b0 [0:512] as float32 to [2] from 0
  %m1 = reshard.move %a1 -> %b1 [0:1024] as float32 to [3] from 1
}
