// Every op, printed and parsed again, in custom and in generic form.
// RUN: reshard-opt %s > %t.custom
// RUN: reshard-opt %t.custom | diff %t.custom -
// RUN: reshard-opt %s --mlir-print-op-generic | reshard-opt | diff %t.custom -
// RUN: FileCheck %s < %t.custom

// CHECK: reshard.transition "all" ranks 8 level rounds attributes {rollout_memory = #reshard.rollout_memory<managed>, staging = 4096 : i64}
reshard.transition "all" ranks 8 level rounds attributes
    {rollout_memory = #reshard.rollout_memory<managed>, staging = 4096} {
  // CHECK: reshard.cluster "two" ranks_per_host 4 nics_per_host 1 memory 1024, 2048 peer_memory 2, 1
  reshard.cluster "two" ranks_per_host 4 nics_per_host 1 memory 1024, 2048 peer_memory 2, 1
      device [8.0, 0.0] pcie [4.0, 0.0] local [2.0, 0.0] nic [1.0, 0.5]
  // CHECK: reshard.mesh train "t" ["dp"] [2] on [1, 0] flat
  reshard.mesh train "t" ["dp"] [2] on [1, 0] flat
  // CHECK: reshard.mesh rollout "r" ["tp", "pp"] [4, 2] on [0-7]
  reshard.mesh rollout "r" ["tp", "pp"] [4, 2] on [0, 1, 2-7]

  // CHECK: %up = reshard.tensor "{layer}.{expert}.up.weight" [4, 8] layers 0:1, 2:4 experts 2
  %w = reshard.tensor "{layer}.{expert}.up.weight" [4, 8] layers 0:1, 2:4 experts 2
  // CHECK: %scale = reshard.tensor "scale" [1, 1] layers 0:1, 2:4 experts 2 block_scale of %up
  %s = reshard.tensor "scale" [1, 1] layers 0:1, 2:4 experts 2 block_scale of %w
  // CHECK: block_scale of %up encoding [1, whole] float8_e4m3fn float32{{$}}
  %rows = reshard.tensor "rows" [4, 1] layers 0:1, 2:4 experts 2 block_scale of %w
      encoding [1, whole] float8_e4m3fn float32 divides
  // CHECK: encoding [2, 4] float8_e4m3fn e8m0 floor 2.500000e-01 divides
  %mx = reshard.tensor "mx" [2, 2] layers 0:1, 2:4 experts 2 block_scale of %w
      encoding [2, 4] float8_e4m3fn e8m0 floor 0.25 divides
  // CHECK: reshard.tensor "b" [4, 2] layers 0:1, 2:4 experts 2 lora_b of %up {lora_scale = 2.0
  %b = reshard.tensor "b" [4, 2] layers 0:1, 2:4 experts 2 lora_b of %w {lora_scale = 2.0}
  // CHECK: %train.fc = reshard.buffer train "{layer}.{expert}.fc" [4, 8] float32 on [0-1] layers 0:2 experts 0:2 chunk 1 slack 8 aliases ["other"]
  %from = reshard.buffer train "{layer}.{expert}.fc" [4, 8] float32 on [0-1]
      layers 0:2 experts 0:2 chunk 1 slack 8 aliases ["other"]
  // CHECK: reshard.buffer rollout "{layer}.w13" [2, 9, 4] bfloat16 on [0, 3-7:2] layers 2:4
  %to = reshard.buffer rollout "{layer}.w13" [2, 9, 4] bfloat16 on [0, 3, 5, 7] layers 2:4
  %work = reshard.buffer workspace "scales" [4] float32 on [0]
  %scales = reshard.piece %s layers 2:4 experts 0:2 [0:1] in %work
  // CHECK: reshard.piece %up layers 2:4 experts 0:2 [0:4, 0:8] in %train.fc on [0] first_layer 0 scales %piece
  %source = reshard.piece %w layers 2:4 experts 0:2 [0:4, 0:8] in %from on [0] first_layer 0
      scales %scales
  // CHECK: in %rollout.w13 at 4 strides [0, 32, 1, 4]
  %target = reshard.piece %w layers 2:4 experts 0:2 [0:4, 0:8] in %to at 4 strides [0, 32, 1, 4]
  // CHECK: reshard.pad %rollout.w13 0:4 on [3]
  reshard.pad %to 0:4 on [3]
  // CHECK: reshard.state master 64 on [0-1]
  reshard.state master 64 on [0-1]

  // CHECK: layers 2:3 [1:2, 0:8] as bfloat16 to [3, 5]
  %move = reshard.move %source -> %target layers 2:3 [1:2, 0:8] as bfloat16 to [3, 5]

  // CHECK:      reshard.phase rounds 2 waits measures(%piece_0) {
  // CHECK-NEXT:   %stream = reshard.stream (%move) window 16
  // CHECK-NEXT:   reshard.pack %stream on [0] at [32]
  // CHECK-NEXT:   reshard.step {
  // CHECK-NEXT:     reshard.send %stream from 0 at 32 to [3, 5] at [0, 16]
  // CHECK-NEXT:     reshard.broadcast 16 bytes at 0 from 3 over [3, 5]
  // CHECK-NEXT:     reshard.all_gather 16 bytes at 0 over [3-7:2]
  // CHECK-NEXT:   }
  // CHECK-NEXT:   reshard.unpack %stream on [3, 5] at [0]
  reshard.phase rounds 2 waits measures(%source) {
    %stream = reshard.stream (%move) window 16
    reshard.pack %stream on [0] at [32]
    reshard.step {
      reshard.send %stream from 0 at 32 to [3, 5] at [0, 16]
      reshard.broadcast 16 bytes at 0 from 3 over [3, 5]
      reshard.all_gather 16 bytes at 0 over [3, 5, 7]
    }
    reshard.unpack %stream on [3, 5] at [0]
  }
  // CHECK: reshard.phase rounds 1 pipelined {
  // CHECK: reshard.forward 32 bytes from 0 at 16 to [0, 3] at [64, 0]
  reshard.phase rounds 1 pipelined {
    reshard.step {
      reshard.forward 32 bytes from 0 at 16 to [0, 3] at [64, 0]
    }
  }
  // CHECK: reshard.offload master stays 32
  // CHECK: reshard.transfer offloading
  reshard.enter {
    reshard.release grads
    reshard.offload master stays 32
    reshard.wake_weights
    reshard.transfer offloading
    reshard.wake_cache
  }
  // CHECK: reshard.rebuild grads
  reshard.exit {
    reshard.sleep
    reshard.reload weights
    reshard.rebuild grads
  }
}

// CHECK: reshard.transition "routes" ranks 3 level moves version 3 attributes {disabled = ["merge"], pipelined = false, replicas = array<i32: 0, 1>}
reshard.transition "routes" ranks 3 level moves version 3
    attributes {disabled = ["merge"], pipelined = false, replicas = array<i32: 0, 1>} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // CHECK: as float32 to [1-2] from 0 via 1 over [1-2]
  %m = reshard.move %a -> %b [0:4] as float32 to [1-2] from 0 via 1 over [1-2]
  // CHECK: as float32 to [0] local
  %local = reshard.move %a -> %a [0:4] as float32 to [0] local
  reshard.phase {
    // CHECK: reshard.stream (%move) by all_gather
    %s = reshard.stream (%m) by all_gather
  }
}
