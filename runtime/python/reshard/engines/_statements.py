"""Compares what a bound vLLM model says of itself with the plan.

Binding sees names, shapes and dtypes. These are the ways in which an engine can agree on all three
and still expect other values. Nothing here imports vLLM, or reads a GPU's memory, which may sleep.
"""

import math
import os
import re
import reprlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from reshard._errors import Error
from reshard._native import _C
from reshard._tensors import Tensors
from reshard.layouts._quantization_config import has_powers_of_two, quantization_config

_KINDS = ("RoutedExperts", "FusedMoE", "VocabParallelEmbedding", "LinearBase")
_WEIGHTS = ("weight", "w13_weight", "w2_weight")
_RECORD = "or read the engine's layout with reshard.connect"
_OWN_CONFIG = "compile with the engine's own config"


class _Piece(NamedTuple):
    family: str
    # Of one whole expert.
    shape: tuple[int, ...]
    num_experts: int
    experts: range
    rows: range
    cols: range
    offset: int
    strides: tuple[int, int, int]

    def cuts(self) -> Iterator[tuple[range, int]]:
        """Each span that is less than the whole, with the whole's size."""
        for span, size in ((self.rows, self.shape[0]), (self.cols, math.prod(self.shape[1:]))):
            if len(span) < size:
                yield span, size


class _Weight(NamedTuple):
    """A tensor of the engine, the layer that has it, and what the plan writes there."""

    name: str
    tensor: torch.Tensor
    layer: Any
    kind: str
    pieces: list[_Piece]

    def refuse(self, stated: str, planned: str, remedy: str) -> Error:
        message = f"vLLM's {self.name} {stated}, but the plan has {planned}; {remedy}"
        return Error(message, kind="binding")


class Statements:
    """One rank's engine against the plan. An engine that is not vLLM's states nothing."""

    def __init__(self, plan: _C.Plan, rank: int) -> None:
        self._plan, self._rank = plan, rank
        # Another layout took its sizes from a loader, which may pad or cut what it is given.
        self._is_preset = plan.rollout.label.partition(":")[0].strip().lower() == "vllm"
        # The expert in each slot of each stack, as the plan has it.
        self._stacks: list[tuple[_Weight, dict[int, int]]] = []

    def read(self, tensors: Tensors) -> None:
        """Checks everything. Call it when binding, and whenever a tensor has been replaced."""
        self.forget()
        owned = list(_owned_weights(tensors))
        if not owned:
            return
        planned = _planned_pieces(self._plan, self._rank)
        encodings = self._plan.encodings()
        if self._is_preset:
            _check_stage({name for name, *_ in owned}, set(planned))
        powers_of_two = any(has_powers_of_two(quantization_config(m)) for m in tensors.modules)
        for name, tensor, layer, kind in owned:
            weight = _Weight(name, tensor, layer, kind, planned.get(name, []))
            if not weight.pieces:
                continue
            _check_cut(weight, self._is_preset)
            if self._is_preset:
                _check_sizes(weight)
                _check_orientation(weight)
            if encoding := encodings.get(weight.pieces[0].family):
                _check_encoding(weight, encoding, powers_of_two)
            if kind in ("RoutedExperts", "FusedMoE"):
                self._stacks.append((weight, _planned_slots(weight)))
        self.check()

    def check(self) -> None:
        """Checks what a running engine can change: where its experts are."""
        for weight, slots in self._stacks:
            _check_experts(weight, slots)

    def forget(self) -> None:
        """Lets go of the engine."""
        self._stacks = []


def _kind_of(layer: object) -> str | None:
    names = {cls.__name__ for cls in type(layer).__mro__ if cls.__module__.startswith("vllm.")}
    return next((kind for kind in _KINDS if kind in names), None)


