"""From the pieces that each rank finds in its own tensors to one Layout.

Names are folded into families with `{layer}` and `{expert}`, as the presets have them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import combinations, pairwise
from math import prod
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from reshard._errors import Error
from reshard._exchange import exchange
from reshard._native import _C
from reshard._tensors import Tensors, local_tensor
from reshard.layouts._layout import FORMAT, VERSION, Layout
from reshard.layouts._mesh import Coordinates, arrange, observed_coordinates
from reshard.layouts._walks import MOST_PARTS, Region, ScatteredError, Walk, divide, unroll

Span = tuple[int, int]
T = TypeVar("T")

_LAYER = re.compile(r"((?:^|\.)(?:layers?|blocks?|h)\.)(0|[1-9]\d*)(?=\.)")
_EXPERT = re.compile(r"(experts\.(?:\w+\.weight)?)(0|[1-9]\d*)(?=\.|$)")
_MOST_EXPERTS = 16384


class Encoding(NamedTuple):
    block: tuple[int, ...] = ()
    element: str = ""
    scale: str = ""


class Source(NamedTuple):
    """A family of whole tensors. `shape` is one expert's."""

    name: str
    shape: tuple[int, ...]
    # For a LoRA factor: lora_a or lora_b, its weight's name and shape, and the scale.
    role: str = ""
    base: tuple[str, tuple[int, ...]] = ("", ())
    scale: float = 0.0
    # The tensor's own shape, if its leading dimensions count as experts.
    whole: tuple[int, ...] = ()
    # For the role `scale`.
    encoding: Encoding = Encoding()


class Piece(NamedTuple):
    source: Source
    layer: int
    experts: Span
    rows: Span
    cols: Span
    offset: int
    strides: tuple[int, ...]


class SharedStorage(NamedTuple):
    """An allocation that holds more than one whole tensor. Without a name, it stands for none."""

    name: str = ""
    nbytes: int = 0
    per_layer: bool = False


class Buffer(NamedTuple):
    name: str
    chunk: int
    dtype: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...]
    trained: bool
    slack: int = 0
    layers: Span = (0, 1)
    experts: Span = (0, 1)
    zeros: tuple[Span, ...] = ()
    pieces: tuple[Piece, ...] = ()
    # Elements that no piece fills, the batch if it is an inbox, and `replay` or `loader`.
    kept: int = 0
    batch: int = 0
    use: str = ""
    storage: SharedStorage = SharedStorage()


def fold(name: str) -> tuple[str, int, int]:
    """The name with placeholders, its layer and its expert."""
    numbers = []
    for pattern, placeholder in ((_LAYER, "{layer}"), (_EXPERT, "{expert}")):
        match = pattern.search(name)
        numbers.append(int(match[2]) if match else 0)
        name = pattern.sub(rf"\1{placeholder}", name, count=1)
    return name, numbers[0], numbers[1]


