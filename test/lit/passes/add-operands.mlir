// RUN: reshard-opt %s --reshard-add-operands --split-input-file --verify-diagnostics | FileCheck %s

// Each shard gets the blocks that it touches; both touch the middle one.
// CHECK-LABEL: "fp8"
// CHECK: %[[FIRST:.*]] = reshard.piece %s [0:2] in %workspace
// CHECK: [0:192, 0:128] in %train.w on [0] scales %[[FIRST]]
// CHECK: %[[SECOND:.*]] = reshard.piece %s [1:3] in %workspace
// CHECK: [192:384, 0:128] in %train.w on [1] scales %[[SECOND]]
reshard.transition "fp8" ranks 3 {
  reshard.mesh train "t" ["dp"] [2] on [0-1]
  reshard.mesh rollout "r" ["tp"] [1] on [2]
  %w = reshard.tensor "w" [384, 128]
  %s = reshard.tensor "s" [3, 1] block_scale of %w
  %from = reshard.buffer train "w" [192, 128] bfloat16 on [0-1]
  %a0 = reshard.piece %w [0:192, 0:128] in %from on [0]
  %a1 = reshard.piece %w [192:384, 0:128] in %from on [1]
  %to = reshard.buffer rollout "w" [384, 128] float8_e4m3fn on [2]
  %b = reshard.piece %w [0:384, 0:128] in %to
  %scales = reshard.buffer rollout "s" [3, 1] float32 on [2]
  %c = reshard.piece %s [0:3] in %scales
}

// -----

// A shard of rows needs all of A, and its own rows of B.
// CHECK-LABEL: "lora"
// CHECK: %[[A:.*]] = reshard.piece %a [0:2, 0:8] in %workspace
// CHECK: %[[B:.*]] = reshard.piece %b [2:4, 0:2] in %workspace
// CHECK: in %train.w lora %[[A]], %[[B]]
reshard.transition "lora" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4, 8]
  %fa = reshard.tensor "a" [2, 8] lora_a of %w
  %fb = reshard.tensor "b" [4, 2] lora_b of %w {lora_scale = 1.0}
  %from = reshard.buffer train "w" [2, 8] bfloat16 on [0]
  %a = reshard.piece %w [2:4, 0:8] in %from
}

// -----

// expected-error @below {{w has one LoRA factor}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4, 8]
  %fb = reshard.tensor "b" [4, 2] lora_b of %w {lora_scale = 1.0}
  %from = reshard.buffer train "w" [2, 8] bfloat16 on [0]
  %a = reshard.piece %w [2:4, 0:8] in %from
}
