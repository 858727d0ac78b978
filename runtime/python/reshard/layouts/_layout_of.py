"""Reads a trainer's layout from what its modules state."""

import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from reshard._compile import config_values
from reshard._errors import Error
from reshard._exchange import exchange
from reshard._tensors import Side, local_tensor
from reshard.layouts._conversions import config_of, conversions_of
from reshard.layouts._families import Buffer, Found, Piece, Whole, gather_layout, local_buffers
from reshard.layouts._layout import Layout
from reshard.trainers._fit import fit
from reshard.trainers._megatron_layout import MegatronLayout
from reshard.trainers._modules import listed
from reshard.trainers._reading import Exclude, Key, StatedTensors, Weight, matcher

_ADAPTER = re.compile(r"\.(lora_(embedding_)?[AB]|modules_to_save|original_module)\.")


def layout_of(
    model: Side,
    *,
    group: dist.ProcessGroup | None = None,
    exclude: Exclude = None,
    config: Any = None,
    bridge: Any = None,
) -> Layout:
    """The layout of a live model of any architecture. Every rank of `group` calls it.

    A rank that has no part of the model passes None. The model may be on the meta device.
    `exclude` has glob patterns for the tensors to leave out. Megatron's modules do not say their
    architecture: `config` is what `compile` takes, and `bridge` is one of mbridge's.
    """
    # What the layout says once, though only some ranks may know it.
    notes: dict[str, Any] = {"ties": {}}

    def find() -> Found:
        reading = StatedTensors(model, matcher(exclude))
        buffers = _Describer(reading, notes, config, bridge).buffers()
        sources = (piece.source.name for buffer in buffers for piece in buffer.pieces)
        notes["order"] = list(dict.fromkeys(sources))
        notes["transformers"] = config_of(model)
        rank = dist.get_rank(group) if dist.is_initialized() else 0
        position = {axis: index for axis, (index, _) in reading.position().items()}
        return Found(buffers, position or {"dp": rank})

    document = gather_layout(find, "layout_of", group)._document
    gathered = exchange(lambda: notes, "layout_of", group)
    if ties := {name: first for each in gathered for name, first in each["ties"].items()}:
        document["ties"] = ties
    if stated := next((each for each in gathered if "label" in each), None):
        document = fit(document | {"label": stated["label"]}, stated["config"])
    document["order"] = list(dict.fromkeys(name for each in gathered for name in each["order"]))
    if own := next(filter(None, (each["transformers"] for each in gathered)), None):
        document["transformers"] = own
    layout = Layout(document)
    layout.conversions = conversions_of(model)
    return layout


class _Describer:
    def __init__(
        self, reading: StatedTensors, notes: dict[str, Any], config: Any, bridge: Any
    ) -> None:
        self._reading, self._ties = reading, notes["ties"]
        self._megatron = None
        if reading.megatron:
            config = getattr(bridge, "hf_config", None) if config is None else config
            values = config_values(config)
            self._megatron = MegatronLayout(reading, config, values, bridge)
            notes |= {"label": self._megatron.label, "config": _essentials(values)}
            self._ties |= self._megatron.ties()
        elif bridge is not None and reading.given:
            raise Error(
                "bridge= goes with Megatron's modules, but the model has none; leave it out"
            )
        self._weights = {
            (chunk, name): weight
            for (chunk, _), weights in reading.weights.items()
            for weight in weights
            if not weight.excluded
            for name in (weight.name, *weight.aliases)
        }

    def buffers(self) -> list[Buffer]:
        reading = self._reading
        if reading.tp_size > 1 and not reading.dtensors:
            raise Error(
                f"the model has tp_size={reading.tp_size}, but its shards are no DTensors and do "
                "not say where they belong; parallelise it with DTensors, or use a preset"
            )
        keys: dict[tuple[int, int], Key] = {}
        for key, tensor in reading.given.items():
            keys.setdefault((key[0], id(tensor)), key)
        found = [(b, keys[b.chunk, id(t)], t) for b, t, _ in local_buffers(reading)]
        tied = {(b.chunk, name) for b, _, _ in found if b.aliases for name in (b.name, *b.aliases)}
        tied.update(key for key, weight in self._weights.items() if weight.aliases)
        self._refuse_adapters(tied)
        buffers = [
            buffer._replace(pieces=tuple(self._pieces(key, tensor)), slack=_slack(tensor))
            for buffer, key, tensor in found
            if id(tensor) not in reading.unsaved
        ]
        if self._megatron:
            self._megatron.refuse_unknown()
        return buffers

    def _refuse_adapters(self, tied: set[Key]) -> None:
        weights = self._weights.items()
        if names := [w.name for _, w in weights if not w.factor and _ADAPTER.search(w.name)]:
            raise Error(
                f"cannot merge {listed(names)}, since only PEFT's modules state an adapter's scale "
                "and whether it is active; pass the model in place of its tensors"
            )
        bases = [(chunk, f"{w.factor.module}.weight") for (chunk, _), w in weights if w.factor]
        if names := [base[1] for base in bases if base not in self._weights]:
            raise Error(
                f"cannot merge the adapter of {listed(names)}, as its module has no such tensor; "
                "merge the adapters into the weights first, and before each run"
            )
        if names := [base[1] for base in bases if base in tied]:
            raise Error(
                f"cannot merge the adapter of {listed(names)}, which is tied to another module "
                "that does without it; untie the two, or keep adapters off both"
            )

    def _pieces(self, key: Key, tensor: torch.Tensor) -> Iterable[Piece]:
        if self._megatron and key[0] in self._reading.megatron:
            yield from self._megatron.pieces(key, tensor)
            return
        for weight in self._reading.weights[key]:
            if weight.excluded:
                continue
            self._ties |= dict.fromkeys(weight.aliases, weight.name)
            whole = self._whole(key[0], weight)
            yield from (whole.piece(*box) for box in weight.boxes(tensor, whole.sizes))

    def _whole(self, chunk: int, weight: Weight) -> Whole:
        if not (factor := weight.factor):
            return Whole(weight.name, weight.shape)
        base = self._weights[chunk, f"{factor.module}.weight"]
        return factor.whole(Whole(base.name, base.shape), weight.whole_shape)


def _essentials(config: dict[str, Any]) -> dict[str, Any]:
    """What `fit` reads, and can be sent to other ranks."""
    kept: dict[str, Any] = {
        key: config[key] for key in ("model_type", "vocab_size") if key in config
    }
    if config.get("text_config"):
        kept["text_config"] = _essentials(config["text_config"])
    return kept


def _slack(tensor: torch.Tensor) -> int:
    """FSDP2 pads a short shard to the size of the others. Any more is a neighbour's."""
    local = local_tensor(tensor)
    spare = local.untyped_storage().nbytes() // local.element_size() - local.numel()
    return spare if isinstance(tensor, DTensor) and 0 < spare <= tensor.numel() else 0
