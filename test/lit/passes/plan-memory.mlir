// RUN: reshard-opt %s --reshard-plan-memory --split-input-file --verify-diagnostics | FileCheck %s

// CHECK-LABEL: "everything"
// CHECK: reshard.enter
// CHECK-NEXT: reshard.release grads
// CHECK-NEXT: reshard.offload optimizer
// CHECK-NEXT: reshard.wake_weights
// CHECK-NEXT: reshard.transfer offloading
// CHECK-NEXT: reshard.wake_cache
// CHECK-NEXT: }
// CHECK-NEXT: reshard.exit
// CHECK-NEXT: reshard.sleep
// CHECK-NEXT: reshard.reload weights
// CHECK-NEXT: reshard.reload optimizer
// CHECK-NEXT: reshard.rebuild grads
reshard.transition "everything" ranks 1 level rounds
    attributes {offloaded = ["weights", "optimizer", "grads"],
                rollout_memory = #reshard.rollout_memory<managed>} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [0]
  %w = reshard.tensor "w" [256]
  %from = reshard.buffer train "w" [256] float32 on [0]
  %to = reshard.buffer rollout "w" [256] float32 on [0]
  %a = reshard.piece %w [0:256] in %from
  %b = reshard.piece %w [0:256] in %to
  reshard.state grads 1024 on [0]
  reshard.state optimizer 2048 on [0]
  %m = reshard.move %a -> %b [0:256] as float32 to [0]
  reshard.phase rounds 64 {
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
    reshard.unpack %s on [0] at [0]
  }
}

// -----

// Training takes 4,128 bytes and the table of copies 80,896. Dropping the gradients
// makes room for the engine.
// CHECK-LABEL: "only what it must"
// CHECK: reshard.enter
// CHECK-NEXT: reshard.release grads
// CHECK-NEXT: reshard.wake_weights
// CHECK-NEXT: reshard.transfer
// CHECK-NEXT: reshard.wake_cache
reshard.transition "only what it must" ranks 1 level rounds
    attributes {auto_offload, device = "cpu", device_memory = 85024,
                rollout_memory = #reshard.rollout_memory<engine>} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [0]
  %w = reshard.tensor "w" [256]
  %from = reshard.buffer train "w" [256] float32 on [0]
  %to = reshard.buffer rollout "w" [256] float32 on [0]
  %a = reshard.piece %w [0:256] in %from
  %b = reshard.piece %w [0:256] in %to
  reshard.state grads 1024 on [0]
  reshard.state optimizer 2048 on [0]
  %m = reshard.move %a -> %b [0:256] as float32 to [0]
  reshard.phase rounds 64 {
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
    reshard.unpack %s on [0] at [0]
  }
}

// -----

// Both sets of weights do not fit, so they are sent from the host.
// CHECK-LABEL: "engine wakes whole"
// CHECK: reshard.enter
// CHECK-NEXT: reshard.offload weights
// CHECK-NEXT: reshard.wake_weights
// CHECK-NEXT: reshard.transfer
// CHECK-NEXT: reshard.wake_cache
reshard.transition "engine wakes whole" ranks 1 level rounds
    attributes {offloaded = ["weights"], device = "cpu", device_memory = 85024,
                rollout_memory = #reshard.rollout_memory<engine>} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [0]
  %w = reshard.tensor "w" [256]
  %from = reshard.buffer train "w" [256] float32 on [0]
  %to = reshard.buffer rollout "w" [256] float32 on [0]
  %a = reshard.piece %w [0:256] in %from
  %b = reshard.piece %w [0:256] in %to
  reshard.state grads 1024 on [0]
  reshard.state optimizer 2048 on [0]
  %m = reshard.move %a -> %b [0:256] as float32 to [0]
  reshard.phase rounds 64 {
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
    reshard.unpack %s on [0] at [0]
  }
}

// -----

// expected-error @below {{the least that works is --device-memory 86048, or use --offload auto}}
reshard.transition "bad" ranks 1 level rounds
    attributes {device = "cpu", device_memory = 85024,
                rollout_memory = #reshard.rollout_memory<engine>} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [0]
  %w = reshard.tensor "w" [256]
  %from = reshard.buffer train "w" [256] float32 on [0]
  %to = reshard.buffer rollout "w" [256] float32 on [0]
  %a = reshard.piece %w [0:256] in %from
  %b = reshard.piece %w [0:256] in %to
  reshard.state grads 1024 on [0]
  reshard.state optimizer 2048 on [0]
  %m = reshard.move %a -> %b [0:256] as float32 to [0]
  reshard.phase rounds 64 {
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
    reshard.unpack %s on [0] at [0]
  }
}

// -----

// expected-error @below {{the least that works is --host-memory 2048}}
reshard.transition "bad" ranks 1 level rounds
    attributes {offloaded = ["optimizer"], host_memory = 2047} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [0]
  %w = reshard.tensor "w" [256]
  %from = reshard.buffer train "w" [256] float32 on [0]
  %to = reshard.buffer rollout "w" [256] float32 on [0]
  %a = reshard.piece %w [0:256] in %from
  %b = reshard.piece %w [0:256] in %to
  reshard.state grads 1024 on [0]
  reshard.state optimizer 2048 on [0]
  %m = reshard.move %a -> %b [0:256] as float32 to [0]
  reshard.phase rounds 64 {
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
    reshard.unpack %s on [0] at [0]
  }
}
