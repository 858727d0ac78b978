"""Finds the local tensors of modules and mappings."""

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


def _walk(module: torch.nn.Module, prefix: str, found: dict[str, Any], buffers: set[str]) -> None:
    """Like state_dict(), but it runs no hooks and makes no views, and is quick enough per run."""
    if isinstance(module, FSDPModule):
        module.reshard()
    for name, parameter in module._parameters.items():
        found[prefix + name] = parameter
    for name, buffer in module._buffers.items():
        found[prefix + name] = buffer
        buffers.add(prefix + name)
    for name, child in module._modules.items():
        if child is not None:
            _walk(child, f"{prefix}{name}.", found, buffers)


class Tensors:
    """What one side holds at this moment, by chunk and name."""

    def __init__(self, side: Side) -> None:
        self.given: dict[tuple[int, str], torch.Tensor] = {}
        self._buffers: set[str] = set()
        for index, chunk in enumerate(chunks_of(side)):
            found: dict[str, Any] = {}
            if isinstance(chunk, torch.nn.Module):
                _walk(chunk, "", found, self._buffers)
            for name, value in (chunk if isinstance(chunk, Mapping) else found).items():
                if not isinstance(name, str):
                    raise Error(f"tensor names are strings; got {name!r}", kind="binding")
                if value is None or name.endswith("_extra_state"):
                    continue
                if not isinstance(value, torch.Tensor):
                    raise Error(f"{name} is a {type(value).__name__}, not a tensor", kind="binding")
                self.given[index, name] = value

    def entries(self) -> list[tuple[str, torch.Tensor, int, bool]]:
        return [
            (name, local_tensor(tensor), chunk, name in self._buffers)
            for (chunk, name), tensor in self.given.items()
        ]

    def dtensors(self) -> dict[str, DTensor]:
        return {name: t for (_, name), t in self.given.items() if isinstance(t, DTensor)}


def check_placements(
    tensors: Tensors, corners: list[tuple[list[int], list[int], list[int]]]
) -> None:
    """Refuses a DTensor shard of the right shape from the wrong place, as a reordered mesh gives.

    `corners` has the whole shape, local shape and first element of each of the plan's shards.
    """
    planned = defaultdict(set)
    for whole, local, corner in corners:
        planned[tuple(whole), tuple(local)].add(tuple(corner[: len(whole)]))
    for name, tensor in tensors.dtensors().items():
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
