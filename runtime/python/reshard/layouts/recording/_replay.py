"""Carries out, after a sync, all that a loader does beyond moving and casting."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import Error
from reshard._tensors import Side
from reshard.layouts._families import Buffer
from reshard.layouts._walks import Region, ScatteredError, Walk
from reshard.layouts.recording._evaluate import Evaluator, moved_parts, view_of
from reshard.layouts.recording._fallback import Loading, batched, bytes_of
from reshard.layouts.recording._sites import Site, Snapshot
from reshard.layouts.recording._targets import inputs_of, leaves, targets_of
from reshard.layouts.recording._values import Call, Given, Patch, RecordedStorage, Value
from reshard.layouts.recording._watch import Loader, Place, Watch

Inboxes = Mapping[str, torch.Tensor]

# An inbox that would need more pieces takes the elements in between as well.
_MOST_PIECES = 64
_ATTRIBUTE = "_reshard_replay"


class _Tensor(NamedTuple):
    """One of the engine's tensors as it was recorded. It is looked up anew for each use."""

    site: Site
    region: Region
    dtype: torch.dtype

    @classmethod
    def of(cls, place: Place) -> "_Tensor":
        return cls(place.site, Region.of(place.tensor), place.tensor.dtype)

    def get(self) -> torch.Tensor:
        now = self.site.get()
        if now is None or (Region.of(now)[1:], now.dtype) != (self.region[1:], self.dtype):
            raise Error(
                f"{self.site.name} has changed its shape, strides or type since the engine's "
                "loader was recorded; connect again",
                kind="binding",
            )
        return now.detach()


class _Inbox(NamedTuple):
    buffer: Buffer
    # Where in the buffer the patch's elements are.
    region: Region

    @property
    def size(self) -> int:
        return prod(self.buffer.shape) * int(getattr(torch, self.buffer.dtype).itemsize)


@dataclass
class _Batch:
    # Each step's patches come from one call, whose results are dropped after it.
    steps: list[list[tuple[_Tensor, Patch]]] = field(default_factory=list)
    checkpoint: dict[str, Value] = field(default_factory=dict)
    inboxes: dict[tuple[RecordedStorage, Region], _Inbox] = field(default_factory=dict)


def _inbox_for(patch: Patch) -> _Inbox:
    assert isinstance(patch.storage.origin, Given)
    whole, source = patch.storage.origin.key, patch.walk.region(1)
    moving = sorted((d for d, s in enumerate(source.strides) if s), key=source.strides.__getitem__)
    strides, size = [0] * len(source.shape), 1
    for dim in moving:
        strides[dim], size = size, size * source.shape[dim]
    region = Region(0, source.shape, tuple(strides))
    shape = tuple(n if stride else 1 for n, stride in zip(source.shape, strides, strict=True))
    try:
        walk = Walk.over(region._replace(shape=shape), source._replace(shape=shape))
        pieces = whole.pieces(walk, _MOST_PIECES)
    except ScatteredError:
        region, size = source._replace(offset=0), patch.walk.last(1) + 1 - source.offset
        span = Region.dense([size])
        pieces = whole.pieces(Walk.over(span, span._replace(offset=source.offset)))
    dtype = str(patch.storage.dtype).removeprefix("torch.")
    return _Inbox(Buffer(whole.name, 0, dtype, (size,), (), False, pieces=tuple(pieces)), region)


def _inboxes_for(patches: Iterable[Patch]) -> dict[tuple[RecordedStorage, Region], _Inbox]:
    given = (
        p for p in leaves(patches) if isinstance(p, Patch) and isinstance(p.storage.origin, Given)
    )
    return {(patch.storage, patch.walk.region(1)): _inbox_for(patch) for patch in given}


def _scratch_for(patches: Iterable[Patch]) -> int:
    """As if no temporary were freed before the last is made."""
    return sum(
        leaf.result_bytes + sum(map(bytes_of, leaf.inputs))
        if isinstance(leaf, Call)
        else leaf.walk.size * sum(dtype.itemsize for dtype in leaf.dtypes)
        for leaf in leaves(patches)
    )


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    a, b = (tensor.to(a.device).flatten().contiguous().view(torch.uint8) for tensor in (a, b))
    return torch.equal(a, b)


