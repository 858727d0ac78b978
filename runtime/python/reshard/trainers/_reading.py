"""The weights of one side, as its frameworks state them."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import Error
from reshard._native import _C
from reshard._tensors import Side, Tensors, chunks_of
from reshard.trainers import _dtensor, _factors, _fsdp1, _megatron, _peft
from reshard.trainers._boxes import Box, Sizes, flat_boxes, grid_boxes
from reshard.trainers._modules import is_a, walk

Key = tuple[int, str]
Exclude = str | Iterable[str] | None


class Weight(NamedTuple):
    """A parameter or buffer, under its name in the plain model. A flat shard has several."""

    name: str
    shape: tuple[int, ...]
    factor: _peft.Factor | None = None
    stretch: _fsdp1.Stretch | None = None
    aliases: tuple[str, ...] = ()
    excluded: bool = False

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """As a layout has it."""
        return self.shape[::-1] if self.factor and self.factor.transposed else self.shape

    def boxes(self, tensor: torch.Tensor, sizes: Sizes) -> list[Box]:
        """Its parts in `tensor`, with the whole seen as `sizes`."""
        if self.factor and self.factor.transposed:
            stored = self._replace(factor=None).boxes(tensor, (sizes[0], sizes[2], sizes[1]))
            return [box.transposed() for box in stored]
        if self.stretch:
            return flat_boxes(*self.stretch, sizes)
        return grid_boxes(self.shape, _dtensor.held_indices(self.name, tensor), sizes)


def matcher(exclude: Exclude) -> Callable[[str], bool]:
    """Tells whether any of the glob patterns matches a name, with or without its wrappers."""
    patterns: Any = [exclude] if isinstance(exclude, str) else exclude or []
    patterns = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise Error(f"exclude is {exclude!r}; expected glob patterns, such as ['v_head.*']")
    if not patterns:
        return lambda _: False
    match = re.compile("|".join(map(fnmatch.translate, patterns))).match
    return lambda name: bool(match(name) or match(_C.unwrap_name(name)))


class StatedTensors(Tensors):
    """`given` has what is to be bound: flat shards for FSDP1, and only what the forward uses.

    `planned` gives the name under which a plan has a tensor, or None if it has not. An engine's
    adapters are its own, so only a side that is `trained` has them resolved.
    """

    def __init__(
        self,
        side: Side,
        excludes: Callable[[str], bool],
        trained: bool = True,
        planned: Callable[[int, Weight], str | None] = lambda *_: None,
    ) -> None:
        super().__init__(side)
        self.weights: dict[Key, list[Weight]] = {}
        self.flat: set[Key] = set()
        self.adapters: list[_peft.Adapters] = []
        self.megatron: dict[int, _megatron.Chunk] = {}
        # As a transformers model states it.
        self.tp_size = 1
        self._units: list[_fsdp1.Unit] = []
        # Each of its wrappers, and whether that is bound through a flat shard.
        self.fsdp1: list[tuple[Any, bool]] = []
        self.excludes, self._trained, self._planned = excludes, trained, planned
        self._factors_only = isinstance(side, _factors.FactorsOf)
        flattened: set[Key] = set()
        every_module = []
        for index, chunk in enumerate(chunks_of(side)):
            modules = list(walk(chunk)) if isinstance(chunk, torch.nn.Module) else []
            every_module += modules
            flattened.update((index, name) for name in self._read_modules(index, modules))
        found, self.given = self.given, {}
        self._overlapping = _megatron.overlapping_wrappers(every_module, list(found.values()))
        for key, tensor in found.items():
            if key not in flattened:
                self._add_tensor(key, tensor)
        self.dtensors = {key: t for key, t in self.given.items() if isinstance(t, DTensor)}
        self._shards = [tensor._local_tensor for tensor in self.dtensors.values()]

    def _read_modules(self, index: int, modules: list[tuple[str, Any]]) -> list[str]:
        """Returns the names of the parameters that are bound through flat shards."""
        layers = [(_C.unwrap_name(p), m) for p, m in modules if self._trained and _peft.is_layer(m)]
        self.adapters.append(_peft.Adapters(layers, self.excludes))
        if chunk := _megatron.find(modules):
            self.megatron[index] = chunk
        flattened = []
        for prefix, module in modules:
            if is_a(module, "transformers.PreTrainedModel"):
                self.tp_size = max(self.tp_size, vars(module).get("_tp_size") or 1)
            if is_a(module, "torch.FullyShardedDataParallel"):
                self.fsdp1.append((module, _fsdp1.is_flat(module)))
            if not _fsdp1.is_flat(module):
                continue
            self._units.append(unit := _fsdp1.Unit(prefix, module))
            self.given[index, unit.name] = unit.shard
            self.flat.add((index, unit.name))
            weights = self.weights[index, unit.name] = []
            for names, shape, stretch in unit.parameters():
                flattened += names
                if used := [w for name in names if (w := self._weight(index, name, shape))]:
                    used = [weight for weight in used if not weight.excluded] or used
                    aliases = tuple(weight.name for weight in used[1:])
                    weights.append(used[0]._replace(stretch=stretch, aliases=aliases))
        return flattened

    def _weight(self, chunk: int, given: str, shape: tuple[int, ...]) -> Weight | None:
        adapters = self.adapters[chunk]
        name = adapters.resolve(_C.unwrap_name(given))
        if name is None:
            return None
        factor = adapters.factors.get(name)
        if self._factors_only:
            return Weight(_factors.plain_name(name), shape, excluded=factor is None)
        # An adapter goes where its weight goes.
        names = (given, name, f"{factor.module}.weight") if factor else (given, name)
        return Weight(name, shape, factor, excluded=any(map(self.excludes, names)))

    def _add_tensor(self, key: Key, tensor: torch.Tensor) -> None:
        chunk, name = key
        if key in self.flat:
            self.given[key] = tensor
            return
        zero3_size = tensor.__dict__.get("ds_numel")
        if is_a(tensor, "torch.ShardedTensor") or (zero3_size and zero3_size != tensor.numel()):
            raise Error(
                f"{name} is a shard of ZeRO-3 or of an FSDP1 state dict, which reshard does not "
                "read; pass an FSDP1 or FSDP2 module itself, or gather the tensors first"
            )
        if not (weight := self._weight(chunk, name, tuple(tensor.shape))):
            return
        if weight.excluded and not self._planned(chunk, weight):
            return
        if weight.factor:
            key = chunk, self._planned(chunk, weight) or weight.name
        elif weight.name != _C.unwrap_name(name):
            key = chunk, weight.name
        if name in self._buffers:
            self._buffers.add(key[1])
        self.given[key], self.weights[key] = tensor, [weight]

    def is_mask(self, key: Key) -> bool:
        return key[1] in self._buffers and self.given[key].dtype == torch.bool

    def is_cache(self, key: Key) -> bool:
        """Whether it has the name of a table that models compute, and is no weight all the same."""
        name, tensor = key[1], self.given[key]
        is_weight = tensor.requires_grad or (name.endswith(".bias") and tensor.dim() == 1)
        return _C.classify_name(name) == _C.NameKind.CACHE and not is_weight

    def entries(self) -> list[tuple[str, torch.Tensor, int, bool, bool]]:
        """A trainer's buffer may be unknown to the plan only if it is unsaved, or a mask."""
        entries = super().entries()
        if self._trained:
            for index, (key, tensor) in enumerate(self.given.items()):
                name, local, chunk, is_buffer, trained = entries[index]
                if is_buffer and id(tensor) not in self.unsaved and not self.is_mask(key):
                    entries[index] = name, local, chunk, False, trained
        return entries

    def is_current(self) -> bool:
        return (
            super().is_current()
            and all(adapters.is_current() for adapters in self.adapters)
            and all(chunk.is_current() for chunk in self.megatron.values())
            and all(_fsdp1.is_flat(wrapper) == was for wrapper, was in self.fsdp1)
            and all(unit.is_current() for unit in self._units)
        )

    def catch_up(self, in_rollout: bool) -> None:
        """Does what the trainer has put off until its next forward."""
        for unit in self._units:
            unit.catch_up()
        for wrapper in self._overlapping:
            _megatron.finish_gather(wrapper, in_rollout)

    def position(self) -> dict[str, tuple[int, int]]:
        """This rank's index on each of the model's axes, and the axis's size, fastest first."""
        for chunk in self.megatron.values():
            return chunk.position()
        for wrapper, _ in self.fsdp1:
            return _fsdp1.position(wrapper)
        return _dtensor.position(self.dtensors.values())
