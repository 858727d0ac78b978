"""From an engine's loader to its buffers and pieces, and to a replay of the rest."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch

from reshard._errors import Error
from reshard._native import _C
from reshard._tensors import Side, Tensors
from reshard.layouts._families import Buffer, Found, Piece, Span, local_buffers
from reshard.layouts._walks import Region, ScatteredError, Walk, follow, unroll
from reshard.layouts.recording._evaluate import view_of
from reshard.layouts.recording._fallback import Loading, Search
from reshard.layouts.recording._quantized import quantized, refuse_four_bit
from reshard.layouts.recording._replay import Replay
from reshard.layouts.recording._targets import Target, leaves
from reshard.layouts.recording._values import (
    Filled,
    Given,
    Patch,
    RecordedStorage,
    Value,
    is_one_cast,
    patches_of,
)
from reshard.layouts.recording._watch import Loader, Place
from reshard.trainers._boxes import joined


@dataclass
class Recording:
    buffers: list[Buffer]
    replay: Replay
    # The parameters of which the loader writes nothing, though it does not report them as loaded.
    unloaded: list[str]
    # Whether it reports at all.
    reports: bool
    # Those of which it leaves a part alone that does not look like padding.
    partly_loaded: list[str]
    # For each tensor that the loader writes in part, the rest.
    gaps: dict[str, list[Region]]

    def found(self) -> Found:
        return Found(self.buffers, scratch=self.replay.scratch if self.replay else None)


def record(
    engine: Side, load: Loader, checkpoint: Mapping[str, Value], most_pieces: int
) -> Recording:
    """A move that takes more than `most_pieces` is replayed."""
    try:
        loading = Search(engine, load, checkpoint).run()
    except Error:
        refuse_four_bit(engine)
        raise
    if (encoded := quantized(engine, checkpoint, loading)) is not None:
        del loading
        checkpoint, loading = encoded, Search(engine, load, encoded).run()
    _check_overwritten(loading)
    stand_ins = _register_new_tensors(loading)
    bound = {_memory(tensor): (b, p) for b, tensor, p in local_buffers(Tensors(engine))}
    buffers, unloaded, partly_loaded = [], [], []
    gaps: dict[str, list[Region]] = {}
    writes: list[tuple[Place, Patch]] = []
    for target, patches in loading.targets:
        tensor = stand_ins.get(id(target.place.tensor), target.place.tensor)
        buffer, is_parameter = bound.pop(_memory(tensor), (None, False))
        by_loader = target.name in loading.by_loader
        is_weight = is_parameter and _C.classify_name(target.name) == _C.NameKind.WEIGHT
        if buffer is not None and (patches or by_loader or is_weight):
            buffer, patches = _describe(buffer, target, patches, by_loader, most_pieces)
            buffers.append(buffer)
            is_optional = _is_optional(buffer)
            if buffer.kept == tensor.numel() > 0 and not (patches or by_loader or is_optional):
                names = {target.name, buffer.name, *buffer.aliases}
                unloaded += [] if names & (loading.watch.reported or set()) else [buffer.name]
            elif buffer.kept and not buffer.use:
                rest = gaps[buffer.name] = [walk.region(0) for walk in target.kept()]
                partly_loaded += [] if _is_uniform(target.place.tensor, rest) else [buffer.name]
        writes += [(target.place, patch) for patch in patches]
    replay = Replay(engine, load, checkpoint, loading, writes)
    reports = loading.watch.reported is not None
    return Recording(buffers + replay.inboxes(), replay, unloaded, reports, partly_loaded, gaps)


def _is_optional(buffer: Buffer) -> bool:
    """Checkpoints may leave out how activations and the KV cache are quantised."""
    if re.search(r"\.attn\.[qkv]_(scale|zero_point)$", buffer.name):  # Maybe one for each head.
        return True
    return prod(buffer.shape) == 1 and buffer.name.endswith("_scale")


def _memory(tensor: torch.Tensor) -> tuple[int, Region]:
    return tensor.untyped_storage()._cdata, Region.of(tensor)


def _is_uniform(tensor: torch.Tensor, regions: list[Region]) -> bool:
    if tensor.is_meta or not tensor.untyped_storage().nbytes():
        return True
    parts = [view_of(tensor.detach(), region).float() for region in regions]
    ends = [end.nan_to_num().item() for part in parts for end in part.aminmax()]
    return len(set(ends)) < 2


def _register_new_tensors(loading: Loading) -> dict[int, torch.Tensor]:
    """Makes the parameters and buffers that only the loader would, since binding needs them."""
    made = {}
    for site, tensor, _ in loading.watch.filled:
        if site.is_registered:
            real = (
                torch.zeros_like(tensor, device=loading.watch.device) if tensor.is_meta else tensor
            )
            if site.path[0] == "_parameters":
                real = torch.nn.Parameter(real, requires_grad=False)
            site.set(real)
            made[id(tensor)] = real
    return made


def _describe(
    buffer: Buffer, target: Target, patches: list[Patch], by_loader: bool, most: int
) -> tuple[Buffer, list[Patch]]:
    """The buffer with its pieces, and the patches that are left to replay."""
    tensor = target.place.tensor
    pieces: list[Piece] = []
    zeros: list[Span] = []
    replayed, kept = [], tensor.numel()
    for patch in patches:
        origin = patch.storage.origin
        try:
            if isinstance(origin, Given) and _is_moved(patch):
                whole = origin.key
                pieces += [p for w in _as_contiguous(patch, tensor) for p in whole.pieces(w, most)]
                kept -= patch.walk.size
                continue
            if isinstance(origin, Filled) and origin.is_zero:
                zeros += [s for w in _as_contiguous(patch, tensor) for s in _spans(w, most)]
                kept -= patch.walk.size
                continue
        except ScatteredError:
            pass
        replayed.append(patch)
    # Only a tensor that is rewritten whole can do without its old values.
    rewritten = target.patches(from_engine=True) if by_loader else replayed
    use = "loader" if by_loader else "replay"
    if not rewritten or sum(patch.walk.size for patch in rewritten) < kept:
        use = ""
    described = buffer._replace(
        pieces=tuple(pieces), zeros=tuple(joined(sorted(zeros))), kept=kept, use=use
    )
    return described, replayed


def _is_moved(patch: Patch) -> bool:
    first, last = patch.dtypes[0], patch.dtypes[-1]
    narrow = first.is_floating_point and 1 in (first.itemsize, last.itemsize)
    return is_one_cast(patch.dtypes) and (first == last or not narrow)


def _as_contiguous(patch: Patch, tensor: torch.Tensor) -> list[Walk]:
    """A layout counts a tensor's elements as if it were contiguous."""
    if tensor.is_contiguous():
        return [patch.walk]
    link = Walk.over(Region.of(tensor)._replace(offset=0), Region.dense(tensor.shape))
    return [walk.tracks(1, 0) for walk in follow(patch.walk.tracks(1, 0), link)[0]]


