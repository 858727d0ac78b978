"""Runs an engine's loader, and notes its writes instead of carrying them out."""

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import Error
from reshard._tensors import Side
from reshard.layouts._walks import Region
from reshard.layouts.recording import _moves
from reshard.layouts.recording._evaluate import Evaluator, read_held
from reshard.layouts.recording._modes import EXPORTS, READERS, SET_DATA, Interception, paused
from reshard.layouts.recording._sites import Site, Snapshot
from reshard.layouts.recording._unknown import Recorder, Unknown, constant
from reshard.layouts.recording._values import (
    Given,
    Held,
    Patch,
    RecordedStorage,
    UnrecordableError,
    Value,
    ancestors,
)

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], Any]
Checkpoint = Mapping[str, Value | torch.Tensor]

aten = torch.ops.aten
_FACTORIES = {aten.empty.memory_format: None, aten.zeros.default: 0, aten.ones.default: 1}
# From this many elements on, a temporary of the loader's gets no memory.
_LARGE = 1 << 16
# The ends of the ranges that made-up values come from, chosen to send a loader down each branch.
RANGES = ((0.5, 1.5), (-1e3, 1e3), (0.0, 0.0), (-1e-3, -1e-4), (1e3, 3e4))


class LoaderError(Exception):
    """The loader has raised, while it had the checkpoint tensor `name`, if that is known."""

    def __init__(self, name: str | None, cause: Exception) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.name = name


class Place(NamedTuple):
    """One of the engine's tensors, and the storage that stands for its memory."""

    site: Site
    tensor: torch.Tensor
    storage: RecordedStorage


def names_behind(
    values: Iterable[Value], descend: Callable[[RecordedStorage], bool] = lambda _: True
) -> set[str]:
    """The checkpoint tensors that may have given something to `values`."""
    return {storage.name for storage in ancestors(values, descend) if storage.name}


def _key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    return tensor.detach().as_strided((size,), (1,), 0)


