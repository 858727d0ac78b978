// RUN: reshard-opt %s --split-input-file --verify-diagnostics

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{tensor w needs positive sizes}}
  %w = reshard.tensor "w" [4, 0]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{at most 70368744177664 elements}}
  %w = reshard.tensor "w" [4294967296, 4294967296]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{the layers of w must ascend}}
  %w = reshard.tensor "w" [4] layers 2:4, 0:1
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{expected float32, bfloat16, float16}}
  %b = reshard.buffer train "w" [4] float31 on [0]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{expected one or more ascending ranks}}
  %b = reshard.buffer train "w" [4] float32 on [1, 0]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{expected a rising run of ranks below 16384}}
  %b = reshard.buffer train "w" [4] float32 on [0-99999999999]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{each needs its placeholder in the name}}
  %b = reshard.buffer train "w" [4] float32 on [0] layers 0:2
}

// -----

// expected-error @below {{buffer w is on rank 1, which its side does not have}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %b = reshard.buffer train "w" [4] float32 on [1]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{piece [2:5] is not a part of w [0:4]}}
  %c = reshard.piece %w [2:5] in %to
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{at offset 1 reaches outside the 4 elements of w}}
  %c = reshard.piece %w [0:4] in %to at 1
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{rank 0 is not among the buffer's holders: 1}}
  %c = reshard.piece %w [0:4] in %to on [0]
}

// -----

reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{padding 3:5 of w must lie in a rollout buffer}}
  reshard.pad %to 3:5 on [1]
}

// -----

// expected-error @below {{tensor s is [0:2], but to go with w it must be [0:1]}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %s = reshard.tensor "s" [2] block_scale of %w
}

// -----

// expected-error @below {{must say `level moves` or `level rounds`}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1] from 0
}

// -----

// expected-error @below {{expected balance, relay, collectives, merge or pipeline, not speed}}
reshard.transition "bad" ranks 2 attributes {disabled = ["speed"]} {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
}

// -----

// expected-error @below {{one enter and one exit go with `after plan_memory`}}
reshard.transition "bad" ranks 2 after plan_memory {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
}

// -----

// expected-error @below {{a transition needs one train mesh}}
reshard.transition "bad" ranks 2 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  reshard.mesh train "again" ["dp"] [1] on [0]
}

// -----

reshard.transition "bad" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{box [1:5] is not a part of piece [0:4]}}
  %m = reshard.move %a -> %b [1:5] as float32 to [1]
}

// -----

reshard.transition "bad" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{an operand must come from an earlier reshard.piece}}
  %m = reshard.move %a -> %c [0:4] as float32 to [1]
  %c = reshard.piece %w [0:4] in %to
}

// -----

reshard.transition "bad" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  // expected-error @below {{rank 1 is not among the source's holders: 0}}
  %m = reshard.move %a -> %b [0:4] as float32 to [1] from 1
}

// -----

reshard.transition "bad" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1]
  reshard.phase {
    // expected-error @below {{the moves of a stream need `from` or `local`}}
    %s = reshard.stream (%m)
  }
}

// -----

reshard.transition "bad" ranks 2 level moves {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1] from 0
  reshard.phase {
    // expected-error @below {{a collective carries only moves with `via` and `over`}}
    %s = reshard.stream (%m) by broadcast
  }
}

// -----

reshard.transition "bad" ranks 2 level rounds {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1]
  reshard.phase rounds 1 {
    // expected-error @below {{a stream needs a window, one pack and one unpack}}
    %s = reshard.stream (%m) window 16
    reshard.pack %s on [0] at [0]
  }
}

// -----

reshard.transition "bad" ranks 2 level rounds {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [4]
  %from = reshard.buffer train "w" [4] float32 on [0]
  %to = reshard.buffer rollout "w" [4] float32 on [1]
  %a = reshard.piece %w [0:4] in %from
  %b = reshard.piece %w [0:4] in %to
  %m = reshard.move %a -> %b [0:4] as float32 to [1]
  // expected-error @below {{a phase lists streams and packs, then steps, then unpacks}}
  reshard.phase rounds 1 {
    %s = reshard.stream (%m) window 16
    reshard.unpack %s on [1] at [0]
    reshard.pack %s on [0] at [0]
  }
}

// -----

// expected-error @below {{the IR has format version 5, but this release reads versions 1 to 4}}
reshard.transition "newer" ranks 2 version 5 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
}

// -----

reshard.transition "bad" ranks 2 version 3 {
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  // expected-error @below {{only scales have an encoding}}
  %w = reshard.tensor "w" [4, 8] encoding [1, 32] float8_e4m3fn e8m0
}
