"""The pieces of a Megatron model's tensors, under the checkpoint's names."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import Error
from reshard.layouts._families import Piece, Whole
from reshard.trainers import _conversion
from reshard.trainers._boxes import Box, grid_boxes
from reshard.trainers._bridge import Bridge, find_bridge
from reshard.trainers._fit import MEGATRON, MODEL_TYPES, text_config
from reshard.trainers._modules import listed
from reshard.trainers._reading import Key, StatedTensors, Weight


class MegatronLayout:
    """`values` are those of `config`, and empty if there is none."""

    def __init__(
        self, reading: StatedTensors, config: Any, values: Mapping[str, Any], bridge: Any
    ) -> None:
        self._reading = reading
        if bridge is None and values.get("model_type", "llama") not in MODEL_TYPES:
            bridge = find_bridge(config, values)
        self._bridge = None if bridge is None else Bridge(bridge)
        settings = self._bridge.settings() if self._bridge else []
        for chunk in reading.megatron.values():
            _conversion.check_settings(chunk, settings)
            _conversion.check_sizes(chunk, text_config(values))
        # Binding has no bridge, so the label says what the model's settings must stay.
        via = f" via {self._bridge.name}" if self._bridge else ""
        self.label = ", ".join([MEGATRON + via, *settings]) + ")"
        self._tensors = {
            (key[0], weights[0].name): reading.given[key]
            for key, weights in reading.weights.items()
        }
        self._unknown: list[str] = []
        if sharded := [name for (_, name), t in self._tensors.items() if isinstance(t, DTensor)]:
            raise Error(
                f"{listed(sharded)} are cut by FSDP as well as by Megatron, which reshard does "
                "not read; wrap the model in Megatron's DistributedDataParallel"
            )

    def ties(self) -> dict[str, str]:
        for index, chunk in self._reading.megatron.items():
            for own, name in self._tensors:
                if own == index and chunk.is_tied and name.endswith("word_embeddings.weight"):
                    for whole, _ in self._convert(index, name):
                        return {"lm_head.weight": whole.name}
        return {}

    def pieces(self, key: Key, tensor: torch.Tensor) -> list[Piece]:
        (weight,) = self._reading.weights[key]
        if not weight.factor:
            return [piece for _, piece in self._convert(key[0], weight.name)]
        base = f"{weight.factor.module}.weight"
        local = self._tensors[key[0], base]
        index = self._reading.megatron[key[0]].place(base, local).part
        found = self._convert(key[0], base)
        pieces = (_factor_piece(weight, index, local.shape, *each) for each in found)
        return [piece for piece in dict.fromkeys(pieces) if piece]

    def refuse_unknown(self) -> None:
        if self._unknown:
            raise Error(
                f"{self._bridge.name if self._bridge else 'reshard'} has no checkpoint names for "
                f"Megatron's {listed(self._unknown)}; pass the model's config= or bridge=, "
                "or leave them out with exclude="
            )

    def _convert(self, index: int, name: str) -> list[tuple[Whole, Piece]]:
        chunk, tensor = self._reading.megatron[index], self._tensors[index, name]
        place, found = chunk.place(name, tensor), None
        is_head = name.endswith("output_layer.weight")
        if self._bridge and not (is_head and isinstance(chunk.owner(name), torch.nn.Linear)):
            if is_head and chunk.is_tied:
                copied = place.name.replace("output_layer", "embedding.word_embeddings")
                place = place._replace(name=copied, own_name=copied)
            found = self._bridge.convert(place, tensor)
        elif parts := _conversion.convert(chunk, name, place, tuple(tensor.shape)):
            found = []
            for part in parts:
                whole, boxes = Whole(part.name, part.shape), part.boxes
                if len(part.shape) > 2:  # Only a vision tower has such, and is not cut.
                    boxes = grid_boxes(part.shape, [[(0, n)] for n in part.shape], whole.sizes)
                found += [(whole, whole.piece(*box)) for box in boxes]
        if found is None:
            self._unknown.append(name)
        if not found or all(self._reading.excludes(whole.name) for whole, _ in found):
            return []
        return found


def _factor_piece(
    weight: Weight, index: int, local: torch.Size, base: Whole, piece: Piece
) -> Piece | None:
    """The part of a factor that goes with one piece of its weight, whose shape here is `local`.

    A factor is cut like its weight along the dimension that they share. If its rows are fewer
    than that gives, they are cut among the tensor-parallel ranks, and this is part `index`.
    """
    assert weight.factor
    rank, is_b = weight.factor.rank, weight.factor.role == "lora_b"
    # The shared dimension in the local tensors, and in the checkpoint's, which may be transposed.
    dim = 0 if is_b else 1
    axis = dim ^ (piece.strides[2] > 1)
    (first, last), step = (piece.rows, piece.cols)[axis], local[1] if is_b else 1
    is_ordered = last - first == 1 or piece.strides[1 + axis] == step
    rows, cols = weight.shape
    if len(base.shape) != 2 or cols != (rank if is_b else local[1]) or not is_ordered:
        raise Error(
            f"cannot merge {weight.name}, which is not cut and ordered like its weight; "
            "merge the adapters into the weights first, and before each run"
        )
    start = divmod(piece.offset, local[1])[dim]
    shared, own = (start, start + last - first), (0, rank)
    top = index * rows if rows != (local[0] if is_b else rank) else 0
    held = Box(((0, 1), (top, top + rows), (0, cols)), 0, (0, cols, 1))
    if not (box := held.within([(0, 1), *((shared, own) if is_b else (own, shared))])):
        return None
    box = box.shifted(1 + dim, first - start)
    factor = weight.factor._replace(role="lora_a" if axis else "lora_b")
    whole = factor.whole(base, (rank, base.shape[1]) if axis else (base.shape[0], rank))
    return whole.piece(*(box if axis == dim else box.transposed()))