class Watch(Recorder):
    """One or more calls of a loader, which leave the engine as it was.

    The checkpoint tensors named in `real` are fed with made-up values, from `RANGES[sample]`.
    """

    def __init__(self, engine: Side, real: Collection[str] = (), sample: int = 0) -> None:
        self._snapshot, self._real, self._sample = Snapshot(engine), real, sample
        self._storages: dict[int, RecordedStorage] = {}
        # Those whose contents are values. Any other real tensor is taken as it is.
        self._followed: dict[int, RecordedStorage] = {}
        # Those of the others that were read, and those whose tensor has been given other data.
        self._read_early: set[int] = set()
        self._rebound: set[RecordedStorage] = set()
        # Keeps a temporary's key from being used again.
        self._temporaries: list[torch.Tensor] = []
        self._exported: dict[RecordedStorage, torch.Tensor] = {}
        self._set: dict[tuple[torch.nn.Module, str], None] = {}
        self.places: list[Place] = []
        # Checkpoint tensors whose values the loader has looked at.
        self.needed: set[str] = set()
        # Whether it leaves a number behind that its next call could read.
        self.has_state = False
        # What the loader returns, if it names the parameters that it has loaded.
        self.reported: set[str] | None = None
        # Sites that need another tensor: a view of a weight, or a meta one that stands for a new
        # one. Each comes with what it had.
        self.filled: list[tuple[Site, torch.Tensor, torch.Tensor | None]] = []
        # Caches that the loader drops, and flags that it sets.
        self.dropped: list[Site] = []
        self.flags: list[tuple[Site, bool | None]] = []
        for site, tensor in sorted(self._snapshot.tensors, key=_parameters_first):
            if not isinstance(tensor, DTensor):
                self._add(site, tensor)
            elif site.is_registered:
                raise Error(f"{site.name} is a DTensor; use reshard.layout_of for its model")
        devices = [place.tensor.device for place in self.places if not place.tensor.is_meta]
        self.device = devices[0] if devices else torch.device("cpu")

    def _add(self, site: Site, tensor: torch.Tensor) -> Place:
        if (key := _key(tensor)) not in self._storages:
            self._storages[key] = RecordedStorage(tensor.dtype, Held(_flat(tensor)))
        if tensor.is_floating_point():
            self._followed[key] = self._storages[key]
        self.places.append(Place(site, tensor, self._storages[key]))
        return self.places[-1]

    def follow_writes_of(self, other: "Watch") -> None:
        """Takes as values all that the other has seen written."""
        written = (key for key, storage in other._storages.items() if storage.writes)
        self._followed |= {key: self._storages[key] for key in written if key in self._storages}

    def is_exported(self, storage: RecordedStorage) -> bool:
        """Whether code outside torch could have written it."""
        return storage in self._exported

    def run(self, load: Loader, calls: Iterable[Checkpoint]) -> "Watch":
        inference = any(place.tensor.is_inference() for place in self.places)
        try:
            for checkpoint in calls:
                with torch.inference_mode(inference), torch.no_grad():
                    self._call(load, checkpoint)
            assignments, self.dropped = self._snapshot.assignments(), self._snapshot.emptied()
            for module, name in self._set:
                if isinstance(value := vars(module).get(name, 0), bool | None):
                    self.flags.append((Site(name, module, (name,)), value))
        finally:
            self._snapshot.restore()
            written = [storage for storage in self._exported if self._put_back(storage)]
        if written and not self._real:
            raise UnrecordableError("writes from outside torch")
        values = [self.read(new) for _, _, new in assignments]
        sharers = Counter(place.storage for place in self.places)
        for (site, old, new), value in zip(assignments, values, strict=True):
            is_shared = old is not None and sharers[self._storages[_key(old)]] > 1
            self._assign(site, old, new, value, is_shared)
        return self

    def _put_back(self, storage: RecordedStorage) -> bool:
        assert isinstance(storage.origin, Held)
        flat, before = storage.origin.flat, self._exported[storage]
        if torch.equal(flat.cpu().view(torch.uint8), before.view(torch.uint8)):
            return False
        with torch.inference_mode():
            flat.copy_(before)
        return True

    def _export(self, storage: RecordedStorage) -> None:
        assert isinstance(storage.origin, Held)
        if storage not in self._exported and not storage.origin.flat.is_meta:
            with paused():
                self._exported[storage] = storage.origin.flat.to("cpu", copy=True)

    def _call(self, load: Loader, checkpoint: Checkpoint) -> None:
        current: str | None = None

        def feed() -> Iterator[tuple[str, torch.Tensor]]:
            nonlocal current
            for current, value in checkpoint.items():
                with paused():
                    tensor = self._tensor_for(current, value)
                yield current, tensor
            current = None

        interception = Interception(self)
        try:
            with interception.opened():
                returned = load(feed())
        except Error:
            raise
        except Exception as error:
            raise interception.failure or LoaderError(current, error) from error
        if interception.failure:
            raise interception.failure
        if isinstance(returned, set):
            self.reported = (self.reported or set()) | returned

    def _tensor_for(self, name: str, value: Value | torch.Tensor) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value
        if name in self._real:
            return Evaluator(self.device, fetch=self._made_up).tensor(value)
        own = _moves.copied(value, value.storage.dtype)
        own.storage.name = name
        return Unknown.of(own, self.device)

    def _made_up(self, patch: Patch) -> torch.Tensor:
        if not isinstance(patch.storage.origin, Given):
            return read_held(patch)
        region, (low, high) = patch.walk.region(1), RANGES[self._sample]
        seed = zlib.crc32(f"{patch.storage.origin.key} {region.offset}".encode())
        numbers = torch.empty(region.shape, dtype=torch.float32, device="cpu")
        return numbers.uniform_(low, high, generator=torch.Generator().manual_seed(seed))

    def _assign(
        self, site: Site, old: torch.Tensor | None, new: torch.Tensor, value: Value, is_shared: bool
    ) -> None:
        """An assignment counts as a write, since the engine's tensors must stay where they are."""
        if old is not None and _key(old) == _key(new) and Region.of(old) == Region.of(new):
            return
        if old is not None and old.shape == new.shape:
            if site.keeps_memory(old, new, is_shared):
                return self.write(old, value)
        elif not self._snapshot.has(site.owner) or (
            site.is_registered and old is not None and old.numel()
        ):
            raise Error(
                f"the loader makes {site.name} anew, with shape {list(new.shape)}; let the engine "
                "load a checkpoint first"
            )
        self.places = [place for place in self.places if place.site is not site]
        if not isinstance(value.storage.origin, Held):
            new = self._add(site, torch.empty(new.shape, dtype=new.dtype, device="meta")).tensor
            self.write(new, value)
        self.filled.append((site, new, old))

    # What a Recorder asks.

    def storage_of(self, tensor: torch.Tensor) -> RecordedStorage | None:
        if isinstance(tensor, Unknown):
            return tensor.memory
        return self._followed.get(_key(tensor)) if tensor.layout == torch.strided else None

    def read(self, tensor: torch.Tensor) -> Value:
        value = super().read(tensor)
        if value.storage in self._rebound and not self._real:
            # An older view would still have the old data, and this may be one.
            raise UnrecordableError("reads a tensor whose data it has replaced", [value])
        return value

    def storage_to_write(self, tensor: torch.Tensor) -> RecordedStorage:
        if (storage := self.storage_of(tensor)) is None:
            key, storage = _key(tensor), self._storages.get(_key(tensor))
            in_numpy = storage is None and not tensor.untyped_storage().resizable()
            if (in_numpy or key in self._read_early) and not self._real:
                raise UnrecordableError("writes memory that it reads by other ways")
            if storage is None:
                storage = constant(_flat(tensor)).storage
                self._temporaries.append(tensor)
            self._followed[key] = storage
        return storage

    def evaluate(self, value: Value, what: str) -> torch.Tensor:
        self.needed |= names_behind([value])
        return Evaluator(self.device, fetch=self._made_up).tensor(value)

    # What the modes pass on.

    def operator(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view:
            return self.record(func, args, kwargs)
        if func in _FACTORIES and not self._real and prod(args[0]) >= _LARGE:
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            if dtype.is_floating_point:
                return Unknown.of(_moves.filled(args[0], _FACTORIES[func], dtype), self.device)
        lists = (a if isinstance(a, list | tuple) else (a,) for a in (*args, *kwargs.values()))
        tensors = [item for items in lists for item in items if isinstance(item, torch.Tensor)]
        real = [t for t in tensors if not isinstance(t, Unknown) and t.layout == torch.strided]
        held = [(t, self._storages[_key(t)]) for t in real if _key(t) in self._storages]
        if self._real and any(t.element_size() != s.dtype.itemsize for t, s in held):
            for _, storage in held:  # Such writes cannot be noted, so they are made and undone.
                self._export(storage)
            return func(*args, **kwargs)
        is_write = func._schema.is_mutable and held
        for tensor, _ in held:
            if is_write and tensor is args[0]:
                self.storage_to_write(tensor)
            else:
                self._read_early.add(_key(tensor))
        if not is_write and all(self.storage_of(tensor) is None for tensor in tensors):
            return func(*args, **kwargs)
        if func.namespace == "c10d":
            raise Error(f"the loader sends weights between ranks by {func}; pass one that does not")
        return self.record(func, args, kwargs)

    def function(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor = args[0]
        storage = self.storage_of(tensor) or self._storages.get(_key(tensor))
        if func == SET_DATA:
            if storage is None and self.storage_of(args[1]) is None:
                return func(*args)
            if tensor.shape != args[1].shape:
                raise UnrecordableError("replaces a tensor's data", map(self.read, args))
            with paused():
                self.write(tensor, self.read(args[1]))
            return self._rebound.add(self.storage_to_write(tensor))
        if storage is None or (func is torch.Tensor.__repr__ and isinstance(tensor, Unknown)):
            return func(*args, **kwargs)
        if func in READERS:
            with paused():
                return func(self.real(tensor, func.__name__), *args[1:], **kwargs)
        if not isinstance(storage.origin, Held):
            raise UnrecordableError(f"takes a tensor's {func.__name__}", [self.read(tensor)])
        if func in EXPORTS:
            self.needed |= names_behind([self.read(tensor)])
        self._export(storage)
        return func(*args, **kwargs)

    def attribute(self, module: torch.nn.Module, name: str, value: Any) -> None:
        if self._snapshot.has(module):
            self._set[module, name] = None
            if isinstance(value, int | float):
                old = vars(module).get(name)
                self.has_state |= not isinstance(old, int | float) or old != value


def _parameters_first(entry: tuple[Site, torch.Tensor]) -> tuple[bool, bool, int]:
    """A write belongs to a parameter, and not to a view of it."""
    site, tensor = entry
    return not site.is_registered, site.is_buffer, -tensor.numel()
