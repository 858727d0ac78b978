#ifndef RESHARD_DIALECT_LAYOUTOPS_TD
#define RESHARD_DIALECT_LAYOUTOPS_TD

include "dialect/Dialect.td"
include "mlir/IR/OpAsmInterface.td"

class Reshard_Op<string mnemonic, list<Trait> traits = []>
    : Op<Reshard_Dialect, mnemonic, traits> {
  let hasVerifier = 1;
}

class Reshard_TopLevelOp<string mnemonic, list<Trait> traits = []>
    : Reshard_Op<mnemonic, [HasParent<"TransitionOp">] # traits>;

defvar Named = DeclareOpInterfaceMethods<OpAsmOpInterface,
                                         ["getAsmResultNames"]>;
defvar Container = [SingleBlock, NoTerminator, NoRegionArguments];

def Reshard_TransitionOp
    : Reshard_Op<"transition", Container # [IsolatedFromAbove]> {
  let summary = "Both layouts, what is asked for, and the work done so far";
  let description = [{
    The attributes are the flags of `reshard compile`, and each goes when the
    last pass that reads it has run. `pipelined` settles the strategy.
    `background` and `delta` stay, and the second implies the first.
    `replay_scratch` says that each sync ends with a replay, and how many bytes
    its temporaries take. `version` is that of the format, and is 1 if it is
    left out. Versions 1 and 2 say `after` and a pass in place of `level`; the
    first pass that reads such IR upgrades it.

    ```mlir
    reshard.transition "tiny" ranks 2 level moves version 4
        attributes {staging = 4096} { ... }
    ```

    Constraints:
    - The body has one `mesh` for each side, and at most one `cluster`.
    - It has no op of a later level. The default is `layouts`.
    - It has one `enter` and one `exit`, or neither.
    - `replicas` are engines of the rollout's mesh.
    - `version` is no newer than this release's.
  }];
  let arguments = (ins
    StrAttr:$model,
    Reshard_RankAttr:$world_size,
    OptionalAttr<Reshard_StageAttr>:$after,
    DefaultValuedOptionalAttr<Reshard_SizeAttr, "268435456">:$staging,
    OptionalAttr<BoolAttr>:$pipelined,
    OptionalAttr<StrArrayAttr>:$offloaded,
    UnitAttr:$auto_offload,
    DefaultValuedOptionalAttr<Reshard_RolloutMemoryAttr,
        "::reshard::RolloutMemory::Resident">:$rollout_memory,
    DefaultValuedOptionalAttr<Reshard_SizeAttr, "0">:$kv_cache,
    DefaultValuedOptionalAttr<Reshard_SizeAttr, "0">:$reserve,
    OptionalAttr<StrAttr>:$device,
    OptionalAttr<Reshard_SizeAttr>:$device_memory,
    OptionalAttr<Reshard_SizeAttr>:$host_memory,
    UnitAttr:$gather,
    OptionalAttr<StrArrayAttr>:$disabled,
    OptionalAttr<Reshard_SizeAttr>:$version,
    OptionalAttr<Reshard_SizeAttr>:$replay_scratch,
    OptionalAttr<Reshard_LevelAttr>:$level,
    OptionalAttr<DenseI32ArrayAttr>:$replicas,
    UnitAttr:$background,
    UnitAttr:$delta);
  let regions = (region SizedRegion<1>:$contents);
  let assemblyFormat = [{
    $model `ranks` $world_size (`after` custom<Bare>($after)^)?
    (`level` custom<Bare>($level)^)? (`version` $version^)?
    attr-dict-with-keyword $contents
  }];
  let extraClassDeclaration = [{
    Level level();
    SyncMode mode();
    bool isBackground() { return mode() != SyncMode::Blocking; }
    bool isPipelined() { return getPipelined().value_or(false); }
    /// The ranks of the engines that take part, ascending.
    std::vector<Rank> servedRanks();
    bool enables(Optimization optimization);
    bool offloads(StateKind kind);
    /// What `reshard.cluster` says, or the default.
    Cluster cluster();
  }];
  let hasRegionVerifier = 1;
}

