#ifndef RESHARD_PASSES_PASSES_TD
#define RESHARD_PASSES_PASSES_TD

include "mlir/Pass/PassBase.td"

class Reshard_Pass<string name>
    : Pass<"reshard-" # name, "::reshard::ir::TransitionOp">;

def AddOperands : Reshard_Pass<"add-operands"> {
  let summary = "Give train pieces the workspace that FP8 and LoRA need";
  let description = [{
    A piece that is quantised gets a table of the scales of the blocks it
    touches, and one with LoRA factors gets the parts of A and B that merge into
    it. Pieces that need the same part of a factor share it. Later passes fill
    these workspace pieces with ordinary moves.

    Input, at level `layouts`, where the rollout side holds `w` in FP8:

    ```mlir
    %piece = reshard.piece %w [0:128, 0:256] in %train.w on [0]
    ```

    Output:

    ```mlir
    %scales = reshard.piece %scales.w [0:1, 0:2] in %workspace on [0]
    %piece = reshard.piece %w [0:128, 0:256] in %train.w on [0] scales %scales
    ```
  }];
}

def Intersect : Reshard_Pass<"intersect"> {
  let summary = "Turn the overlaps of the two layouts into moves";
  let description = [{
    Every rollout piece is covered exactly once, or the transition is refused.
    A move travels in the narrower of its two types. Scale tables that share a
    block exchange their parts of it.

    Input, at level `layouts`:

    ```mlir
    %a = reshard.piece %w [0:32, 0:64] in %train.w on [0]
    %b = reshard.piece %w [0:64, 0:32] in %rollout.w on [2-3]
    ```

    Output, at level `moves`:

    ```mlir
    %move = reshard.move %a -> %b [0:32, 0:32] as bfloat16 to [2-3]
    ```
  }];
}

def ChooseSources : Reshard_Pass<"choose-sources"> {
  let summary = "Pick the replica that each move reads";
  let description = [{
    First it settles the strategy, unless the transition states `pipelined` or
    `gather`. It simulates the pipelined plan, the plain one, `gather`, and the
    plan without each optimisation. The fastest that fits the device's limit
    goes into the transition's attributes.

    A rank reads itself if it can, then a rank of its host; the rest of the load
    is levelled over all holders, splitting moves by rows. With `balance`
    disabled, the first holder serves all other ranks. With `gather`, each move
    instead goes to every rank of a copy of the trainer.

    Input, where ranks 0 and 1 hold `%a`:

    ```mlir
    reshard.move %a -> %b [0:32, 0:32] as bfloat16 to [2-3]
    ```

    Output:

    ```mlir
    reshard.move %a -> %b [0:16, 0:32] as bfloat16 to [2-3] from 0
    reshard.move %a -> %b [16:32, 0:32] as bfloat16 to [2-3] from 1
    ```
  }];
}

def Relay : Reshard_Pass<"relay"> {
  let summary = "Let the ranks that want the same bytes spread them";
  let description = [{
    A move to several ranks on other hosts is sent to just one of them, and the
    receivers share that work evenly. In a pipelined plan every move that leaves
    its rank has a relay, which may be its origin. Hosts whose NICs have time to
    spare relay more, and `over` has all ranks that may help. `relay` disables
    it.

    Input, a move with a source:

    ```mlir
    [0:32, 0:32] as bfloat16 to [2-3] from 0
    ```

    Output:

    ```mlir
    [0:16, 0:32] as bfloat16 to [2-3] from 0 via 2 over [2-3]
    [16:32, 0:32] as bfloat16 to [2-3] from 0 via 3 over [2-3]
    ```
  }];
}

def Schedule : Reshard_Pass<"schedule"> {
  let summary = "Order moves into phases of streams, largest tensor first";
  let description = [{
    Each family of rollout tensors starts a phase, unless it is small or it
    fills links that the phase before leaves idle; `merge` disables both. With
    managed rollout memory only small families merge, so that storages are
    allocated and freed one after another. In a pipelined plan, each phase has
    one kind of piece for each rank: all that the same ranks hold. In a
    background plan, one `background` phase has all the engine's own tensors.

    Input:

    ```mlir
    %m = reshard.move ... to [2-3] from 0 via 2 over [2-3]
    %n = reshard.move ... to [2-3] from 0 via 3 over [2-3]
    ```

    Output:

    ```mlir
    reshard.phase {
      %s = reshard.stream (%m)
      %t = reshard.stream (%n)
    }
    ```
  }];
}