class Replay:
    """The computed writes, in batches that each need few checkpoint values at once."""

    def __init__(
        self,
        engine: Side,
        load: Loader,
        checkpoint: Mapping[str, Value],
        loading: Loading,
        writes: list[tuple[Place, Patch]],
    ) -> None:
        self._engine, self._load, self._device = engine, load, loading.watch.device
        self._filled = [entry for entry in loading.watch.filled if not entry[0].is_registered]
        # A call of the loader does these itself, and from the true values.
        self._dropped = [] if loading.calls else loading.watch.dropped
        self._flags = [] if loading.calls else loading.watch.flags
        self._inputs = functools.cache(inputs_of)
        self._holders: dict[RecordedStorage, list[_Tensor]] = defaultdict(list)
        read = {leaf.storage for leaf in leaves(p for _, p in writes) if isinstance(leaf, Patch)}
        for place in loading.watch.places:
            earlier = self._holders.get(place.storage)
            is_view = earlier and earlier[0].site.is_registered and not place.site.is_registered
            if place.storage in read and not is_view:
                self._holders[place.storage].append(_Tensor.of(place))
        self.scratch = 0
        self._batches = {0: _Batch()}
        self._add_steps(writes)
        for call in loading.calls:
            self._add_call({name: checkpoint[name] for name in call})
        for number, batch in self._batches.items():
            use = "loader" if batch.checkpoint else "replay"
            for index, (key, (buffer, region)) in enumerate(batch.inboxes.items()):
                buffer = buffer._replace(name=f"{buffer.name}#{index}", batch=number, use=use)
                batch.inboxes[key] = _Inbox(buffer, region)

    def __bool__(self) -> bool:
        writes = any(batch.steps or batch.checkpoint for batch in self._batches.values())
        return bool(self._filled or self._dropped or self._flags or writes)

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()  # A copy of the engine has not been recorded.

    def inboxes(self) -> list[Buffer]:
        return [i.buffer for batch in self._batches.values() for i in batch.inboxes.values()]

    def _add_steps(self, writes: list[tuple[Place, Patch]]) -> None:
        by_origin: dict[RecordedStorage, list[tuple[_Tensor, Patch]]] = defaultdict(list)
        # In the loader's order, so that a tensor is complete before another is derived from it.
        for place, patch in sorted(writes, key=lambda write: write[1].storage.time):
            by_origin[patch.storage].append((_Tensor.of(place), patch))
        steps = [(step, _inboxes_for(p for _, p in step)) for step in by_origin.values()]
        for group in batched(steps, lambda step: sum(inbox.size for inbox in step[1].values())):
            inboxes = {key: inbox for _, own in group for key, inbox in own.items()}
            number = len(self._batches) if inboxes else 0
            self._batches[number] = _Batch([step for step, _ in group], {}, inboxes)
        self.scratch = max((_scratch_for(p for _, p in step) for step, _ in steps), default=0)

    def _add_call(self, checkpoint: dict[str, Value]) -> None:
        patches = [patch for value in checkpoint.values() for patch in moved_parts(value)]
        # The loader may derive from what the steps write, so they come first.
        steps, self._batches[0].steps = self._batches[0].steps, []
        self._batches[len(self._batches)] = _Batch(steps, checkpoint, _inboxes_for(patches))
        # The tensors themselves, and as much again for the loader's temporaries.
        self.scratch = max(
            self.scratch, _scratch_for(patches) + sum(map(bytes_of, checkpoint.values()))
        )

    def replay(self, number: int, inboxes: Inboxes) -> None:
        with torch.inference_mode(False), torch.no_grad():
            for site, tensor in self._unfilled():
                site.set(
                    torch.empty_like(tensor, device=self._device) if tensor.is_meta else tensor
                )
        if number == 0:
            for site in self._dropped:
                site.drop()
            for site, value in self._flags:
                site.set(value)
        with torch.inference_mode():  # Which may write tensors of either kind.
            for _, target, elements in self._writes(number, inboxes):
                target.copy_(elements)
        if checkpoint := self._checkpoint(number, inboxes):
            load_in_place(self._engine, self._load, checkpoint)

    def rehearse(self, number: int, inboxes: Inboxes) -> list[str]:
        """The tensors that `replay` would change."""
        changed = [site.name for site, _ in self._unfilled()]
        # Steps cannot be tried while a tensor that they may read is yet to be made.
        for name, held, elements in [] if changed else self._writes(number, inboxes):
            if not _same_bits(held, elements):
                changed.append(name)
        if checkpoint := self._checkpoint(number, inboxes):
            watch = Watch(self._engine, checkpoint).run(self._load, [checkpoint])
            for target in targets_of(watch):
                tensor = target.place.tensor.detach()
                for patch in target.patches(from_engine=False):
                    elements = Evaluator(self._device).elements(patch)
                    if tensor.is_meta or not _same_bits(
                        view_of(tensor, patch.walk.region(0)), elements
                    ):
                        changed.append(target.name)
        return list(dict.fromkeys(changed))

    def _unfilled(self) -> list[tuple[Site, torch.Tensor]]:
        return [(s, new) for s, new, old in self._filled if s.get() is None or s.get() is old]

    def _writes(
        self, number: int, inboxes: Inboxes
    ) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        for step in self._batch(number, inboxes).steps:
            evaluator = self._evaluator(number, inboxes)
            for tensor, patch in step:
                target = view_of(tensor.get(), patch.walk.region(0))
                yield tensor.site.name, target, evaluator.elements(patch)

    def _checkpoint(self, number: int, inboxes: Inboxes) -> dict[str, torch.Tensor]:
        values = self._batches[number].checkpoint
        return {name: self._evaluator(number, inboxes).tensor(v) for name, v in values.items()}

    def _batch(self, number: int, inboxes: Inboxes) -> _Batch:
        batch = self._batches.get(number)
        if batch is None or inboxes.keys() != {i.buffer.name for i in batch.inboxes.values()}:
            raise Error(
                "the plan was compiled from another recording of this engine; compile it from "
                "the latest",
                kind="binding",
            )
        return batch

    def _evaluator(self, number: int, inboxes: Inboxes) -> Evaluator:
        def fetch(patch: Patch) -> torch.Tensor:
            region = patch.walk.region(1)
            if isinstance(patch.storage.origin, Given):
                buffer, within = self._batches[number].inboxes[patch.storage, region]
                return view_of(inboxes[buffer.name], within)
            holders = self._holders[patch.storage]
            before = [holder for holder in holders if holder.region.offset <= region.offset]
            holder = max(before or holders, key=lambda holder: holder.region.offset)
            return view_of(
                holder.get(), region._replace(offset=region.offset - holder.region.offset)
            )

        return Evaluator(self._device, self._inputs, fetch)