def Reshard_ClusterOp : Reshard_TopLevelOp<"cluster"> {
  let summary = "The machines to plan for; `h100x8` if there is none";
  let description = [{
    Each link is a bandwidth in bytes per second and a latency in seconds.

    ```mlir
    reshard.cluster "pairs" ranks_per_host 2 nics_per_host 1 memory 1024, 4096
        peer_memory 0, 0 device [1.0e12, 0.0] pcie [5.0e10, 0.0]
        local [3.0e11, 1.0e-5] nic [4.0e10, 1.0e-5]
    ```

    Constraints:
    - A host has at least one rank and one NIC.
    - A bandwidth is at least 1, and a latency from 0 to an hour.
  }];
  defvar link = ConfinedAttr<DenseF64ArrayAttr, [DenseArrayCount<2>]>;
  let arguments = (ins
    StrAttr:$label, Reshard_RankAttr:$ranks_per_host,
    Reshard_RankAttr:$nics_per_host, Reshard_SizeAttr:$device_memory,
    Reshard_SizeAttr:$host_memory, Reshard_SizeAttr:$local_peer_memory,
    Reshard_SizeAttr:$remote_peer_memory, link:$device, link:$pcie,
    link:$local, link:$nic);
  let assemblyFormat = [{
    $label `ranks_per_host` $ranks_per_host `nics_per_host` $nics_per_host
    `memory` $device_memory `,` $host_memory
    `peer_memory` $local_peer_memory `,` $remote_peer_memory
    `device` $device `pcie` $pcie `local` $local `nic` $nic attr-dict
  }];
  let extraClassDeclaration = "Cluster describe();";
}

def Reshard_MeshOp : Reshard_TopLevelOp<"mesh"> {
  let summary = "The ranks of one side";
  let description = [{
    Axes are listed fastest first. `flat` says that a rank's weights share storage.

    ```mlir
    reshard.mesh rollout "vllm:tp=2" ["tp"] [2] on [0-1]
    ```

    Constraints:
    - The side is `train` or `rollout`.
    - Each axis has a size, and the sizes multiply to the number of ranks.
    - The ranks are in the world, and none is listed twice.
  }];
  let arguments = (ins
    Reshard_SideAttr:$side, StrAttr:$label, StrArrayAttr:$axes,
    DenseI32ArrayAttr:$sizes, DenseI32ArrayAttr:$ranks, UnitAttr:$flat);
  let assemblyFormat = [{
    custom<Bare>($side) $label $axes $sizes `on` custom<RankList>($ranks)
    (`flat` $flat^)? attr-dict
  }];
  let extraClassDeclaration = "Mesh describe();";
}

