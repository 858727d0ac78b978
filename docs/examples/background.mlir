// Rank 0 trains, and ranks 1 and 2 are engines. The phase says where each
// stream lies in each rank's image, and the runtime carries it between them.

reshard.transition "background" ranks 3 level rounds version 4 attributes {delta} {
  reshard.mesh train "trainer" ["dp"] [1] on [0]
  reshard.mesh rollout "engines" ["replicas"] [2] on [1-2]
  %w = reshard.tensor "w" [10, 8]
  %master = reshard.buffer train "w" [10, 8] float32 on [0]
  %served = reshard.buffer rollout "w" [10, 8] bfloat16 on [1-2]
  %source = reshard.piece %w [0:10, 0:8] in %master
  %target = reshard.piece %w [0:10, 0:8] in %served
  %top = reshard.move %source -> %target [0:4, 0:8] as bfloat16 to [1-2]
  %bottom = reshard.move %source -> %target [4:10, 0:8] as bfloat16 to [1-2]

  reshard.phase rounds 1 background {
    %first = reshard.stream (%top) window 64
    %second = reshard.stream (%bottom) window 96
    reshard.pack %first on [0] at [0]
    reshard.pack %second on [0] at [64]
    reshard.unpack %first on [1-2] at [96]
    reshard.unpack %second on [1-2] at [0]
  }
  reshard.host_buffer on [0] image 160 spare 160
  reshard.host_buffer on [1-2] image 160 spare 80
}
