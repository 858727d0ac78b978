#ifndef RESHARD_DIALECT_OPS_TD
#define RESHARD_DIALECT_OPS_TD

include "dialect/LayoutOps.td"

def Reshard_MoveOp : Reshard_TopLevelOp<"move", [Named]> {
  let summary = "Copies a box of one tensor from a piece to another";
  let description = [{
    The box travels as the given type. At level `moves`, passes fill in
    the route: `from` one holder of the source, or `local` if each rank reads
    its own; then, to be spread, `via` one of the ranks it is spread `over`.

    ```mlir
    %m = reshard.move %a -> %b [0:4, 0:8] as bfloat16 to [2-3] from 0
        via 2 over [2-3]
    ```

    Constraints:
    - The pieces are of one tensor, and the box lies in both.
    - The ranks it goes `to` hold the target. `from` holds the source, as they
      all do if it is `local`.
    - `via` and `over` go together, and with `from`. `over` has `via` and `to`.
    - At level `rounds` it has no route.
  }];
  let arguments = (ins
    Reshard_PieceType:$source, Reshard_PieceType:$target, Reshard_BoxAttr:$box,
    Reshard_DTypeAttr:$wire, Reshard_RanksAttr:$to, UnitAttr:$local,
    OptionalAttr<Reshard_RankAttr>:$from, OptionalAttr<Reshard_RankAttr>:$via,
    OptionalAttr<Reshard_RanksAttr>:$over);
  let results = (outs Reshard_MoveType:$result);
  let assemblyFormat = [{
    $source `->` $target custom<Bare>($box) `as` custom<Bare>($wire)
    `to` custom<Bare>($to) (`local` $local^)? (`from` $from^)? (`via` $via^)?
    (`over` custom<Bare>($over)^)? attr-dict
  }];
  let extraClassDeclaration = [{
    PieceOp sourceOp();
    PieceOp targetOp();
    int64_t bytes() { return getBox().volume() * byteWidth(getWire()); }
  }];
}