def Reshard_TensorOp : Reshard_TopLevelOp<"tensor", [Named]> {
  let summary = "A family of checkpoint tensors, one per layer and expert";
  let description = [{
    FP8 scales and LoRA factors name the weight they belong to. Scales may have
    an `encoding`: a block's rows and columns, each a power of two or `whole`,
    the type of the weight's elements, and `float32`, `power_of_two` or `e8m0`.
    The default is `[128, 128] float8_e4m3fn float32`. `floor 1.0e-4` and
    `multiplies` or `divides` may follow, where they differ from the engines'.

    ```mlir
    %up = reshard.tensor "layers.{layer}.up" [256, 128] layers 0:2
    %s = reshard.tensor "layers.{layer}.s" [2, 1] layers 0:2 block_scale of %up
    %t = reshard.tensor "layers.{layer}.t" [256, 4] layers 0:2 block_scale of %up
        encoding [1, 32] float8_e4m3fn e8m0
    ```

    Constraints:
    - Sizes are positive, and the ranges of layers ascend.
    - Scales and LoRA factors, and only they, name a base. It is defined above,
      and their shapes go with its own.
    - Only scales have an encoding.
  }];
  let arguments = (ins
    StrAttr:$label, DenseI64ArrayAttr:$shape,
    OptionalAttr<DenseI64ArrayAttr>:$layers,
    OptionalAttr<Reshard_SizeAttr>:$experts,
    OptionalAttr<Reshard_RoleAttr>:$role, Optional<Reshard_TensorType>:$base,
    OptionalAttr<F64Attr>:$lora_scale,
    OptionalAttr<Reshard_EncodingAttr>:$encoding);
  let results = (outs Reshard_TensorType:$result);
  let assemblyFormat = [{
    $label $shape (`layers` custom<RangeList>($layers)^)? (`experts` $experts^)?
    `` custom<Derivation>($role, $base)
    (`encoding` custom<Bare>($encoding)^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// Leaves out the link to the base.
    Tensor describe();
    TensorRole role() { return getRole().value_or(TensorRole::Weight); }
    Encoding encoding() { return getEncoding().value_or(Encoding()); }
  }];
}

def Reshard_BufferOp : Reshard_TopLevelOp<"buffer", [Named]> {
  let summary = "A family of local tensors, as a framework names them";
  let description = [{
    `layers` and `experts` are the values of the name's placeholders, in the
    framework's own numbering.

    `kept` counts the elements of each member that no piece or padding has. A
    buffer with a `batch` is an inbox, whose `use` is "replay" or "loader".
    Buffers with the same `storage` are views of one allocation of
    `storage_bytes`, or with `storage_per_layer` of one for each layer.

    ```mlir
    %b = reshard.buffer train "h.{layer}.up" [128, 128] float32 on [0-1]
        layers 0:2
    ```

    Constraints:
    - `layers` and `experts` each need their placeholder in the name.
    - The ranks belong to the side. Workspace is one `float32` tensor on the
      trainer's.
    - `storage` and `storage_bytes` go together.
  }];
  let arguments = (ins
    Reshard_SideAttr:$side, StrAttr:$label, DenseI64ArrayAttr:$shape,
    Reshard_DTypeAttr:$dtype, Reshard_RanksAttr:$ranks,
    OptionalAttr<Reshard_RangeAttr>:$layers,
    OptionalAttr<Reshard_RangeAttr>:$experts,
    OptionalAttr<Reshard_RankAttr>:$chunk,
    OptionalAttr<Reshard_SizeAttr>:$slack,
    OptionalAttr<StrArrayAttr>:$aliases,
    OptionalAttr<Reshard_SizeAttr>:$kept,
    OptionalAttr<Reshard_RankAttr>:$batch,
    OptionalAttr<StrAttr>:$use,
    OptionalAttr<Reshard_RankAttr>:$storage,
    OptionalAttr<Reshard_SizeAttr>:$storage_bytes,
    UnitAttr:$storage_per_layer);
  let results = (outs Reshard_BufferType:$result);
  let assemblyFormat = [{
    custom<Bare>($side) $label $shape custom<Bare>($dtype)
    `on` custom<Bare>($ranks) (`layers` custom<Bare>($layers)^)?
    (`experts` custom<Bare>($experts)^)? (`chunk` $chunk^)? (`slack` $slack^)?
    (`aliases` $aliases^)? attr-dict
  }];
  let extraClassDeclaration = [{
    /// Leaves out the ranks.
    Buffer describe();
  }];
}

def Reshard_PieceOp
    : Reshard_TopLevelOp<"piece", [Named, AttrSizedOperandSegments]> {
  let summary = "A box of a tensor as it lies in a buffer";
  let description = [{
    By default the piece is on all of the buffer's ranks, starts at element 0,
    is dense and row-major, and keeps its layer and expert numbers. `strides`
    has four entries: layer, expert, row and column.

    `scales` and `lora` name the workspace pieces that quantising or merging a
    train piece reads.

    ```mlir
    %p = reshard.piece %up layers 0:2 [128:256, 0:128] in %b on [1]
    ```

    Constraints:
    - The box lies in the tensor, and its elements in the buffer.
    - The ranks hold the buffer.
    - `lora` has two pieces, A and B. All operands are defined above.
  }];
  let arguments = (ins
    Reshard_TensorType:$tensor, Reshard_BoxAttr:$box,
    Reshard_BufferType:$buffer, OptionalAttr<Reshard_RanksAttr>:$on,
    OptionalAttr<Reshard_SizeAttr>:$offset,
    OptionalAttr<ConfinedAttr<DenseI64ArrayAttr,
                              [DenseArrayCount<4>]>>:$strides,
    OptionalAttr<Reshard_SizeAttr>:$first_layer,
    OptionalAttr<Reshard_SizeAttr>:$first_expert,
    Optional<Reshard_PieceType>:$scales, Variadic<Reshard_PieceType>:$lora);
  let results = (outs Reshard_PieceType:$result);
  let assemblyFormat = [{
    $tensor custom<Bare>($box) `in` $buffer (`on` custom<Bare>($on)^)?
    (`at` $offset^)? (`strides` $strides^)? (`first_layer` $first_layer^)?
    (`first_expert` $first_expert^)? (`scales` $scales^)? (`lora` $lora^)?
    attr-dict
  }];
  let extraClassDeclaration = [{
    TensorOp tensorOp();
    BufferOp bufferOp();
    RanksAttr holders();
    Reading reading();
    /// Leaves out every link to another op.
    Piece describe();
  }];
}

def Reshard_PadOp : Reshard_TopLevelOp<"pad"> {
  let summary = "Elements of a rollout buffer that are filled with zeros";
  let description = [{
    ```mlir
    reshard.pad %embedding 272:768 on [1]
    ```

    Constraints:
    - The elements lie in a rollout buffer, and the ranks hold it.
  }];
  let arguments = (ins Reshard_BufferType:$buffer, Reshard_RangeAttr:$elements,
                       Reshard_RanksAttr:$ranks);
  let assemblyFormat = [{
    $buffer custom<Bare>($elements) `on` custom<Bare>($ranks) attr-dict
  }];
}

def Reshard_StateOp : Reshard_TopLevelOp<"state"> {
  let summary = "Bytes of training state, beside the weights, on each rank";
  let description = [{
    ```mlir
    reshard.state optimizer 1048576 on [0-1]
    ```

    Constraints:
    - The kind is not `weights`, whose size follows from the buffers.
    - The ranks are in the world.
  }];
  let arguments = (ins Reshard_StateAttr:$kind, Reshard_SizeAttr:$bytes,
                       Reshard_RanksAttr:$ranks);
  let assemblyFormat = [{
    custom<Bare>($kind) $bytes `on` custom<Bare>($ranks) attr-dict
  }];
}

#endif // RESHARD_DIALECT_LAYOUTOPS_TD
