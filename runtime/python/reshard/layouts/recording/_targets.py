"""What a watched loader has left in each of the engine's tensors."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves

from reshard.layouts._walks import Region, ScatteredError, Walk, follow
from reshard.layouts.recording._values import (
    UNWRITTEN,
    Call,
    Constant,
    Held,
    Patch,
    RecordedStorage,
    Result,
    UnrecordableError,
    Value,
    patches_of,
)
from reshard.layouts.recording._watch import Place, Watch, names_behind


@dataclass
class Target:
    place: Place
    # The tensor's elements that no earlier target has, from its first element to its storage.
    own: list[Walk]

    @property
    def name(self) -> str:
        return self.place.site.name

    @property
    def value(self) -> Value:
        return self.place.storage.read(Region.of(self.place.tensor))

    def patches(self, from_engine: bool) -> list[Patch]:
        """What was written. `from_engine` reads other engine tensors, and not their sources."""
        return [patch for patch in self._parts(from_engine) if not self._is_kept(patch)]

    def kept(self) -> list[Walk]:
        return [patch.walk for patch in self._parts(from_engine=True) if self._is_kept(patch)]

    def _parts(self, from_engine: bool) -> Iterator[Patch]:
        storage = self.place.storage

        def stop_at(other: RecordedStorage) -> bool:
            return other is not storage and (from_engine or not other.writes)

        for walk in self.own:
            yield from patches_of(storage.read(walk.region(1)), walk.region(0), stop_at)

    def _is_kept(self, patch: Patch) -> bool:
        if patch.storage.origin == UNWRITTEN:
            return True
        (target, source), loops = patch.walk
        in_place = source - target == self.place.tensor.storage_offset()
        unmoved = in_place and all(a == b for _, (a, b) in loops)
        return patch.storage is self.place.storage and len(patch.dtypes) == 1 and unmoved

    def sources(self) -> set[str]:
        """The checkpoint tensors that it is made from, other than by way of the engine's."""
        own = self.place.storage
        return names_behind([self.value], lambda s: s is own or not isinstance(s.origin, Held))


def targets_of(watch: Watch) -> list[Target]:
    """Each element of the engine belongs to the first tensor that has it."""
    claimed: dict[RecordedStorage, list[Walk]] = defaultdict(list)
    targets = []
    for place in watch.places:
        region = Region.of(place.tensor)
        if not place.storage.writes or 0 in region.shape:
            targets.append(Target(place, []))
            continue
        target = Target(place, [Walk.over(region._replace(offset=0), region)])
        if place.tensor.dtype != place.storage.dtype:
            if not place.site.is_registered:
                continue
            raise UnrecordableError(f"shares {target.name} between types", [target.value])
        try:
            for link in claimed[place.storage]:
                target.own = [rest for walk in target.own for rest in follow(walk, link)[1]]
        except ScatteredError:
            raise UnrecordableError(f"interleaves {target.name}", [target.value]) from None
        if target.own:
            claimed[place.storage].append(Walk.over(region, region))
        targets.append(target)
    return targets


def inputs_of(value: Value) -> list[Patch]:
    """A value's patches, for which the engine's loaded tensors are as good as their sources."""
    return patches_of(value, Region.dense(value.region.shape), lambda _: True)


def leaves(patches: Iterable[Patch]) -> Iterator[Patch | Call]:
    """The patches, and once each call behind them, with the patches that it reads."""
    pending, seen = list(patches), set()
    while pending:
        yield (patch := pending.pop())
        origin = patch.storage.origin
        if isinstance(origin, Result) and origin.call not in seen:
            seen.add(origin.call)
            yield origin.call
            pending += [part for value in origin.call.inputs for part in inputs_of(value)]


def fingerprints(watch: Watch) -> dict[str, Hashable]:
    """For each written tensor, something that is equal in two watches if they wrote the same."""
    names = {place.storage: place.site.name for place in reversed(watch.places)}

    def of_patches(patches: list[Patch]) -> Hashable:
        return frozenset((p.walk, p.dtypes, p.loaded, of_storage(p.storage)) for p in patches)

    @functools.cache
    def of_storage(storage: RecordedStorage) -> Hashable:
        match storage.origin:
            case Held():
                return names[storage]
            case Constant(flat):
                data = b"" if flat.is_meta else flat.view(torch.uint8).numpy().data
                return hashlib.sha1(data).digest()
            case Result(call, number):
                arguments = tree_leaves((call.args, call.kwargs))
                return (call.func, number, *map(of_argument, arguments))
        return repr(storage.origin)

    def of_argument(argument: object) -> Hashable:
        return of_patches(inputs_of(argument)) if isinstance(argument, Value) else repr(argument)

    prints = {}
    for target in targets_of(watch):
        patches = target.patches(from_engine=True)
        if patches or watch.is_exported(target.place.storage):
            prints[target.name] = of_patches(patches)
    return prints