def attach(replay: Replay | None, tensors: Iterable[torch.Tensor]) -> None:
    """Leaves the replay with the engine, for whichever executor binds its tensors."""
    for index, tensor in enumerate(tensors):
        vars(tensor).pop(_ATTRIBUTE, None)
        if replay is not None and not index:
            vars(tensor)[_ATTRIBUTE] = replay


def replay_of(tensors: Iterable[torch.Tensor]) -> Replay | None:
    attached = (vars(tensor).get(_ATTRIBUTE) for tensor in tensors)
    return next((replay for replay in attached if isinstance(replay, Replay)), None)


def load_in_place(engine: Side, load: Loader, checkpoint: Mapping[str, torch.Tensor]) -> None:
    """Calls the loader. Where it replaces a tensor, the new values go into the old memory."""
    snapshot = Snapshot(engine)
    memories = [
        (tensor, tensor.detach()) for _, tensor in snapshot.tensors if type(tensor) is not DTensor
    ]
    inference = any(tensor.is_inference() for tensor, _ in memories)
    with torch.inference_mode(inference), torch.no_grad():
        try:
            load(iter(checkpoint.items()))
        finally:
            for tensor, memory in memories:
                if tensor.data_ptr() != memory.data_ptr() and tensor.shape == memory.shape:
                    tensor.data = memory.copy_(tensor)
            sharers = Counter(tensor.untyped_storage()._cdata for _, tensor in memories)
            for site, old, new in snapshot.assignments():
                if old is None or old.shape != new.shape:
                    continue
                if site.keeps_memory(old, new, sharers[old.untyped_storage()._cdata] > 1):
                    site.set(old.copy_(new))