def _owned_weights(tensors: Tensors) -> Iterator[tuple[str, torch.Tensor, Any, str]]:
    """Each weight with its layer. In a mapping, a parameter's loader leads back to the layer."""
    if "vllm" not in sys.modules:
        return
    owners = {id(p): module for module in tensors.modules for p in module._parameters.values()}
    for (_, name), tensor in tensors.given.items():
        if name.rpartition(".")[2] in _WEIGHTS:
            loader = getattr(tensor, "weight_loader", None)
            layer = owners.get(id(tensor), getattr(loader, "__self__", None))
            if kind := _kind_of(layer):
                yield _C.unwrap_name(name), tensor, layer, kind


def _planned_pieces(plan: _C.Plan, rank: int) -> dict[str, list[_Piece]]:
    """By each name of a buffer, in the order in which they lie there."""
    planned = {}
    for _, name, aliases, held in plan.pieces_by_buffer("rollout", rank):
        pieces = [
            _Piece(*family[:3], range(*experts), range(*rows), range(*cols), offset, strides)
            for family, _, _, ((experts, rows, cols), offset, strides) in held
        ]
        for each in (name, *aliases):
            planned[_C.unwrap_name(each)] = sorted(pieces, key=lambda piece: piece.offset)
    return planned


def _check_stage(held: set[str], planned: set[str]) -> None:
    """Binding would refuse this too, but for every tensor, and without the remedy."""

    def layers(names: set[str]) -> set[int]:
        found = (re.search(r"\b(?:layers|h)\.(\d+)\.", name) for name in names)
        return {int(match[1]) for match in found if match}

    def span(numbers: set[int]) -> str:
        return f"layers {min(numbers)} to {max(numbers)}" if numbers else "no layers"

    partition = os.environ.get("VLLM_PP_LAYER_PARTITION", "").replace(",", "+")
    if (own := layers(held)) != (expected := layers(planned)) and partition:
        raise Error(
            f"this stage of vLLM has {span(own)}, but the plan has {span(expected)}; add "
            f"layers={partition} to the rollout's layout, as VLLM_PP_LAYER_PARTITION says",
            kind="binding",
        )


def _check_cut(weight: _Weight, is_preset: bool) -> None:
    """A shard of the right size may be another rank's."""
    layer, remedy = weight.layer, f"give the layout the engine's `order` and `ranks`, {_RECORD}"
    if not is_preset:
        remedy = "give the engine the trainer's config, and bind it on the ranks where it was read"
    if weight.kind == "VocabParallelEmbedding":
        start, rows = layer.shard_indices.org_vocab_start_index, weight.pieces[0].rows
        is_table = len(weight.pieces) == 1 and weight.pieces[0].shape[0] == layer.org_vocab_size
        if is_table and rows.start != start:
            raise weight.refuse(f"starts at token {start}", f"token {rows.start}", remedy)
        return
    group = getattr(layer, "moe_config", layer)
    families = [(piece.family, piece.experts) for piece in weight.pieces]
    # Several parts of one checkpoint tensor follow rules of the model's own.
    if len(set(families)) < len(families):
        return
    for piece in weight.pieces:
        for span, size in piece.cuts():
            index, rest = divmod(span.start, len(span))
            if len(span) * group.tp_size == size and not rest and index != group.tp_rank:
                stated = f"is part {group.tp_rank} of {group.tp_size}"
                raise weight.refuse(stated, f"part {index} of {piece.family}", remedy)


