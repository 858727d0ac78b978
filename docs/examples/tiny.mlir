// Two layers of one matrix. Ranks 0 and 1 train on its rows in float32. Three
// more hosts each have an engine that wants its columns in bfloat16.

reshard.transition "tiny" ranks 8 attributes {staging = 65536} {
  reshard.cluster "pairs" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e10, 0.0] local [1.0e11, 0.0] nic [1.0e10, 0.0]
  reshard.mesh train "dp=2" ["dp"] [2] on [0-1]
  reshard.mesh rollout "tp=2,replicas=3" ["tp", "replicas"] [2, 3] on [2-7]

  %down = reshard.tensor "layers.{layer}.down" [192, 256] layers 0:2
  %train = reshard.buffer train "layers.{layer}.down" [96, 256] float32 on [0-1] layers 0:2
  %top = reshard.piece %down layers 0:2 [0:96, 0:256] in %train on [0]
  %bottom = reshard.piece %down layers 0:2 [96:192, 0:256] in %train on [1]
  %rollout = reshard.buffer rollout "layers.{layer}.down" [192, 128] bfloat16 on [2-7] layers 0:2
  %left = reshard.piece %down layers 0:2 [0:192, 0:128] in %rollout on [2, 4, 6]
  %right = reshard.piece %down layers 0:2 [0:192, 128:256] in %rollout on [3, 5, 7]
}
