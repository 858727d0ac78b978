"""What a tensor holds at one moment, in terms of where its elements came from."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from reshard.layouts._walks import Region, ScatteredError, Walk, follow

_clock = itertools.count()


class UnrecordableError(Exception):
    """Code has done something whose effect depends on values, or cannot be followed."""

    def __init__(self, what: str, values: Iterable["Value"] = ()) -> None:
        super().__init__(what)
        self.values = list(values)


@dataclass(frozen=True, slots=True)
class Given:
    """The origin of a contiguous tensor that arrives anew with each sync."""

    key: Any


@dataclass(frozen=True, slots=True)
class Filled:
    """One number everywhere, or None for memory that nothing has written."""

    number: Any

    @property
    def is_zero(self) -> bool:
        return self.number == 0 and not str(self.number).startswith("-")


UNWRITTEN = Filled(None)


@dataclass(eq=False)
class Constant:
    flat: torch.Tensor


@dataclass(eq=False)
class Held:
    """What an engine's memory held before the loader ran."""

    flat: torch.Tensor


@dataclass(eq=False)
class Call:
    """An operator, with `Value`s in place of tensors."""

    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Among `inputs`, those that it writes. They are its first results.
    written: list[int]
    # The dense region of each result, in a storage of its own.
    results: list[Region]
    result_bytes: int

    @property
    def inputs(self) -> list["Value"]:
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, Value)]


class Result(NamedTuple):
    call: Call
    number: int


class Write(NamedTuple):
    # From the written storage to the value's.
    link: Walk
    last: int
    value: "Value"


@dataclass(eq=False, slots=True)
class RecordedStorage:
    """Flat memory: what it began as, and each write since."""

    dtype: torch.dtype
    origin: Given | Filled | Constant | Held | Result = UNWRITTEN
    writes: list[Write] = field(default_factory=list)
    # When it was made or last written.
    time: int = field(default_factory=_clock.__next__)
    # The checkpoint name under which a loader got it.
    name: str = ""

    def read(self, region: Region) -> "Value":
        return Value(self, len(self.writes), region)

    def write(self, region: Region, value: "Value") -> None:
        source = value.region.expand(region.shape)
        if 0 not in region.shape:
            link = Walk.over(region, source)
            self.writes.append(Write(link, link.last(0), value))
            self.time = next(_clock)


@dataclass(frozen=True, slots=True)
class Value:
    """A region of a storage, after the first `age` of its writes."""

    storage: RecordedStorage
    age: int
    region: Region

    def at(self, region: Region) -> "Value":
        return Value(self.storage, self.age, region)


class Patch(NamedTuple):
    """Elements that were only moved and cast, from the origin of `storage`."""

    # From the target to the storage.
    walk: Walk
    storage: RecordedStorage
    # The types that they have passed through, the origin's first.
    dtypes: tuple[torch.dtype, ...]
    # Whether they are instead what an engine's storage holds once it is loaded.
    loaded: bool = False


def patches_of(
    value: Value, target: Region, stop_at: Callable[[RecordedStorage], bool] = lambda _: False
) -> list[Patch]:
    """Traces each element of `value`, put at `target`, back through all moves.

    It ends early at the loaded contents of the engine's storages that `stop_at` picks.
    """
    if 0 in target.shape:
        return []
    patches = []
    stack: list[tuple[Value, list[Walk], tuple[torch.dtype, ...]]]
    stack = [(value, [Walk.over(target, value.region)], ())]
    try:
        while stack:
            read, walks, dtypes = stack.pop()
            storage = read.storage
            if storage.dtype not in dtypes[:1]:
                dtypes = (storage.dtype, *dtypes)
            final = isinstance(storage.origin, Held) and read.age == len(storage.writes)
            loaded = final and stop_at(storage)
            if read.age and not loaded:
                found, walks = _last_writes(storage.writes[: read.age], walks)
                stack += [(written, reached, dtypes) for written, reached in found]
            patches += [Patch(walk, storage, dtypes, loaded) for walk in walks]
    except ScatteredError:
        raise UnrecordableError("scatters elements one by one", [value]) from None
    return patches


def _last_writes(
    writes: list[Write], walks: list[Walk]
) -> tuple[list[tuple[Value, list[Walk]]], list[Walk]]:
    """The value that each part of the walks last got, and the parts that never got one."""
    found = []
    pending = [(walk.starts[1], walk.last(1), walk) for walk in walks]
    for link, last, value in reversed(writes):
        first = link.starts[0]
        for entry in [entry for entry in pending if entry[0] <= last and entry[1] >= first]:
            reached, rest = follow(entry[2], link)
            if reached:
                found.append((value, reached))
                pending.remove(entry)
                pending += [(walk.starts[1], walk.last(1), walk) for walk in rest]
    return found, [walk for _, _, walk in pending]


def ancestors(
    values: Iterable[Value], descend: Callable[[RecordedStorage], bool] = lambda _: True
) -> Iterator[RecordedStorage]:
    """Every storage that may have given something to `values`."""
    pending, ages = list(values), dict[RecordedStorage, int]()
    while pending:
        value = pending.pop()
        storage, seen = value.storage, ages.get(value.storage)
        if seen is None:
            yield storage
        ages[storage] = max(value.age, seen or 0)
        if descend(storage):
            pending += [write.value for write in storage.writes[seen or 0 : value.age]]
            if seen is None and isinstance(storage.origin, Result):
                pending += storage.origin.call.inputs


def is_known(values: Iterable[Value]) -> bool:
    return not any(isinstance(storage.origin, Given) for storage in ancestors(values))


def is_one_cast(dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether going through all of `dtypes` gives what a cast from the first to the last does."""
    first, last = dtypes[0], dtypes[-1]
    if first.is_floating_point != last.is_floating_point:
        return False
    rest = list(itertools.dropwhile(lambda dtype: _holds(dtype, first), dtypes))
    return not rest or (rest[0] == last and all(_holds(dtype, last) for dtype in rest))


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether `wide` has every value of `narrow`."""
    if wide == narrow or wide.is_floating_point != narrow.is_floating_point:
        return wide == narrow
    if wide.is_floating_point:
        return wide.itemsize >= 4 and wide.itemsize > narrow.itemsize
    return wide.is_signed and wide.itemsize > narrow.itemsize