def _spans(walk: Walk, most: int) -> list[Span]:
    walk = walk.tracks(0, 0)
    outer = [index for index, (_, strides) in enumerate(walk.loops) if strides[0] != 1]
    length = walk.loops[-1][0] if len(outer) < len(walk.loops) else 1
    if walk.size // length > most:
        raise ScatteredError
    return [(part.starts[0], part.starts[0] + length) for part in unroll(walk, outer)]


def _check_overwritten(loading: Loading) -> None:
    """Refuses a checkpoint tensor that is loaded, and then wholly lost under another."""
    covered: dict[RecordedStorage, int] = defaultdict(int)
    for target, patches in loading.targets:
        covered[target.place.storage] += sum(patch.walk.size for patch in patches)
    survivors = None
    for target, patches in loading.targets:
        storage = target.place.storage
        if not patches or sum(write.link.size for write in storage.writes) <= covered[storage]:
            continue
        if survivors is None:
            written = leaves(patch for _, own in loading.targets for patch in own)
            survivors = {leaf.storage.origin for leaf in written if isinstance(leaf, Patch)}
        for link, _, value in storage.writes:
            for patch in patches_of(value.at(link.region(1)), link.region(0)):
                origin = patch.storage.origin
                if isinstance(origin, Given) and origin not in survivors:
                    raise Error(
                        f"the loader writes both {origin.key} and another tensor to the same part "
                        f"of {target.name}; tie them in the trainer too, or leave one out"
                    )