def _group_dimensions(name: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """Where the rows and the columns begin, such that a cut of any dimension gives few pieces."""
    if len(shape) < 3 or _EXPERT.search(name):
        return 0, min(1, len(shape))
    if len(shape) == 3 and "experts" in name:  # As the presets have them.
        return 1, 2

    def most_pieces(starts: tuple[int, int]) -> int:
        groups = [shape[lo:hi] for lo, hi in pairwise([0, *starts, len(shape)])]
        return max((prod(g[:i]) for g in groups for i, n in enumerate(g) if n > 1), default=1)

    stacked = combinations(range(1, len(shape)), 2)
    fitting = [starts for starts in stacked if prod(shape[: starts[0]]) <= _MOST_EXPERTS]
    return min([(0, 1), *fitting], key=most_pieces)


class Whole:
    """One whole tensor, seen as experts x rows x columns."""

    def __init__(
        self, name: str, shape: Iterable[int], starts: Span | None = None, **role: Any
    ) -> None:
        self.name, self.shape = name, tuple(shape)
        rows, cols = starts or _group_dimensions(name, self.shape)
        experts, *matrix = self.shape[:rows], self.shape[rows:cols], self.shape[cols:]
        self.sizes = (prod(experts), *map(prod, matrix))
        family, self._layer, self._expert = fold(name)
        if rows:
            self.source = Source(family, self.sizes[1:], whole=self.shape, **role)
        else:
            self.source = Source(family, self.shape, **role)

    def __repr__(self) -> str:
        return self.name

    def piece(self, box: Iterable[Span], offset: int, strides: Iterable[int]) -> Piece:
        (first, last), rows, cols = box
        experts = (self._expert + first, self._expert + last)
        return Piece(self.source, self._layer, experts, rows, cols, offset, tuple(strides))

    def coordinates(self, walk: Walk) -> list[Walk]:
        """Splits a walk's last track, which is into this tensor, in experts, rows and columns."""
        _, rows, cols = self.sizes
        return [part for slab in divide(walk, rows * cols) for part in divide(slab, cols)]

    def pieces(self, walk: Walk, most: int = MOST_PARTS) -> list[Piece]:
        """For a walk from a buffer to this tensor. Raises ScatteredError above `most` pieces."""
        pieces: list[Piece] = []
        for part in self.coordinates(walk):
            # For each axis, the longest loop that takes unit steps along it alone.
            along = {s[1:]: i for i, (_, s) in sorted(enumerate(part.loops), key=lambda x: x[1])}
            chosen = [along.get(step) for step in ((1, 0, 0), (0, 1, 0), (0, 0, 1))]
            axes = [
                (1, 0) if i is None else (part.loops[i][0], part.loops[i][1][0]) for i in chosen
            ]
            counts, strides = zip(*axes, strict=True)
            if len(pieces) + part.size // prod(counts) > most:
                raise ScatteredError
            for box in unroll(part, [i for i in range(len(part.loops)) if i not in chosen]):
                offset, *corner = box.starts
                spans = [(lo, lo + n) for lo, n in zip(corner, counts, strict=True)]
                pieces.append(self.piece(spans, offset, strides))
        return pieces


def local_buffers(tensors: Tensors) -> list[tuple[Buffer, torch.Tensor, bool]]:
    """Each distinct tensor, with a Buffer that has no pieces yet, and whether it is a parameter."""
    found: dict[Any, tuple[Buffer, torch.Tensor, bool]] = {}
    for (name, local, chunk, is_buffer, _), given in zip(
        tensors.entries(), tensors.given.values(), strict=True
    ):
        name = _C.unwrap_name(name)
        if local.layout != torch.strided:
            raise Error(f"{name} is {local.layout}; expected a dense tensor")
        # A state_dict has two objects for a tied weight, but they share their memory.
        place = (
            local.untyped_storage()._cdata,
            local.storage_offset(),
            local.shape,
            local.stride(),
        )
        if (chunk, place) in found:
            first, tensor, is_parameter = found[chunk, place]
            first = first._replace(aliases=(*first.aliases, name))
            found[chunk, place] = (first, tensor, is_parameter)
            continue
        dtype = str(local.dtype).removeprefix("torch.")
        buffer = Buffer(name, chunk, dtype, tuple(local.shape), (), given.requires_grad)
        found[chunk, place] = (buffer, given, not is_buffer)
    views = defaultdict(list)
    for (_, place), (buffer, given, _) in found.items():
        if prod(buffer.shape):
            views[place[0]].append((buffer, given))
    storages = {key: _storage_of(each) for key, each in views.items()}
    return [
        (buffer._replace(storage=storages[place[0]]) if prod(buffer.shape) else buffer, given, flag)
        for (_, place), (buffer, given, flag) in found.items()
    ]


def _storage_of(views: list[tuple[Buffer, torch.Tensor]]) -> SharedStorage:
    """The storage that all of `views` lie in."""
    tensors = [local_tensor(given) for _, given in views]
    # One that is offloaded has no bytes, but still reaches as far as its views.
    nbytes = max(tensors[0].untyped_storage().nbytes(), *map(_extent, tensors))
    # What FSDP2 adds to a short shard is the buffer's slack.
    if len(views) == 1 and (nbytes == tensors[0].nbytes or tensors[0] is not views[0][1]):
        return SharedStorage()
    places = {(b.chunk, found[0] if (found := _LAYER.search(b.name)) else "") for b, _ in views}
    per_layer = len(places) == 1 and all(layer for _, layer in places)
    chunk, name = min((buffer.chunk, buffer.name) for buffer, _ in views)
    name = _LAYER.sub(r"\1{layer}", name, count=1) if per_layer else name
    return SharedStorage(f"{chunk}:{name}", nbytes, per_layer)


def _extent(tensor: torch.Tensor) -> int:
    return (Walk.over(Region.of(tensor)).last(0) + 1) * tensor.element_size()


def _merged(
    items: Iterable[T], order: Callable[[T], Any], join: Callable[[T, T], T | None]
) -> list[T]:
    """Sorts the items, and joins each to the one before it where `join` can."""
    result: list[T] = []
    for item in sorted(items, key=order):
        if result and (both := join(result[-1], item)) is not None:
            result[-1] = both
        else:
            result.append(item)
    return result


def stack_experts(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    """Joins the pieces of consecutive experts that lie at equal distances."""

    def kind(piece: Piece) -> Any:
        return piece.source, piece.layer, piece.rows, piece.cols, piece.strides[1:]

    def join(a: Piece, b: Piece) -> Piece | None:
        count = a.experts[1] - a.experts[0]
        stride = b.offset - a.offset if count == 1 else a.strides[0]
        follows = b.experts == (a.experts[1], a.experts[1] + 1)
        if kind(a) == kind(b) and follows and 0 < stride * count == b.offset - a.offset:
            return a._replace(
                experts=(a.experts[0], b.experts[1]), strides=(stride, *a.strides[1:])
            )
        return None

    return tuple(_merged(pieces, lambda piece: (kind(piece), piece.experts), join))


def _as_family(buffer: Buffer) -> Buffer:
    buffer = buffer._replace(pieces=stack_experts(buffer.pieces))
    if buffer.batch:
        return buffer
    name, layer, expert = fold(buffer.name)
    aliases = [fold(alias) for alias in buffer.aliases]
    if "{expert}" in name and any(p.experts[1] - p.experts[0] > 1 for p in buffer.pieces):
        return buffer
    return buffer._replace(
        name=name,
        layers=(layer, layer + 1),
        experts=(expert, expert + 1),
        aliases=tuple(
            folded if numbers == [layer, expert] and "{" in name else alias
            for alias, (folded, *numbers) in zip(buffer.aliases, aliases, strict=True)
        ),
        pieces=tuple(
            p._replace(strides=(0, *p.strides[1:])) if "{expert}" in name else p
            for p in buffer.pieces
        ),
    )


def _join_experts(buffers: Iterable[Buffer]) -> list[Buffer]:
    def kind(buffer: Buffer) -> Buffer:
        first = buffer.experts[0]
        pieces = tuple(p._replace(experts=(p.experts[0] - first, 0)) for p in buffer.pieces)
        return buffer._replace(experts=(0, 0), pieces=pieces)

    def join(a: Buffer, b: Buffer) -> Buffer | None:
        if a.experts[1] != b.experts[0] or kind(a) != kind(b):
            return None
        pieces = tuple(p._replace(experts=(p.experts[0], p.experts[1] + 1)) for p in a.pieces)
        return a._replace(experts=(a.experts[0], b.experts[1]), pieces=pieces)

    return _merged(buffers, lambda buffer: (kind(buffer), buffer.experts), join)


def _join_layers(buffers: Iterable[Buffer]) -> list[Buffer]:
    def kind(buffer: Buffer) -> Buffer:
        pieces = tuple(p._replace(layer=p.layer - buffer.layers[0]) for p in buffer.pieces)
        return buffer._replace(layers=(0, 0), pieces=pieces)

    def join(a: Buffer, b: Buffer) -> Buffer | None:
        if a.layers[1] != b.layers[0] or kind(a) != kind(b):
            return None
        return a._replace(layers=(a.layers[0], b.layers[1]))

    return _merged(buffers, lambda buffer: (kind(buffer), buffer.layers), join)


def _tensor_entries(buffers: Iterable[Buffer]) -> dict[Source, dict[str, Any]]:
    layers: dict[Source, set[int]] = defaultdict(set)
    experts: dict[Source, int] = defaultdict(int)
    for buffer in buffers:
        count = buffer.layers[1] - buffer.layers[0]
        for piece in buffer.pieces:
            layers[piece.source].update(range(piece.layer, piece.layer + count))
            experts[piece.source] = max(experts[piece.source], piece.experts[1])
    # Weights come first, so that a factor can point back at its own.
    sources = sorted(layers, key=lambda source: (source.role, source))
    entries = {}
    for source in sources:
        entry: dict[str, Any] = {"name": source.name, "shape": list(source.shape)}
        if "{layer}" in source.name:
            entry["layers"] = sorted(layers[source])
        if experts[source] > 1:
            entry["experts"] = experts[source]
        if source.whole:
            entry["whole"] = list(source.whole)
        if source.role:
            entry |= {"role": source.role, "base": [s[:2] for s in sources].index(source.base)}
            if source.role == "scale":
                block = list(source.encoding.block)
                entry["encoding"] = source.encoding._asdict() | {"block": block}
            else:
                entry["scale"] = source.scale
        entries[source] = entry
    return entries


def _buffer_entry(
    buffer: Buffer, indices: dict[Source, int], storages: dict[SharedStorage, int]
) -> dict[str, Any]:
    """Adds the buffer's storage to `storages`, if it is new."""

    def fields(record: Buffer | Piece, *skipped: str) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in record._asdict().items()
            if key not in skipped
        }

    unset = [key for key in ("kept", "batch", "use") if not getattr(buffer, key)]
    entry = fields(buffer, "zeros", "pieces", "storage", *unset)
    if (storage := buffer.storage).name and not buffer.batch:
        if storage.per_layer and "{layer}" not in buffer.name:
            storage = SharedStorage(buffer.name, storage.nbytes)
        entry["storage"] = storages.setdefault(storage, len(storages))
    return entry | {
        "zeros": [{"elements": list(span)} for span in buffer.zeros],
        "pieces": [{"tensor": indices[p.source]} | fields(p, "source") for p in buffer.pieces],
    }


def entries_of(buffers: list[Buffer]) -> tuple[list[dict[str, Any]], list[list[dict[str, Any]]]]:
    """A file's entries for the tensors that the buffers have, and for each buffer's pieces."""
    tensors = _tensor_entries(buffers)
    indices = {source: index for index, source in enumerate(tensors)}
    return list(tensors.values()), [_buffer_entry(b, indices, {})["pieces"] for b in buffers]


class Found(NamedTuple):
    """What one rank has."""

    buffers: list[Buffer]
    # Its position on each named axis, fastest first. With None, the buffers tell.
    coordinates: dict[str, int] | None = None
    # The bytes that its replay needs for temporaries, if it has one.
    scratch: int | None = None


def _coordinates(parts: dict[int, Found]) -> Coordinates:
    stated = {rank: found.coordinates for rank, found in parts.items() if found.coordinates}
    if len(stated) == len(parts):
        return stated
    stages = {
        rank: frozenset(
            (buffer.name, buffer.layers) for buffer in found.buffers if not buffer.batch
        )
        for rank, found in parts.items()
    }
    return observed_coordinates({rank: tuple(f.buffers) for rank, f in parts.items()}, stages)


def folded(found: Found) -> Found:
    """With one buffer for each run of like layers and experts."""
    return found._replace(buffers=_join_layers(_join_experts(map(_as_family, found.buffers))))


def gather_layout(find: Callable[[], Found], label: str, group: dist.ProcessGroup | None) -> Layout:
    """Runs `find` on every rank. If it fails on one, all raise."""
    return layout_from(dict(enumerate(exchange(lambda: folded(find()), label, group))), label)


def layout_from(results: dict[int, Found], label: str) -> Layout:
    """From what each rank has, folded."""
    holders = defaultdict(list)
    parts = {rank: found for rank, found in results.items() if found.buffers}
    for rank, found in parts.items():
        for buffer in found.buffers:
            holders[buffer].append(rank)
    if not parts:
        raise Error(f"{label} found no weights on any rank; pass a module or a mapping of tensors")
    ranks, axes = arrange(_coordinates(parts))
    tensors = _tensor_entries(holders)
    indices = {source: index for index, source in enumerate(tensors)}
    scratch = [found.scratch for found in parts.values() if found.scratch is not None]
    storages: dict[SharedStorage, int] = {}
    entries = [_buffer_entry(b, indices, storages) | {"ranks": held} for b, held in holders.items()]
    return Layout(
        {
            "format": FORMAT,
            "version": VERSION,
            "label": label,
            "ranks": ranks,
            "axes": [{"name": name, "size": size} for name, size in axes.items()],
            "tensors": list(tensors.values()),
            "storages": [{"bytes": s.nbytes, "per_layer": s.per_layer} for s in storages],
            "buffers": entries,
        }
        | ({"replay": {"scratch": max(scratch)}} if scratch else {})
    )
