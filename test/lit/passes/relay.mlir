// RUN: reshard-opt %s --reshard-relay --split-input-file --verify-diagnostics | FileCheck %s

// The source sends each half once; the two receivers exchange them.
// CHECK-LABEL: "remote replicas"
// CHECK: [0:32, 0:1024] as float32 to [2-3] from 0 via 2 over [2-3]
// CHECK-NEXT: [32:64, 0:1024] as float32 to [2-3] from 0 via 3 over [2-3]
reshard.transition "remote replicas" ranks 4 level moves {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [2-3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [2-3] from 0
}

// -----

// CHECK-LABEL: "one host"
// CHECK: [0:64, 0:1024] as float32 to [2-3] from 0{{$}}
reshard.transition "one host" ranks 4 level moves {
  reshard.cluster "c" ranks_per_host 4 nics_per_host 4 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [2-3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [2-3] from 0
}

// -----

// CHECK-LABEL: "disabled"
// CHECK: [0:64, 0:1024] as float32 to [2-3] from 0{{$}}
reshard.transition "disabled" ranks 4 level moves attributes {disabled = ["relay"]} {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [1] on [0]
  reshard.mesh rollout "r" ["tp"] [2] on [2-3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [2-3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [2-3] from 0
}

// -----

// In a pipeline the origin is the relay for a lone taker, and any rank may help.
// CHECK-LABEL: "helpers"
// CHECK: [0:64, 0:1024] as float32 to [3] from 0 via 0 over [0-3]
reshard.transition "helpers" ranks 4 level moves attributes {pipelined = true} {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [3] on [0-2]
  reshard.mesh rollout "r" ["tp"] [1] on [3]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [3]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [3] from 0
}
