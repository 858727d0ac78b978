"""Finds the checkpoint tensors that only the engine's own loader can take, and how to batch them.

A loader that looks at values can carry what it saw into any other write. So it is watched again,
with made-up values from several ranges in those tensors, and all that differs is left to it too.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import TypeVar

from reshard._errors import Error
from reshard._tensors import Side
from reshard.layouts._families import fold
from reshard.layouts.recording._evaluate import moved_parts
from reshard.layouts.recording._targets import Target, fingerprints, leaves, targets_of
from reshard.layouts.recording._values import Given, Held, Patch, UnrecordableError, Value
from reshard.layouts.recording._watch import RANGES, Loader, LoaderError, Watch, names_behind

T = TypeVar("T")

# Small batches are joined, up to a 64th of the whole or this many bytes.
_SMALL = 1 << 20


@dataclass
class Loading:
    watch: Watch
    # Each of the engine's tensors, with what the loader wrote to it unless it is in `by_loader`.
    targets: list[tuple[Target, list[Patch]]]
    # The checkpoint tensors of each call of the loader, and the engine's that those calls write.
    calls: list[list[str]] = field(default_factory=list)
    by_loader: set[str] = field(default_factory=set)


def bytes_of(value: Value) -> int:
    return prod(value.region.shape) * value.storage.dtype.itemsize


def batched(items: list[T], size: Callable[[T], int]) -> list[list[T]]:
    sizes = list(map(size, items))
    limit = max(*sizes, sum(sizes) // 64, _SMALL, 0)
    batches: list[list[T]] = []
    room = -1
    for item, needed in zip(items, sizes, strict=True):
        if needed > room:
            batches.append([])
            room = limit
        batches[-1].append(item)
        room -= needed
    return batches


class _MoreNeededError(Exception):
    def __init__(self, names: set[str]) -> None:
        self.names = names


class Search:
    def __init__(self, engine: Side, load: Loader, checkpoint: Mapping[str, Value]) -> None:
        self._engine, self._load, self._checkpoint = engine, load, checkpoint
        self._real: set[str] = set()
        # The ranges of made-up values that the loader has not rejected.
        self._samples = list(range(len(RANGES)))
        self._looks = False
        # The trainer's tensors that were seen to reach the engine.
        self._landed: set[Given] = set()

    def run(self) -> Loading:
        while True:
            try:
                return self._attempt()
            except _MoreNeededError as more:
                names = more.names - self._real
            except UnrecordableError as error:
                names = self._and_their_like(names_behind(error.values) - self._real)
            if len(self._real) == len(self._checkpoint):
                return self._all_in_one_call()
            self._real |= names or self._neighbours()

    def _attempt(self) -> Loading:
        watch = self._watch_whole()
        targets = targets_of(watch)
        if watch.needed - self._real:
            with contextlib.suppress(UnrecordableError):
                self._landed |= _origins(p for t in targets for p in t.patches(from_engine=True))
            raise _MoreNeededError(watch.needed)
        if watch.has_state:
            once = fingerprints(watch)
            twice = (
                self._fingerprints(watch, [list(self._checkpoint)] * 2, self._samples[0]) or once
            )
            changed = [t for t in targets if once.get(t.name) != twice.get(t.name)]
            self._need({name for target in changed for name in target.sources()})
        calls, by_loader = self._split(watch, targets) if self._real else ([], set())
        written = [(t, [] if t.name in by_loader else _recordable(t)) for t in targets]
        return Loading(watch, written, calls, by_loader)

    def _watch_whole(self) -> Watch:
        watch = Watch(self._engine, self._real, self._samples[0])
        try:
            return watch.run(self._load, [self._checkpoint])
        except LoaderError as error:
            # It may have failed for want of values, or else it will fail again with them.
            suspect = {error.name} - self._real if error.name else set()
            self._looks |= bool(watch.needed)
            if names := watch.needed - self._real or self._and_their_like(suspect):
                raise _MoreNeededError(names) from None
            if self._looks and len(self._samples) > 1:
                del self._samples[0]
                return self._watch_whole()
            where = ""
            if error.name:
                where = f" on {error.name} {list(self._checkpoint[error.name].region.shape)}"
            where += ", which had made-up values" * self._looks
            raise Error(f"the loader failed{where}: {error}") from error.__cause__

    def _need(self, names: set[str]) -> None:
        if names - self._real:
            raise _MoreNeededError(names)

    def _split(self, watch: Watch, targets: list[Target]) -> tuple[list[list[str]], set[str]]:
        first, everything = self._samples[0], list(self._checkpoint)
        tried = {s: self._fingerprints(watch, [everything], s) for s in self._samples[1:]}
        wholes = {first: fingerprints(watch)} | {s: p for s, p in tried.items() if p is not None}
        names = [name for name in everything if name in self._real]
        alone = self._fingerprints(watch, [names], first)
        if alone is None:
            raise _MoreNeededError(set())
        written = {name for prints in wholes.values() for name in prints}
        by_loader = {n for n in written if len({prints.get(n) for prints in wholes.values()}) > 1}
        # With a single range that passes, nothing shows what depends on the values.
        by_loader |= alone.keys() if len(wholes) > 1 else written
        self._need({name for t in targets if t.name in by_loader for name in t.sources()})

        def gives_the_same(calls: list[list[str]]) -> bool:
            return all(
                self._fingerprints(watch, calls, sample)
                == {name: prints[name] for name in by_loader if name in prints}
                for sample, prints in wholes.items()
            )

        if not gives_the_same([names]):
            raise _MoreNeededError(set())
        # One that is only looked at must not pass for sent.
        unseen = [n for n in names if not self._landed & _origins(moved_parts(self._checkpoint[n]))]
        for family in dict.fromkeys(fold(name)[0] for name in unseen):
            rest = [name for name in names if name not in unseen or fold(name)[0] != family]
            names = rest if gives_the_same([rest]) else names
        for depth in range(max((name.count(".") for name in names), default=0) + 1):
            groups = _grouped(names, depth)
            batches = batched(groups, lambda g: sum(bytes_of(self._checkpoint[n]) for n in g))
            calls = [[name for group in batch for name in group] for batch in batches]
            if len(calls) > 1 and gives_the_same(calls):
                return calls, by_loader
        return [names] if names else [], by_loader

    def _fingerprints(
        self, first: Watch, calls: list[list[str]], sample: int
    ) -> dict[str, Hashable] | None:
        watch = Watch(self._engine, self._real, sample)
        watch.follow_writes_of(first)
        try:
            watch.run(self._load, ({n: self._checkpoint[n] for n in call} for call in calls))
        except LoaderError:
            return None
        self._need(watch.needed)
        return fingerprints(watch)

    def _and_their_like(self, names: set[str]) -> set[str]:
        """Adds the same tensor of later layers, each of which would cost another attempt."""
        families, like = set(), set()
        for name in self._checkpoint if names else ():
            family = fold(name)[0]
            if name in names:
                families.add(family)
            if family in families:
                like.add(name)
        return like

    def _neighbours(self) -> set[str]:
        """The other tensors of the smallest modules that have any."""
        for depth in range(1, max((name.count(".") for name in self._real), default=0) + 1):
            modules = {_module(name, depth) for name in self._real}
            near = (n for n in self._checkpoint if n.startswith(tuple(modules)))
            if names := set(near) - self._real:
                return names
        return set(self._checkpoint)

    def _all_in_one_call(self) -> Loading:
        watch = Watch(self._engine)
        targets = targets_of(watch)
        names = {t.name for t in targets if t.place.site.is_registered}
        return Loading(watch, [(t, []) for t in targets], [list(self._checkpoint)], names)


def _origins(patches: Iterable[Patch]) -> set[Given]:
    origins = (leaf.storage.origin for leaf in leaves(patches) if isinstance(leaf, Patch))
    return {origin for origin in origins if isinstance(origin, Given)}


def _module(name: str, depth: int) -> str:
    return "".join(f"{part}." for part in name.split(".")[:-depth]) if depth else name


def _grouped(names: Iterable[str], depth: int) -> list[list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(_module(name, depth), []).append(name)
    return list(groups.values())


def _recordable(target: Target) -> list[Patch]:
    patches = target.patches(from_engine=not target.place.site.is_registered)
    for leaf in leaves(patches):
        if isinstance(leaf, Patch) and isinstance(leaf.storage.origin, Held) and not leaf.loaded:
            raise UnrecordableError(f"reads the old values of {target.name}", [target.value])
    return patches
