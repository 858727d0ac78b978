// RUN: reshard-opt %s --reshard-check --split-input-file --verify-diagnostics | FileCheck %s

// IR of any level is checked, and left as it is.
// CHECK-LABEL: "sound"
// CHECK: reshard.move
// CHECK-NOT: reshard.phase
reshard.transition "sound" ranks 3 level moves version 3 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1-2]
}

// -----

reshard.transition "t" ranks 3 level moves version 3 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  // expected-note @below {{it lies in this piece}}
  %b = reshard.piece %w [0:4] in %to
  %l = reshard.move %a -> %b [0:4] as float32 to [1]
  // expected-note @below {{it is also written here}}
  %m = reshard.move %a -> %b [0:4] as float32 to [2]
  // expected-error @below {{on rank 2, w[2] is written 2 times}}
  %n = reshard.move %a -> %b [2:4] as float32 to [2]
}

// -----

// Each part of the proof reports its own finding.
reshard.transition "t" ranks 3 level rounds version 3 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  // expected-note @below {{it would go stale in this buffer}}
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  // expected-error @below {{on rank 2, w[0] is never written}}
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1-2]
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) window 16
    // expected-note @below {{it is packed here}}
    reshard.pack %s on [0] at [0]
    reshard.step {
      // expected-note @below {{this sends it there, but too late or to another offset}}
      reshard.send %s from 0 at 0 to [1] at [16]
    }
    // expected-error @below {{rank 1 unpacks the stream of w [0:4] from offset 0, where it has not arrived}}
    reshard.unpack %s on [1] at [0]
  }
  reshard.enter {
    // expected-error @below {{the way back does not restore optimizer}}
    reshard.offload optimizer
    reshard.wake_weights
    reshard.transfer
    reshard.wake_cache
  }
  reshard.exit {
    reshard.sleep
  }
}

// -----

reshard.transition "t" ranks 3 level rounds version 3 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1-2]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1-2]
  reshard.phase rounds 1 pipelined {
    %s = reshard.stream (%m) window 16
    // expected-note @below {{only one step may read what is packed here}}
    reshard.pack %s on [0] at [0]
    reshard.step {
      reshard.forward 16 bytes from 0 at 0 to [1] at [0]
    }
    reshard.step {
      // expected-error @below {{rank 0 forwards offset 0 in step 1, when it may hold another round's bytes}}
      reshard.forward 16 bytes from 0 at 0 to [2] at [0]
    }
    reshard.unpack %s on [1-2] at [0]
  }
}