def FormCollectives : Reshard_Pass<"form-collectives"> {
  let summary = "Choose between sends, broadcast and all-gather";
  let description = [{
    Streams that reach the same ranks are costed together. `collectives`
    disables it, leaving sends. It leaves pipelined phases alone.

    Input:

    ```mlir
    %s = reshard.stream (%m)
    %t = reshard.stream (%n)
    ```

    Output:

    ```mlir
    %s = reshard.stream (%m) by all_gather
    %t = reshard.stream (%n) by all_gather
    ```
  }];
}

def SplitRounds : Reshard_Pass<"split-rounds"> {
  let summary = "Cut each phase into rounds that fit a staging slot";
  let description = [{
    All streams of a phase advance by the same fraction each round, which keeps
    the load on the links even. There are more rounds than staging demands if
    that is faster. A phase with too many streams for even the smallest windows
    becomes several.

    Input:

    ```mlir
    reshard.phase {
      %s = reshard.stream (%m) by all_gather
    ```

    Output:

    ```mlir
    reshard.phase rounds 2 {
      %s = reshard.stream (%m) by all_gather window 512
    ```
  }];
}

def AssignStaging : Reshard_Pass<"assign-staging"> {
  let summary = "Place windows in staging and spell out each round";
  let description = [{
    Adds `pack`, `step` and `unpack`, and takes the routes off the moves. Sends
    carry a relayed stream to its relay, then along the relay's rail to one rank
    of each host, then to the takers there. An all-gather is one ring, or if
    that is faster, runs across hosts first and then inside each. A pipelined
    phase takes the same three hops by `forward`, through whichever ranks of
    each host keep its NICs evenly loaded.

    Input, at level `moves`:

    ```mlir
    %s = reshard.stream (%m) by all_gather window 512
    ```

    Output, at level `rounds`:

    ```mlir
    %s = reshard.stream (%m) window 512
    reshard.pack %s on [0] at [0]
    reshard.step { reshard.send %s from 0 at 0 to [2] at [0] }
    reshard.step { reshard.all_gather 512 bytes at 0 over [2-3] }
    reshard.unpack %s on [2-3] at [0]
    ```
  }];
}

def PlanMemory : Reshard_Pass<"plan-memory"> {
  let summary = "Order offloads and wake-ups around the transfer";
  let description = [{
    Adds `enter` and `exit`. Of the orders that the options allow, it takes the
    one that copies least among those whose peaks are within the limits, or
    refuses with the least limit that would work. If the transition names no
    `device`, it gets `cuda` where a cluster is named or gives the limit, and
    otherwise what this machine has.

    Input:

    ```mlir
    reshard.transition "t" ranks 4 level rounds attributes {offloaded = ["optimizer"]}
    ```

    Output:

    ```mlir
    reshard.enter {
      reshard.wake_weights
      reshard.transfer
      reshard.offload optimizer
      reshard.wake_cache
    }
    reshard.exit { ... }
    ```
  }];
}

def Check : Reshard_Pass<"check"> {
  let summary = "Prove the transition right";
  let description = [{
    Runs the checker, and reports each finding at its op, with notes at the
    others that it concerns. It changes nothing: IR that is not yet a whole plan
    is lowered in a copy.

    Input, at any level:

    ```mlir
    reshard.send %s from 0 at 0 to [1] at [64]
    ...
    reshard.unpack %s on [1] at [0]
    ```

    Output:

    ```text
    error: rank 1 unpacks the stream of w [0:16] from offset 0, where it has not arrived
    note: this sends it there, but too late or to another offset
    ```
  }];
}

#endif // RESHARD_PASSES_PASSES_TD
