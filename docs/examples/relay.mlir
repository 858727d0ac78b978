// A hand-written relay. Rank 0 trains; rank 1 receives the weights and passes
// them on to rank 2, 64 bytes at a time.

reshard.transition "relay" ranks 3 level rounds version 3 {
  reshard.mesh train "one trainer" ["dp"] [1] on [0]
  reshard.mesh rollout "two engines" ["replicas"] [2] on [1-2]

  %w = reshard.tensor "w" [10, 8]
  %train = reshard.buffer train "w" [10, 8] float32 on [0]
  %rollout = reshard.buffer rollout "w" [10, 8] bfloat16 on [1-2]
  %source = reshard.piece %w [0:10, 0:8] in %train
  %target = reshard.piece %w [0:10, 0:8] in %rollout

  %move = reshard.move %source -> %target [0:10, 0:8] as bfloat16 to [1-2]

  reshard.phase rounds 3 {
    %stream = reshard.stream (%move) window 64
    reshard.pack %stream on [0] at [0]
    reshard.step {
      reshard.send %stream from 0 at 0 to [1] at [0]
    }
    reshard.step {
      reshard.send %stream from 1 at 0 to [2] at [64]
    }
    reshard.unpack %stream on [1-2] at [0, 64]
  }
}