def Reshard_PhaseOp : Reshard_TopLevelOp<"phase", Container> {
  let summary = "A loop of rounds, in each of which every stream advances";
  let description = [{
    A round packs, runs the steps in order, then unpacks, all in one staging
    slot. `measures` computes the FP8
    scales of train pieces first, and `waits` holds the phase back until earlier
    ones have filled its workspace. If it is `pipelined`, each step runs together
    with the next step of the round before. A `background` phase packs and unpacks
    in [host buffers](#reshardhost_buffer), between which the runtime carries the
    streams.

    ```mlir
    reshard.phase rounds 2 {
      %s = reshard.stream (%m) window 32
      reshard.pack %s on [0] at [0]
      reshard.step {
        reshard.send %s from 0 at 0 to [1] at [0]
      }
      reshard.unpack %s on [1] at [0]
    }
    ```

    Constraints:
    - `rounds` is at least 1, and level `rounds` needs it.
    - The body lists streams and packs, then steps, then unpacks. At level
      `moves` it has only streams.
    - A piece that it measures has `scales`.
    - A `background` phase is in such a transition, has one round, and has no
      step.
  }];
  let arguments = (ins OptionalAttr<Reshard_SizeAttr>:$rounds, UnitAttr:$waits, UnitAttr:$pipelined,
                       Variadic<Reshard_PieceType>:$measures, UnitAttr:$background);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = [{
    (`rounds` $rounds^)? (`waits` $waits^)? (`pipelined` $pipelined^)?
    (`background` $background^)?
    (`measures` `(` $measures^ `)`)? attr-dict-with-keyword $contents
  }];
}

def Reshard_HostBufferOp : Reshard_TopLevelOp<"host_buffer"> {
  let summary = "The pinned memory that background phases take on some ranks";
  let description = [{
    The `image` holds each stream that a rank packs or unpacks in those phases,
    whole. For deltas, a trainer needs as much again to `spare`, for the version
    before, and an engine half as much, for the deltas themselves.

    ```mlir
    reshard.host_buffer on [0-1] image 4096 spare 4096
    ```

    Constraints:
    - The transition is `background` or `delta`, and at level `rounds`.
    - The ranks are in the world.
  }];
  let arguments = (ins Reshard_RanksAttr:$ranks, Reshard_SizeAttr:$image,
                       Reshard_SizeAttr:$spare);
  let assemblyFormat = [{
    `on` custom<Bare>($ranks) `image` $image `spare` $spare attr-dict
  }];
}

def Reshard_StreamOp : Reshard_Op<"stream", [HasParent<"PhaseOp">, Named]> {
  let summary = "Moves that travel together, as one sequence of bytes";
  let description = [{
    `by` says what will carry the moves: `send`, `broadcast` or `all_gather`.
    Each round takes the next `window` bytes.

    ```mlir
    %s = reshard.stream (%m, %n) by all_gather window 4096
    ```

    Constraints:
    - It has at least one move, and the window is a multiple of 16.
    - At level `moves`, they share one route, which has `via` if a collective
      carries it. In a pipelined phase, it has no `by`, and is `local` or has `via`.
    - At level `rounds`, it has no `by`, but one `pack`, one `unpack`, and a
      window that carries it all in the phase's rounds.
  }];
  let arguments = (ins Variadic<Reshard_MoveType>:$moves,
                       OptionalAttr<Reshard_CarrierAttr>:$by,
                       OptionalAttr<Reshard_SizeAttr>:$window);
  let results = (outs Reshard_StreamType:$result);
  let assemblyFormat = [{
    ` ` `(` $moves `)` (`by` custom<Bare>($by)^)? (`window` $window^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// The first move, whose route stands for all.
    MoveOp lead();
    /// The stream's length, with padding.
    int64_t bytes();
  }];
}

class Reshard_CopyOp<string mnemonic, string what>
    : Reshard_Op<mnemonic, [HasParent<"PhaseOp">]> {
  let summary = what;
  let arguments = (ins Reshard_StreamType:$stream, Reshard_RanksAttr:$ranks,
                       DenseI64ArrayAttr:$offsets);
  let assemblyFormat = [{
    $stream `on` custom<Bare>($ranks) `at` $offsets attr-dict
  }];
}

def Reshard_PackOp : Reshard_CopyOp<"pack",
    "Copies a stream's window from its source pieces into staging"> {
  let description = [{
    ```mlir
    reshard.pack %s on [0] at [64]
    ```

    Constraints:
    - The ranks hold the source of every move.
    - `at` has one offset for each rank, or one for all. Each is a multiple of
      16, and leaves room for the window in a slot, or in a background phase in
      the rank's image.
  }];
}

def Reshard_UnpackOp : Reshard_CopyOp<"unpack",
    "Copies a stream's window from staging into its target pieces"> {
  let description = [{
    ```mlir
    reshard.unpack %s on [1-2] at [0, 64]
    ```

    Constraints:
    - Every move goes `to` the ranks.
    - `at` is as for `pack`.
  }];
}

def Reshard_StepOp : Reshard_Op<"step", Container # [HasParent<"PhaseOp">]> {
  let summary = "Transfers that are in flight at once";
  let description = [{
    None of them may read what another writes.

    ```mlir
    reshard.step {
      reshard.send %s from 0 at 0 to [1] at [0]
      reshard.send %t from 1 at 64 to [0] at [64]
    }
    ```

    Constraints:
    - In a pipelined phase the body has only `forward`, and in any other only
      `send`, `broadcast` and `all_gather`.
  }];
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = "attr-dict-with-keyword $contents";
}

class Reshard_TransferOp<string mnemonic>
    : Reshard_Op<mnemonic, [HasParent<"StepOp">]>;

def Reshard_SendOp : Reshard_TransferOp<"send"> {
  let summary = "Copies a stream's window from one rank's staging to others'";
  let description = [{
    One op is both the send and its receives, so they always pair up. A relay
    sends on what an earlier step delivered.

    ```mlir
    reshard.send %s from 0 at 0 to [1-2] at [0, 64]
    ```

    Constraints:
    - All ranks are in the world, and none sends to itself.
    - Each `at` is as for `pack`.
  }];
  let arguments = (ins Reshard_StreamType:$stream, Reshard_RankAttr:$from,
                       Reshard_SizeAttr:$offset, Reshard_RanksAttr:$ranks,
                       DenseI64ArrayAttr:$offsets);
  let assemblyFormat = [{
    $stream `from` $from `at` $offset `to` custom<Bare>($ranks) `at` $offsets
    attr-dict
  }];
}

def Reshard_ForwardOp : Reshard_TransferOp<"forward"> {
  let summary = "Copies a range of one rank's staging to others', in a pipeline";
  let description = [{
    The range may hold many windows, and parts of them. All of it must have
    arrived in the step before, or be packed windows that no other step reads. A
    rank may forward to itself, which keeps the bytes for one more step.

    ```mlir
    reshard.forward 4096 bytes from 0 at 0 to [0, 8, 16] at [8192]
    ```

    Constraints:
    - All ranks are in the world.
    - The size is a multiple of 16, and each `at` is as for `pack`.
  }];
  let arguments = (ins Reshard_SizeAttr:$bytes, Reshard_RankAttr:$from,
                       Reshard_SizeAttr:$offset, Reshard_RanksAttr:$ranks,
                       DenseI64ArrayAttr:$offsets);
  let assemblyFormat = [{
    $bytes `bytes` `from` $from `at` $offset `to` custom<Bare>($ranks)
    `at` $offsets attr-dict
  }];
}

def Reshard_BroadcastOp : Reshard_TransferOp<"broadcast"> {
  let summary = "Copies a range of the root's staging to a group's, in place";
  let description = [{
    ```mlir
    reshard.broadcast 4096 bytes at 0 from 0 over [0-3]
    ```

    Constraints:
    - The group has at least two ranks of the world, and the root is one.
    - The size and the offset are multiples of 16, and the range fits a slot.
  }];
  let arguments = (ins Reshard_SizeAttr:$bytes, Reshard_SizeAttr:$offset,
                       Reshard_RankAttr:$root, Reshard_RanksAttr:$ranks);
  let assemblyFormat = [{
    $bytes `bytes` `at` $offset `from` $root `over` custom<Bare>($ranks)
    attr-dict
  }];
}

def Reshard_AllGatherOp : Reshard_TransferOp<"all_gather"> {
  let summary = "Gives every member of a group the lanes of all the others";
  let description = [{
    The i-th member's lane is at `offset + i * bytes`.

    ```mlir
    reshard.all_gather 1024 bytes at 0 over [0-3]
    ```

    Constraints:
    - The group has at least two ranks of the world.
    - The size and the offset are multiples of 16, and all lanes fit a slot.
  }];
  let arguments = (ins Reshard_SizeAttr:$bytes, Reshard_SizeAttr:$offset,
                       Reshard_RanksAttr:$ranks);
  let assemblyFormat = [{
    $bytes `bytes` `at` $offset `over` custom<Bare>($ranks) attr-dict
  }];
}

class Reshard_SequenceOp<string mnemonic, string what>
    : Reshard_TopLevelOp<mnemonic, Container> {
  let summary = what;
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = "attr-dict-with-keyword $contents";
}

def Reshard_EnterOp : Reshard_SequenceOp<"enter",
    "The way from training to rollout, in order"> {
  let description = [{
    ```mlir
    reshard.enter {
      reshard.wake_weights
      reshard.transfer
      reshard.offload optimizer
      reshard.wake_cache
    }
    ```

    Constraints:
    - The body has only the actions of the way in.
  }];
}

def Reshard_ExitOp : Reshard_SequenceOp<"exit", "The way back, in order"> {
  let description = [{
    ```mlir
    reshard.exit {
      reshard.sleep
      reshard.reload optimizer
    }
    ```

    Constraints:
    - The body has only the actions of the way back.
  }];
}

class Reshard_ActionOp<string mnemonic, string parent, string what>
    : Reshard_Op<mnemonic, [HasParent<parent>]> {
  let summary = what;
  let assemblyFormat = "attr-dict";
}

class Reshard_StateActionOp<string mnemonic, string parent, string what>
    : Reshard_ActionOp<mnemonic, parent, what> {
  let arguments = (ins Reshard_StateAttr:$kind);
  let assemblyFormat = "custom<Bare>($kind) attr-dict";
}

def Reshard_OffloadOp : Reshard_ActionOp<"offload", "EnterOp",
    "Copies a kind of training state to pinned memory and frees it"> {
  let description = [{
    It stands where the memory must be free. One that follows the `transfer`
    copies during it. With `stays`, a rank keeps storages of up to so many bytes.

    ```mlir
    reshard.offload optimizer stays 1048576
    ```

    Constraints:
    - No other action takes the same kind off the device.
  }];
  let arguments = (ins Reshard_StateAttr:$kind,
                       OptionalAttr<Reshard_SizeAttr>:$stays);
  let assemblyFormat = "custom<Bare>($kind) (`stays` $stays^)? attr-dict";
}

def Reshard_ReleaseOp : Reshard_StateActionOp<"release", "EnterOp",
    "Frees gradients without a copy"> {
  let description = [{
    ```mlir
    reshard.release grads
    ```

    Constraints:
    - The kind is `grads`, and no other action takes them off the device.
  }];
}

def Reshard_WakeWeightsOp : Reshard_ActionOp<"wake_weights", "EnterOp",
    "Has the engine wake its weights"> {
  let description = [{
    ```mlir
    reshard.wake_weights
    ```

    Constraints:
    - Its sequence has it only once.
  }];
}

def Reshard_TransferWeightsOp : Reshard_ActionOp<"transfer", "EnterOp",
    "Runs the phases"> {
  let description = [{
    With `offloading`, each train storage goes to pinned memory after the last
    round that reads it.

    ```mlir
    reshard.transfer offloading
    ```

    Constraints:
    - Its sequence has it only once.
  }];
  let arguments = (ins UnitAttr:$offloading);
  let assemblyFormat = "(`offloading` $offloading^)? attr-dict";
}

def Reshard_WakeCacheOp : Reshard_ActionOp<"wake_cache", "EnterOp",
    "Has the engine allocate its KV cache"> {
  let description = [{
    ```mlir
    reshard.wake_cache
    ```

    Constraints:
    - Its sequence has it only once.
  }];
}

def Reshard_SleepOp : Reshard_ActionOp<"sleep", "ExitOp",
    "Gives up the KV cache and, unless they are resident, rollout weights"> {
  let description = [{
    ```mlir
    reshard.sleep
    ```

    Constraints:
    - It is the first action of the way back.
  }];
}

def Reshard_ReloadOp : Reshard_StateActionOp<"reload", "ExitOp",
    "Undoes an offload"> {
  let description = [{
    ```mlir
    reshard.reload optimizer
    ```

    Constraints:
    - No other action restores the same kind.
  }];
}

def Reshard_RebuildOp : Reshard_StateActionOp<"rebuild", "ExitOp",
    "Undoes a release, with zeros"> {
  let description = [{
    ```mlir
    reshard.rebuild grads
    ```

    Constraints:
    - The kind is `grads`, and no other action restores them.
  }];
}

#endif // RESHARD_DIALECT_OPS_TD
