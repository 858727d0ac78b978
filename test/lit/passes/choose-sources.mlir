// RUN: reshard-opt %s --reshard-choose-sources --split-input-file --verify-diagnostics | FileCheck %s

// The same rank, then the same host, then any holder.
// CHECK-LABEL: "nearest"
// CHECK: [0:64, 0:1024] as float32 to [1] local
// CHECK-NEXT: [0:64, 0:1024] as float32 to [3] from 2
// CHECK-NEXT: [0:32, 0:1024] as float32 to [4] from 1
// CHECK-NEXT: [32:64, 0:1024] as float32 to [4] from 2
reshard.transition "nearest" ranks 5 level moves {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [3] on [0-2]
  reshard.mesh rollout "r" ["tp"] [5] on [0-4]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [1-2]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1, 3-4]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1, 3-4]
}

// -----

// CHECK-LABEL: "unbalanced"
// CHECK: to [1] local
// CHECK-NEXT: [0:64, 0:1024] as float32 to [3-4] from 1
// CHECK-NEXT: }
reshard.transition "unbalanced" ranks 5 level moves attributes {disabled = ["balance"]} {
  reshard.cluster "c" ranks_per_host 2 nics_per_host 2 memory 0, 0 peer_memory 0, 0
      device [1.0e12, 0.0] pcie [1.0e9, 0.0] local [1.0e10, 0.0] nic [1.0e9, 1.0e-7]
  reshard.mesh train "t" ["dp"] [3] on [0-2]
  reshard.mesh rollout "r" ["tp"] [5] on [0-4]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [1-2]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1, 3-4]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1, 3-4]
}

// -----

// Every rank of a copy of the trainer gets the tensor, wanted or not.
// CHECK-LABEL: "gather"
// CHECK: to [1] from 0 via 0 over [0-3]
reshard.transition "gather" ranks 4 level moves attributes {gather} {
  reshard.mesh train "t" ["dp"] [4] on [0-3]
  reshard.mesh rollout "r" ["tp"] [1] on [1]
  %w = reshard.tensor "w" [64, 1024]
  %from = reshard.buffer train "w" [64, 1024] float32 on [0]
  %to = reshard.buffer rollout "w" [64, 1024] float32 on [1]
  %a = reshard.piece %w [0:64, 0:1024] in %from
  %b = reshard.piece %w [0:64, 0:1024] in %to
  %m = reshard.move %a -> %b [0:64, 0:1024] as float32 to [1]
}