def _check_sizes(weight: _Weight) -> None:
    """Padding and fusion can give two models the same local shapes."""
    layer, pieces = weight.layer, weight.pieces
    if weight.kind == "VocabParallelEmbedding":
        if (tokens := pieces[0].shape[0]) != layer.org_vocab_size:
            raise weight.refuse(f"has {layer.org_vocab_size} tokens", str(tokens), _OWN_CONFIG)
    elif hasattr(layer, "total_num_kv_heads") and len({piece.family for piece in pieces}) == 3:
        heads, groups = layer.total_num_heads, layer.total_num_kv_heads
        value_size = getattr(layer, "v_head_size", layer.head_size)
        stated = [heads * layer.head_size, groups * layer.head_size, groups * value_size]
        if (rows := [piece.shape[0] for piece in pieces]) != stated:
            raise weight.refuse(f"has {stated} rows of q, k and v", str(rows), _OWN_CONFIG)
    elif weight.name.endswith("w2_weight"):
        config = layer.moe_config
        stated = [
            getattr(config, f"{size}_unpadded", None) or getattr(config, size)
            for size in ("hidden_dim", "intermediate_size_per_partition")
        ]
        if (sizes := [len(pieces[0].rows), len(pieces[0].cols)]) != stated:
            raise weight.refuse(f"has experts of {stated} under padding", str(sizes), _OWN_CONFIG)


def _check_encoding(weight: _Weight, encoding: _C.Encoding, powers_of_two: bool) -> None:
    if weight.tensor.dtype != torch.float8_e4m3fn:
        return
    remedy = f"{_OWN_CONFIG}, and quant=auto"
    if powers_of_two and encoding.scale == "float32":
        raise weight.refuse("has scales that are powers of two (ue8m0)", "ordinary ones", remedy)
    first, block = weight.pieces[0], encoding.block
    # The plan's blocks are those of the checkpoint's tensor, which may lie transposed.
    transposed = first.strides[1] < first.strides[2]
    block, shape = (block[::-1], first.shape[::-1]) if transposed else (block, first.shape)
    stated = getattr(weight.layer, "weight_block_size", None)
    if stated and list(map(min, stated, shape)) != list(map(min, block, shape)):
        raise weight.refuse(f"has blocks of {list(stated)}", str(block), remedy)


def _check_orientation(weight: _Weight) -> None:
    """Some FP8 kernels keep a transposed view, which has the same shape if it is square."""
    tensor = weight.tensor
    if tensor.dtype == torch.float8_e4m3fn and tensor.stride(-2) < tensor.stride(-1):
        raise weight.refuse(
            "has been transposed for its kernel",
            "it as it is loaded",
            "bind and run between vLLM's start_reload and finish_reload",
        )


def _planned_slots(weight: _Weight) -> dict[int, int]:
    """Leaves out what the checkpoint does not number as routed experts."""
    size = max(weight.tensor.shape[1:].numel(), 1)
    return {
        (piece.offset + index * piece.strides[0]) // size: expert
        for piece in weight.pieces
        if piece.num_experts == weight.layer.global_num_experts
        for index, expert in enumerate(piece.experts)
    }


def _stated_experts(layer: Any) -> list[int]:
    """The expert in each of the layer's slots."""
    table = getattr(layer, "_expert_map", None)
    count, config = layer.global_num_experts, layer.moe_config
    if table is None:
        return list(range(count))
    if table.is_cpu and table.untyped_storage().nbytes():
        slots = table.tolist()[:count]
        return sorted((e for e in range(count) if slots[e] >= 0), key=slots.__getitem__)
    if layer.expert_placement_strategy == "round_robin":
        return list(range(config.ep_rank, count, config.ep_size))
    share, rest = divmod(count, config.ep_size)
    first = config.ep_rank * share + min(config.ep_rank, rest)
    return list(range(first, first + share + (config.ep_rank < rest)))


def _check_experts(weight: _Weight, slots: dict[int, int]) -> None:
    layer = weight.layer
    if layer.moe_config.moe_parallel_config.enable_eplb:
        raise weight.refuse(
            "has experts that move as load is balanced", "fixed places", "set enable_eplb=False"
        )
    stated = _stated_experts(layer)
    if not slots.items() <= dict(enumerate(stated)).items():
        planned = [slots[slot] for slot in sorted(slots)]
        raise weight.refuse(
            f"holds experts {reprlib.repr(stated)}",
            reprlib.repr(planned),
            f"give the layout the engine's `ep`, `order` and "
            f"expert_placement={layer.expert_placement_strategy}, {_RECORD}",
        )
