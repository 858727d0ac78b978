#ifndef RESHARD_DIALECT_OPS_TD
#define RESHARD_DIALECT_OPS_TD

include "dialect/LayoutOps.td"

def Reshard_MoveOp : Reshard_TopLevelOp<"move", [Named]> {
  let summary = "Copies a box of one tensor from a piece to another";
  let description = [{
    The box lies in both pieces and travels as the given type. Passes fill in
    the route: `from` one holder of the source, or `local` if each rank reads
    its own; then, to be spread, `via` one of the ranks it is spread `over`.

    ```mlir
    %m = reshard.move %a -> %b [0:4, 0:8] as bfloat16 to [2-3] from 0
        via 2 over [2-3]
    ```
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
  let hasVerifier = 1;
}

def Reshard_PhaseOp : Reshard_TopLevelOp<"phase", Container> {
  let summary = "A loop of rounds, in each of which every stream advances";
  let description = [{
    A round packs, runs the steps in order, then unpacks, all in one staging
    slot; the body lists its ops in that order. `measures` computes the FP8
    scales of train pieces first, and `waits` holds the phase back until earlier
    ones have filled its workspace.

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
  }];
  let arguments = (ins OptionalAttr<Reshard_SizeAttr>:$rounds, UnitAttr:$waits,
                       Variadic<Reshard_PieceType>:$measures);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = [{
    (`rounds` $rounds^)? (`waits` $waits^)? (`measures` `(` $measures^ `)`)?
    attr-dict-with-keyword $contents
  }];
  let hasRegionVerifier = 1;
}

def Reshard_StreamOp : Reshard_Op<"stream", [HasParent<"PhaseOp">, Named]> {
  let summary = "Moves that travel together, as one sequence of bytes";
  let description = [{
    Until staging is assigned, the moves share one route, and `by` says what
    will carry them. Each round takes the next `window` bytes.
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
  let hasVerifier = 1;
}

class Reshard_CopyOp<string mnemonic, string what>
    : Reshard_Op<mnemonic, [HasParent<"PhaseOp">]> {
  let summary = what;
  let description = "`at` has one staging offset per rank, or one for all.";
  let arguments = (ins Reshard_StreamType:$stream, Reshard_RanksAttr:$ranks,
                       DenseI64ArrayAttr:$offsets);
  let assemblyFormat = [{
    $stream `on` custom<Bare>($ranks) `at` $offsets attr-dict
  }];
}

def Reshard_PackOp : Reshard_CopyOp<"pack",
    "Copies a stream's window from its source pieces into staging">;
def Reshard_UnpackOp : Reshard_CopyOp<"unpack",
    "Copies a stream's window from staging into its target pieces">;

def Reshard_StepOp : Reshard_Op<"step", Container # [HasParent<"PhaseOp">]> {
  let summary = "Transfers that are in flight at once";
  let description = "None of them may read what another writes.";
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
  }];
  let arguments = (ins Reshard_StreamType:$stream, Reshard_RankAttr:$from,
                       Reshard_SizeAttr:$offset, Reshard_RanksAttr:$ranks,
                       DenseI64ArrayAttr:$offsets);
  let assemblyFormat = [{
    $stream `from` $from `at` $offset `to` custom<Bare>($ranks) `at` $offsets
    attr-dict
  }];
}

def Reshard_BroadcastOp : Reshard_TransferOp<"broadcast"> {
  let summary = "Copies a range of the root's staging to a group's, in place";
  let description = [{
    ```mlir
    reshard.broadcast 4096 bytes at 0 from 0 over [0-3]
    ```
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
    "The way from training to rollout, in order">;
def Reshard_ExitOp : Reshard_SequenceOp<"exit", "The way back, in order">;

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

def Reshard_OffloadOp : Reshard_StateActionOp<"offload", "EnterOp",
    "Copies a kind of training state to pinned memory and frees it">;
def Reshard_ReleaseOp : Reshard_StateActionOp<"release", "EnterOp",
    "Frees gradients without a copy">;
def Reshard_WakeWeightsOp : Reshard_ActionOp<"wake_weights", "EnterOp",
    "Has the engine wake its weights">;
def Reshard_TransferWeightsOp : Reshard_ActionOp<"transfer", "EnterOp",
    "Runs the phases"> {
  let description = [{
    With `offloading`, each train storage goes to pinned memory after the last
    round that reads it.
  }];
  let arguments = (ins UnitAttr:$offloading);
  let assemblyFormat = "(`offloading` $offloading^)? attr-dict";
}
def Reshard_WakeCacheOp : Reshard_ActionOp<"wake_cache", "EnterOp",
    "Has the engine allocate its KV cache">;
def Reshard_SleepOp : Reshard_ActionOp<"sleep", "ExitOp",
    "Gives up the KV cache and, unless they are resident, rollout weights">;
def Reshard_ReloadOp : Reshard_StateActionOp<"reload", "ExitOp",
    "Undoes an offload">;
def Reshard_RebuildOp : Reshard_StateActionOp<"rebuild", "ExitOp",
    "Undoes a release, with zeros">;

#endif // RESHARD_DIALECT_OPS_TD
