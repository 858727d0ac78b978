"""Finds the local tensors of modules and mappings."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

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
    chunks = list(side) if isinstance(side, list | tuple | torch.nn.ModuleList) else [side]
    for chunk in chunks:
        if not isinstance(chunk, torch.nn.Module | Mapping):
            raise Error(
                "train and rollout take a module, a mapping from names to tensors, "
                f"a list of those, or None; got {type(chunk).__name__}",
                kind="binding",
            )
    return chunks
