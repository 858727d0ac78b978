#ifndef RESHARD_DIALECT_DIALECT_TD
#define RESHARD_DIALECT_DIALECT_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"

def Reshard_Dialect : Dialect {
  let name = "reshard";
  let cppNamespace = "::reshard::ir";
  let summary = "The switch of a model's weights between two layouts";
  let description = [{
    A `reshard.transition` is at one of three levels, each of which adds ops:

    1. **`layouts`**: `tensor`, `buffer` and `piece` say where each side keeps
       the model.
    2. **`moves`**: `move` copies a box from one piece to another. Moves get
       routes, and are grouped into the `stream`s of a `phase`.
    3. **`rounds`**: a `phase` loops over `pack`, `step` and `unpack`, which
       replace the routes. `enter` and `exit` order the offloads around them.

    Each op's verifier enforces its constraints. Whether the whole moves the
    right elements is for `--reshard-check`.

    An op stands for a whole family of tensors, with layer and expert as
    dimensions, and for all the ranks that hold the same piece.

    A box is written `layers 0:2 experts 4:8 [0:16, 0:32]`: half-open ranges of
    layers, experts, rows and columns, less any that is `0:1`. Ranks are written
    `[0-3, 8, 16-30:2]`: inclusive runs, with an optional stride.
  }];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Reshard_Handle<string name, string typeMnemonic, string what>
    : TypeDef<Reshard_Dialect, name> {
  let mnemonic = typeMnemonic;
  let summary = what;
}

def Reshard_TensorType : Reshard_Handle<"Tensor", "tensor", "a tensor family">;
def Reshard_BufferType : Reshard_Handle<"Buffer", "buffer", "a buffer family">;
def Reshard_PieceType : Reshard_Handle<"Piece", "piece", "a piece">;
def Reshard_MoveType : Reshard_Handle<"Move", "move", "a move">;
def Reshard_StreamType : Reshard_Handle<"Stream", "stream", "a stream">;

// Wraps a value type of the plan, so that there is one definition of each.
class Reshard_ValueAttr<string name, string attrMnemonic, string wrapped,
                        string what> : AttrDef<Reshard_Dialect, name> {
  let mnemonic = attrMnemonic;
  let summary = what;
  let parameters = (ins AttrParameter<wrapped, "">:$value);
  let assemblyFormat = "`<` custom<Value>($value) `>`";
  let returnType = wrapped;
  let convertFromStorage = "$_self.getValue()";
  let constBuilderCall =
      "::reshard::ir::" # name # "Attr::get($_builder.getContext(), $0)";
}

def Reshard_RangeAttr : Reshard_ValueAttr<"Range", "range", "::reshard::Range",
    "a half-open range">;
def Reshard_BoxAttr : Reshard_ValueAttr<"Box", "box", "::reshard::Box",
    "ranges of layers, experts, rows and columns">;
def Reshard_DTypeAttr : Reshard_ValueAttr<"DType", "dtype", "::reshard::DType",
    "an element type, by its name in torch">;
def Reshard_SideAttr : Reshard_ValueAttr<"Side", "side", "::reshard::Side",
    "train, rollout or workspace">;
def Reshard_RoleAttr : Reshard_ValueAttr<"Role", "role",
    "::reshard::TensorRole", "weight, block_scale, lora_a or lora_b">;
def Reshard_EncodingAttr : Reshard_ValueAttr<"Encoding", "encoding",
    "::reshard::Encoding", "a block shape, an element type and a scale type">;
def Reshard_StateAttr : Reshard_ValueAttr<"State", "state",
    "::reshard::StateKind", "grads, master, optimizer or weights">;
def Reshard_RolloutMemoryAttr : Reshard_ValueAttr<"RolloutMemory",
    "rollout_memory", "::reshard::RolloutMemory",
    "resident, engine or managed">;
def Reshard_StageAttr : Reshard_ValueAttr<"Stage", "stage", "::reshard::Stage",
    "the last pass that has run">;
def Reshard_LevelAttr : Reshard_ValueAttr<"Level", "level", "::reshard::Level",
    "layouts, moves or rounds">;
def Reshard_CarrierAttr : Reshard_ValueAttr<"Carrier", "carrier",
    "::reshard::Carrier", "send, broadcast or all_gather">;

def Reshard_RanksAttr : Reshard_ValueAttr<"Ranks", "ranks",
    "::llvm::ArrayRef<int32_t>", "ascending ranks"> {
  let parameters = (ins ArrayRefParameter<"int32_t">:$value);
}

// Signed, unlike I64Attr's accessor.
def Reshard_IntAttr : SignlessIntegerAttrBase<I64, "an integer"> {
  let returnType = "int64_t";
  let convertFromStorage = "$_self.getInt()";
}
def Reshard_SizeAttr : ConfinedAttr<Reshard_IntAttr,
    [IntMinValue<0>, IntMaxValue<0x100000000000000>]>;
def Reshard_RankAttr : SignlessIntegerAttrBase<I32, "a rank"> {
  let returnType = "int32_t";
  let convertFromStorage = "static_cast<int32_t>($_self.getInt())";
}

#endif // RESHARD_DIALECT_DIALECT_TD
