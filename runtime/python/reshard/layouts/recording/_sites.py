"""The places in an engine that hold tensors, and what a loader does to those places."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from reshard._tensors import Side, chunks_of

_REGISTRIES = ("_parameters", "_buffers")
_MACHINERY = set(vars(torch.nn.Module())) - {*_REGISTRIES, "_modules"}
# How far below a module its containers and helper objects are followed.
_DEPTH = 3
# Objects of these packages are no state of an engine's, and other threads may be changing them.
_FOREIGN = {"concurrent", "logging", "multiprocessing", "queue", "reshard", "threading", "unittest"}


def _contents(holder: Any) -> Any:
    return holder if isinstance(holder, Mapping | list | tuple | set) else vars(holder)


class Site(NamedTuple):
    """A parameter, a buffer, an attribute, or an entry of a container, found anew for each use."""

    name: str
    # A module or a mapping, and the attributes or keys that lead from it to the site.
    owner: Any
    path: tuple[Any, ...]

    @property
    def key(self) -> Any:
        return self.path[-1]

    @property
    def holder(self) -> Any:
        holder = self.owner
        for key in self.path[:-1]:
            holder = _contents(holder)[key]
        return holder

    @property
    def container(self) -> Any:
        return _contents(self.holder)

    @property
    def is_buffer(self) -> bool:
        return self.path[:-1] == ("_buffers",)

    @property
    def is_registered(self) -> bool:
        """Whether an executor binds it."""
        if isinstance(self.owner, Mapping):
            return len(self.path) == 1
        return len(self.path) == 2 and self.path[0] in _REGISTRIES

    def keeps_memory(self, old: torch.Tensor, new: torch.Tensor, is_shared: bool) -> bool:
        """Whether `new`, which has `old`'s shape and takes its place, is copied into `old`."""
        return self.is_registered or (old.dtype == new.dtype and not is_shared)

    def get(self) -> torch.Tensor | None:
        try:
            value = self.container[self.key]
        except (LookupError, TypeError):
            return None
        return value if isinstance(value, torch.Tensor) else None

    def set(self, value: Any) -> None:
        """Makes the containers on the way, where there are none."""
        _put(self.owner, self.path, value)

    def drop(self) -> None:
        """A module's attribute becomes None, and a container loses its entries."""
        if len(self.path) == 1:
            return self.set(None)
        with contextlib.suppress(LookupError, TypeError, AttributeError):  # It is gone already.
            if isinstance(holder := self.holder, dict | list):
                holder.clear()
            else:
                self.set(None)


def _put(holder: Any, path: tuple[Any, ...], value: Any) -> Any:
    key, *rest = path
    if holder is None:
        holder = [] if isinstance(key, int) else {}
    if isinstance(holder, tuple):
        return tuple(_put(list(holder), path, value))
    contents = _contents(holder)
    if isinstance(contents, list):
        contents += [None] * (key + 1 - len(contents))
    old = contents[key] if isinstance(contents, list) else contents.get(key)
    contents[key] = _put(old, tuple(rest), value) if rest else value
    return holder


def _is_holder(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return True
    if isinstance(value, torch.nn.Module | type | FunctionType | ModuleType):
        return False
    is_foreign = type(value).__module__.partition(".")[0] in _FOREIGN
    return not is_foreign and isinstance(getattr(value, "__dict__", None), dict)


def _entries(contents: Any) -> list[tuple[Any, Any]]:
    return list(contents.items() if isinstance(contents, Mapping) else enumerate(contents))


def _holders(engine: Side) -> Iterator[tuple[Site, Any, list[tuple[Any, Any]]]]:
    """Each container once, with the way to it and its entries."""
    seen: set[int] = set()
    for chunk in chunks_of(engine):
        owners = chunk.named_modules() if isinstance(chunk, torch.nn.Module) else [("", chunk)]
        pending = [(Site(name, owner, ()), owner) for name, owner in owners]
        for site, holder in pending:
            entries = _entries(_contents(holder))
            yield site, _contents(holder), entries
            for key, value in entries if len(site.path) < _DEPTH else ():
                is_machinery = not site.path and key in _MACHINERY
                if not is_machinery and id(value) not in seen and _is_holder(value):
                    seen.add(id(value))
                    pending.append((_below(site, key), value))


def _below(site: Site, key: Any) -> Site:
    name = site.name if not site.path and key in _REGISTRIES else f"{site.name}.{key}".lstrip(".")
    return Site(name, site.owner, (*site.path, key))


class Snapshot:
    """An engine's attributes before a call of its loader. It copies no tensor."""

    def __init__(self, engine: Side) -> None:
        self._engine = engine
        self._holders = list(_holders(engine))
        self.tensors = list(_tensors(self._holders))
        self._owners = {id(site.owner) for site, *_ in self._holders}

    def has(self, module: Any) -> bool:
        return id(module) in self._owners

    def assignments(self) -> list[tuple[Site, torch.Tensor | None, torch.Tensor]]:
        """Each site that has another tensor now, with the old one, if any, and the new."""
        by_place = {(id(site.owner), site.path): (site, t) for site, t in self.tensors}
        by_name = {site.name: (site, t) for site, t in self.tensors}
        unmoved = {(site.name, id(tensor)) for site, tensor in self.tensors}
        changed = []
        for site, new in _tensors(_holders(self._engine)):
            # A module that was replaced as a whole is known only by its name.
            known = by_place if self.has(site.owner) else by_name
            place: Any = (id(site.owner), site.path) if self.has(site.owner) else site.name
            site, old = known.get(place, (site, None))
            if old is not new and (site.name, id(new)) not in unmoved:
                changed.append((site, old, new))
        return changed

    def emptied(self) -> list[Site]:
        """The plain attributes and entries that had a tensor, and have none now."""
        return [s for s, _ in self.tensors if not s.is_registered and s.get() is None]

    def restore(self) -> None:
        for _, container, entries in self._holders:
            if not isinstance(container, dict | list | set):
                continue
            before, now = ([value for _, value in each] for each in (entries, _entries(container)))
            if len(before) != len(now) or not all(map(operator.is_, before, now)):
                container.clear()
                if isinstance(container, dict):
                    container.update(entries)
                else:
                    (container.extend if isinstance(container, list) else container.update)(before)


def _tensors(holders: Any) -> Iterator[tuple[Site, torch.Tensor]]:
    for site, container, entries in holders:
        for key, value in () if isinstance(container, set) else entries:
            if isinstance(value, torch.Tensor) and value.layout == torch.strided:
                yield _below(site, key), value


@contextlib.contextmanager
def undone_on_failure(engine: Side) -> Iterator[None]:
    """Takes back the parameters and buffers that recording has added."""
    modules = [m for c in chunks_of(engine) if isinstance(c, torch.nn.Module) for m in c.modules()]
    registries = [(r, dict(r)) for m in modules for r in (m._parameters, m._buffers)]
    try:
        yield
    except BaseException:
        for registry, before in registries:
            registry.clear()
            registry.update(before)  # type: ignore[arg-type]
        raise
