"""The operators that only move, cast or fill. Their results can be traced to their inputs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from reshard.layouts._walks import Region
from reshard.layouts.recording._values import Filled, RecordedStorage, Value

aten = torch.ops.aten
Tensor = torch.Tensor

# An index with more runs than this counts as a computation.
_MOST_RUNS = 1024


class Memory(Protocol):
    def storage_of(self, tensor: Tensor) -> RecordedStorage | None: ...
    def read(self, tensor: Tensor) -> Value: ...
    def write(self, tensor: Tensor, value: Value, region: Region | None = None) -> None: ...


def dense_like(region: Region) -> Region:
    """With no gaps, and with its dimensions in the same order in memory."""
    if 0 in region.strides:
        return Region.dense(region.shape)
    strides, step = [0] * len(region.shape), 1
    for dim in sorted(range(len(strides)), key=lambda dim: (region.strides[dim], -dim)):
        strides[dim], step = step, step * max(region.shape[dim], 1)
    return Region(0, region.shape, tuple(strides))


def copied(value: Value, dtype: torch.dtype, region: Region | None = None) -> Value:
    storage, region = RecordedStorage(dtype), region or Region.dense(value.region.shape)
    storage.write(region, value)
    return storage.read(region)


def filled(shape: Sequence[int], number: Any, dtype: torch.dtype) -> Value:
    return RecordedStorage(dtype, Filled(number)).read(Region.dense(shape))


def _region_for(tensor: Tensor, memory_format: torch.memory_format | None) -> Region:
    if memory_format in (None, torch.preserve_format):
        return dense_like(Region.of(tensor))
    return Region.of(torch.empty(tensor.shape, device="meta", memory_format=memory_format))


def _clone(memory: Memory, tensor: Tensor, **options: Any) -> Value:
    region = _region_for(tensor, options.get("memory_format"))
    return copied(memory.read(tensor), options.get("dtype") or tensor.dtype, region)


def _copy(memory: Memory, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if isinstance(source, Tensor):
        memory.write(target, memory.read(source))
    else:
        memory.write(target, filled((), source, target.dtype))
    return target


def _join(values: list[Value], dim: int) -> Value:
    shapes = {(*v.region.shape[:dim], 0, *v.region.shape[dim + 1 :]) for v in values}
    if len(shapes) > 1:
        raise RuntimeError(f"cannot join shapes {[list(v.region.shape) for v in values]}")
    shape, start = list(shapes.pop()), 0
    shape[dim] = sum(value.region.shape[dim] for value in values)
    storage = RecordedStorage(functools.reduce(_promote, (value.storage.dtype for value in values)))
    region = Region.dense(shape)
    for value in values:
        storage.write(region.narrow(dim, start, value.region.shape[dim]), value)
        start += value.region.shape[dim]
    return storage.read(region)


def _promote(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    return a if a == b else torch.promote_types(a, b)


def _cat(memory: Memory, tensors: list[Tensor], dim: int = 0) -> Value:
    tensors = [tensor for tensor in tensors if tensor.shape != (0,)] or tensors
    return _join([memory.read(tensor) for tensor in tensors], dim % tensors[0].dim())


def _cat_into(memory: Memory, tensors: list[Tensor], dim: int = 0, *, out: Tensor) -> Any:
    value = _cat(memory, tensors, dim)
    if value.region.shape != out.shape:
        return NotImplemented
    memory.write(out, value)
    return out


def _copy_each(memory: Memory, targets: list[Tensor], sources: list[Tensor], *_: bool) -> None:
    for target, source in zip(targets, sources, strict=True):
        _copy(memory, target, source)


def _stack(memory: Memory, tensors: list[Tensor], dim: int = 0) -> Value:
    dim %= tensors[0].dim() + 1
    values = []
    for value in map(memory.read, tensors):
        offset, shape, strides = value.region
        shape, strides = (*shape[:dim], 1, *shape[dim:]), (*strides[:dim], 0, *strides[dim:])
        values.append(value.at(Region(offset, shape, strides)))
    return _join(values, dim)


def _repeat(memory: Memory, tensor: Tensor, counts: list[int]) -> Value:
    value = memory.read(tensor)
    offset, shape, strides = value.region.expand(
        (*[1] * (len(counts) - tensor.dim()), *tensor.shape)
    )
    pairs = list(zip(counts, shape, strict=True))
    spread = tuple(n for pair in pairs for n in pair), tuple(n for s in strides for n in (0, s))
    tiled = copied(value.at(Region(offset, *spread)), tensor.dtype)
    return tiled.at(Region.dense(count * size for count, size in pairs))


def _pad(memory: Memory, tensor: Tensor, amounts: list[int], number: Any = 0) -> Any:
    if min(amounts, default=0) < 0:
        return NotImplemented
    shape, starts = list(tensor.shape), [0] * tensor.dim()
    for dim, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        shape[-dim], starts[-dim] = shape[-dim] + before + after, before
    padded = filled(shape, number, tensor.dtype)
    inner = padded.region
    for dim, start in enumerate(starts):
        inner = inner.narrow(dim, start, tensor.shape[dim])
    padded.storage.write(inner, memory.read(tensor))
    return padded.storage.read(padded.region)


def _runs(memory: Memory, index: Tensor, size: int) -> list[tuple[int, int, int]] | None:
    """The start, count and step of each ascending stretch of a real, flat index."""
    if memory.storage_of(index) is not None or index.dim() != 1 or index.is_meta:
        return None
    if index.dtype in (torch.bool, torch.uint8):
        index = index.nonzero().flatten()
    runs: list[tuple[int, int, int]] = []
    for number in index.tolist():
        if not -size <= number < size:
            raise IndexError(f"index {number} is out of bounds for size {size}")
        start, count, step = runs[-1] if runs else (size, 1, 1)
        step = number % size - start if count == 1 else step
        if step > 0 and number % size == start + count * step:
            runs[-1] = (start, count + 1, step)
        elif len(runs) == _MOST_RUNS:
            return None
        else:
            runs.append((number % size, 1, 1))
    return runs or None


def _index_select(memory: Memory, tensor: Tensor, dim: int, index: Tensor) -> Any:
    if not tensor.dim() or not (runs := _runs(memory, index, tensor.shape[dim])):
        return NotImplemented
    value, dim = memory.read(tensor), dim % tensor.dim()
    return _join([value.at(value.region.narrow(dim, *run)) for run in runs], dim)


def _index_copy(memory: Memory, target: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not target.dim() or not (runs := _runs(memory, index, target.shape[dim])):
        return NotImplemented
    value, region, dim, done = memory.read(source), Region.of(target), dim % target.dim(), 0
    whole = value.region.expand(region.narrow(dim, 0, sum(run[1] for run in runs)).shape)
    for run in runs:
        memory.write(target, value.at(whole.narrow(dim, done, run[1])), region.narrow(dim, *run))
        done += run[1]
    return target


def _only_index(indices: list[Tensor | None]) -> tuple[int, Tensor] | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 else None


def _index(memory: Memory, tensor: Tensor, indices: list[Tensor | None]) -> Any:
    only = _only_index(indices)
    return _index_select(memory, tensor, *only) if only else NotImplemented


def _index_put(
    memory: Memory, target: Tensor, indices: list[Tensor | None], source: Tensor, add: bool = False
) -> Any:
    only = _only_index(indices)
    return _index_copy(memory, target, *only, source) if only and not add else NotImplemented


def _like(memory: Memory, tensor: Tensor, number: Any, **options: Any) -> Value:
    value = filled((), number, options.get("dtype") or tensor.dtype)
    return value.at(_region_for(tensor, options.get("memory_format")))


def _new(memory: Memory, tensor: Tensor, shape: list[int], number: Any, **options: Any) -> Value:
    return filled(shape, number, options.get("dtype") or tensor.dtype)


# Each returns a value in a new storage, the tensor that it wrote, or NotImplemented.
MOVES: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _clone,
    aten._to_copy.default: _clone,
    aten.copy_.default: _copy,
    aten.fill_.Scalar: _copy,
    aten.fill_.Tensor: _copy,
    aten.zero_.default: functools.partial(_copy, source=0),
    aten.cat.default: _cat,
    aten.cat.out: _cat_into,
    aten._foreach_copy_.default: _copy_each,
    aten.stack.default: _stack,
    aten.repeat.default: _repeat,
    aten.constant_pad_nd.default: _pad,
    aten.index_select.default: _index_select,
    aten.index.Tensor: _index,
    aten.index_copy_.default: _index_copy,
    aten.index_put_.default: _index_put,
    aten.full_like.default: _like,
    aten.empty_like.default: functools.partial(_like, number=None),
    aten.zeros_like.default: functools.partial(_like, number=0),
    aten.ones_like.default: functools.partial(_like, number=1),
    aten.new_full.default: _new,
    aten.new_empty.default: functools.partial(_new, number=None),
    aten.new_zeros.default: functools.partial(_new, number=0),
    aten.new_ones.default: functools.partial(_new, number=1),
}
