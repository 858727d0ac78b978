"""Finds the local tensors of modules and mappings."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from reshard._errors import Error

Chunk = torch.nn.Module | Mapping[str, Any]
Side = Chunk | Sequence[Chunk] | None


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's own shard, not a view of it, or else the tensor itself."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def reshard_fsdp(module: torch.nn.Module) -> None:
    """Makes FSDP2 expose its shards again, which it does not after a forward with no backward."""
    for child in module.modules():
        if isinstance(child, FSDPModule):
            child.reshard()


def chunks_of(side: Side) -> list[Chunk]:
    """One module or mapping for each virtual pipeline chunk."""
    if side is None:
        return []
    chunks: list[Any] = [side]
    if isinstance(side, list | tuple | torch.nn.ModuleList):
        chunks = list(side)
    for chunk in chunks:
        if not isinstance(chunk, torch.nn.Module | Mapping):
            raise Error(
                "train and rollout take a module, a mapping from names to tensors, "
                f"a list of those, or None; got {type(chunk).__name__}",
                kind="binding",
            )
    return chunks


class Tensors:
    """What one side holds at this moment, by chunk and name."""

    def __init__(self, side: Side) -> None:
        self.given: dict[tuple[int, str], torch.Tensor] = {}
        self._side, self._chunks = side, chunks_of(side)
        self._buffers: set[str] = set()
        self._sharded: list[FSDPModule] = []
        # Every mapping that was read, the modules' own included.
        self._sources: list[Mapping[str, Any]] = []
        for index, chunk in enumerate(self._chunks):
            if isinstance(chunk, torch.nn.Module):
                self._walk(index, "", chunk)
            else:
                self._add(index, "", chunk)
        self.dtensors = {key: t for key, t in self.given.items() if isinstance(t, DTensor)}
        self._names, self._objects = self._contents()

    def _walk(self, chunk: int, prefix: str, module: torch.nn.Module) -> None:
        """Unlike state_dict(), this runs no hooks and finds the tensors themselves, not views."""
        if isinstance(module, FSDPModule):
            self._sharded.append(module)
            module.reshard()
        self._add(chunk, prefix, module._parameters)
        self._add(chunk, prefix, module._buffers)
        self._buffers.update(prefix + name for name in module._buffers)
        self._sources.append(module._modules)
        for name, child in module._modules.items():
            if child is not None:
                self._walk(chunk, f"{prefix}{name}.", child)

    def _add(self, chunk: int, prefix: str, source: Mapping[str, Any]) -> None:
        self._sources.append(source)
        for name, value in source.items():
            if not isinstance(name, str):
                raise Error(f"tensor names are strings; got {name!r}", kind="binding")
            if value is None or name.endswith("_extra_state"):
                continue
            if not isinstance(value, torch.Tensor):
                raise Error(f"{name} is a {type(value).__name__}, not a tensor", kind="binding")
            self.given[chunk, prefix + name] = value

    def _contents(self) -> tuple[list[str], list[Any]]:
        objects: list[Any] = chunks_of(self._side)
        names: list[str] = []
        for source in filter(None, self._sources):
            names += source
            objects += source.values()
        return names, objects + [tensor._local_tensor for tensor in self.dtensors.values()]

    def is_current(self) -> bool:
        """Whether each name still has the same tensor. Much quicker than reading them again."""
        for module in self._sharded:
            module.reshard()
        names, objects = self._contents()
        same = len(objects) == len(self._objects) and names == self._names
        return same and all(map(operator.is_, objects, self._objects))

    def entries(self) -> list[tuple[str, torch.Tensor, int, bool, bool]]:
        return [
            (name, local_tensor(tensor), chunk, name in self._buffers, tensor.requires_grad)
            for (chunk, name), tensor in self.given.items()
        ]


def check_placements(
    tensors: Tensors, corners: list[tuple[list[int], list[int], list[int]]]
) -> None:
    """Refuses a DTensor shard of the right shape from the wrong place, as a reordered mesh gives.

    `corners` has the whole shape, local shape and first element of each of the plan's shards.
    """
    planned = defaultdict(set)
    for whole, local, corner in corners:
        planned[tuple(whole), tuple(local)].add(tuple(corner[: len(whole)]))
    for (_, name), tensor in tensors.dtensors.items():
        if any(placement.is_partial() for placement in tensor.placements):
            raise Error(f"{name} is a partial sum; redistribute it first", kind="binding")
        starts = planned[tensor.shape, local_tensor(tensor).shape]
        if not starts or tensor.dim() > 2:
            continue
        _, start = compute_local_shape_and_global_offset(
            tensor.shape, tensor.device_mesh, tensor.placements
        )
        if tuple(start) not in starts:
            raise Error(
                f"this rank's shard of {name} starts at {list(start)}, but the plan expects "
                f"{list(min(starts))}; give the layout the mesh's `order` and `ranks`, "
                "or compile with reshard.layout_of(model)",
                kind="binding",
            )
