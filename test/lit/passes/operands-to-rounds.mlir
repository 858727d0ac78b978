// RUN: reshard-opt %s --reshard-pipeline | FileCheck %s
// RUN: reshard-compiler compile %s -o %t.rplan

// Two shards share a block. They exchange one scale, and all weights travel as FP8.
// CHECK-LABEL: "fp8"
// CHECK: [1:2] as float32 to [0]
// CHECK: [1:2] as float32 to [1]
// CHECK: [0:192, 0:128] as float8_e4m3fn
// CHECK: reshard.phase rounds 1 measures(
// CHECK: reshard.phase rounds 1 waits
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
