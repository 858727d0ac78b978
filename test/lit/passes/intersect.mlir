// RUN: reshard-opt %s --reshard-intersect --split-input-file --verify-diagnostics | FileCheck %s

// Only the overlaps move, once for all layers, in the narrower type.
// CHECK-LABEL: "rows to columns"
// CHECK: reshard.move {{.*}} layers 0:80 [0:3, 0:2] as bfloat16 to [0]
// CHECK-NEXT: layers 0:80 [3:5, 0:2] as bfloat16 to [0]
// CHECK-NEXT: layers 0:80 [0:3, 2:4] as bfloat16 to [1]
// CHECK-NEXT: layers 0:80 [3:5, 2:4] as bfloat16 to [1]
// CHECK-NEXT: }
reshard.transition "rows to columns" ranks 2 {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [2] on [0-1]
  %w = reshard.tensor "{layer}.w" [5, 4] layers 0:80
  %long = reshard.buffer train "{layer}.w" [3, 4] float32 on [0] layers 0:80
  %short = reshard.buffer train "{layer}.w" [2, 4] float32 on [1] layers 0:80
  %a0 = reshard.piece %w layers 0:80 [0:3, 0:4] in %long
  %a1 = reshard.piece %w layers 0:80 [3:5, 0:4] in %short
  %to = reshard.buffer rollout "{layer}.w" [5, 2] bfloat16 on [0-1] layers 0:80
  %b0 = reshard.piece %w layers 0:80 [0:5, 0:2] in %to on [0]
  %b1 = reshard.piece %w layers 0:80 [0:5, 2:4] in %to on [1]
}

// -----

// Of two copies, the one on the same rank is read, and only that one.
// CHECK-LABEL: "tied"
// CHECK: %[[HEAD:.*]] = reshard.piece %w [0:4] in %train.head
// CHECK: reshard.move %[[HEAD]] -> {{.*}} [0:4] as float16 to [1]
// CHECK-NEXT: }
reshard.transition "tied" ranks 2 {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float16 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %head = reshard.buffer train "head" [4] float16 on [1]
  %c = reshard.piece %w [0:4] in %head
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:3] in %from
  // expected-error @below {{the rollout needs w [3:4], which no rank of the trainer holds}}
  %b = reshard.piece %w [0:4] in %to
}

// -----

// expected-error @below {{cannot convert w from float32 to int8}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] int8 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
}
