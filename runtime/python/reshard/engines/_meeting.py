"""From a trainer and its servers to a plan that all of them have."""

import functools
import json
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from reshard._compile import compile
from reshard._errors import Error
from reshard._exchange import exchange
from reshard._executor import DEFAULT_TIMEOUT
from reshard._plan import Plan
from reshard._tensors import Side
from reshard.engines import _store
from reshard.engines._faults import Fault, at_fault, merged
from reshard.engines._find import open_server
from reshard.engines._fleet import Calls, Fleet
from reshard.engines._placement import (
    Place,
    Seat,
    check_model,
    default_options,
    device_of,
    places_of,
)
from reshard.engines._server import InFlight, Server
from reshard.engines._worker import Facts
from reshard.layouts._checkpoints import checkpoints_of
from reshard.layouts._conversions import conversions_for
from reshard.layouts._families import layout_from
from reshard.layouts._layout import Conversion, Layout
from reshard.layouts._layout_of import layout_of
from reshard.layouts._transit import decode_found, encode_checkpoints
from reshard.trainers._factors import FactorsOf, as_adapter_file, has_factors
from reshard.trainers._reading import matcher

T = TypeVar("T")


class Settings(NamedTuple):
    """The options of `connect`, by what they are for."""

    layout: dict[str, Any]
    compiler: dict[str, Any]
    executor: dict[str, Any]
    group: dist.ProcessGroup | None
    exclude: list[str]
    timeout: float
    in_flight: InFlight
    api_key: str | None
    adapter: str | bool | None
    store_host: str | None


class ServerError(Exception):
    """An error that lies with `servers`, on its way to the connection."""

    def __init__(self, faults: list[Fault]) -> None:
        self.servers = at_fault(faults, {})
        self.error = merged(faults, self.servers)


class Meeting:
    """Collective over the trainer's ranks. If one of them or a server fails, all raise.

    `engines` has this rank's servers by name.
    """

    rank: int
    size: int
    # The names of all ranks' servers, and the places of each one's workers.
    names: list[str]
    places: dict[str, list[Place]]
    store: dist.TCPStore
    fleet: Fleet
    # What the executor binds as the trainer.
    train: Side
    plan: Plan
    # Whether the plan wakes an engine that sleeps.
    wakes: bool

    def __init__(
        self, model: Side, optimizer: Any, engines: dict[str, Any], settings: Settings
    ) -> None:
        self.model, self.optimizer, self.engines, self.settings = (
            model,
            optimizer,
            engines,
            settings,
        )
        self.rank = dist.get_rank(settings.group) if dist.is_initialized() else 0
        # Recording is work, not a wait, and takes a minute for the largest models.
        self._patience = max(settings.timeout, DEFAULT_TIMEOUT)
        self._open_fleet()
        seats = self._describe()
        devices = self._everywhere(lambda: device_of(self.model, self.optimizer, seats))
        self.size = len(devices)
        places = places_of(seats, devices, self.settings.compiler)
        self.places = {}
        for seat, place in zip(seats, places, strict=True):
            self.places.setdefault(seat.server, []).append(place)
        adapter = self._choose_adapter(seats)
        config: dict[str, Any] = {"config": seats[0].facts.config} | self.settings.layout
        train = layout_of(self.train, **config)
        check_model(seats, train._document.get("transformers", {}))
        layouts = self._record(train, adapter)
        options = default_options(seats, places, devices, self.settings.compiler)
        if adapter and options.get("offload") == "auto" and "offload" not in self.settings.compiler:
            options["offload"] = "grads,optimizer,weights"  # The plan knows only the factors.
        self.wakes = options.get("rollout_memory") == "engine"
        ranks = [place.rank for place in places]
        self._on_first(
            lambda: self._compile(train, dict(zip(ranks, layouts, strict=True)), options)
        )
        self.plan = Plan(_store.get_bytes(self.store, "plan"))

    def _everywhere(self, work: Callable[[], T]) -> list[T]:
        return exchange(work, "connect", self.settings.group)

    def _on_first(self, work: Callable[[], T]) -> T:
        return self._everywhere(lambda: None if self.rank else work())[0]  # type: ignore[return-value]

    def _gathered(self, work: Callable[[], tuple[T, list[Fault]]]) -> list[T]:
        outcomes = self._everywhere(work)
        if faults := [fault for _, own in outcomes for fault in own]:
            raise ServerError(faults)
        return [result for result, _ in outcomes]

    def _open_fleet(self) -> None:
        given = self._everywhere(lambda: (os.uname().nodename, list(self.engines)))
        drivers: dict[str, int] = {}
        for rank, (_, names) in enumerate(given):
            drivers |= {name: rank for name in names if name not in drivers}
        if not drivers:
            raise Error("there is no server to connect to")
        self.names = list(drivers)
        servers: list[Server] = []

        def open_own() -> tuple[list[str], list[Fault]]:
            own = {n: e for n, e in self.engines.items() if drivers[n] == self.rank}
            calls = {
                name: functools.partial(open_server, name, engine, self.settings.api_key)
                for name, engine in own.items()
            }
            opening = Calls(calls, [name for name in own if not isinstance(own[name], str)])
            faults = opening.wait(self._patience)
            servers.extend(opening.results[name] for name in own if name in opening.results)
            if sum(server.receiver is not None for server in servers) > 1:
                raise Error("one process has two engines; connect to each by itself")
            return [server.host for server in servers if server.host], faults

        peers = [host for hosts in self._gathered(open_own) for host in hosts]
        peers += _store.trainer_peer([host for host, _ in given])

        def listen() -> tuple[str, int, str]:
            host = self.settings.store_host or _store.address_towards(peers)
            self.store = _store.host_store(host, self.settings.timeout)
            return host, self.store.port, uuid.uuid4().hex

        host, port, connection = self._on_first(listen)

        def join() -> None:
            if self.rank:
                self.store = _store.join_store(host, port, self.settings.timeout)

        self._everywhere(join)
        self.fleet = Fleet(servers, self.store, connection, self.settings.timeout)

    def _ask(
        self, command: str, seconds: float, **arguments: Any
    ) -> list[tuple[str, Any, int | None]]:
        """For each worker: its server, its reply, and the rank in whose process it is."""
        ask_own = functools.partial(self.fleet.ask, command, arguments, seconds)
        insides = self._everywhere(lambda: self.fleet.local and self.fleet.local.name)
        replies = {name: each for own in self._gathered(ask_own) for name, each in own.items()}
        results = [
            (name, reply, insides.index(name) if name in insides else None)
            for name in self.names
            for reply in replies[name]
        ]
        for text in dict.fromkeys(
            text for _, own, _ in results for text in own["result"]["warnings"]
        ):
            warnings.warn(text, stacklevel=7)
        return results

    def _describe(self) -> list[Seat]:
        seats = []
        for name, reply, inside in self._ask("describe", self.settings.timeout):
            own = reply["result"]
            facts = Facts(**own["facts"])
            seats.append(Seat(name, reply["index"], facts, own["gpu"], own["asleep"], inside))
        return seats

    def _choose_adapter(self, seats: list[Seat]) -> str | None:
        """Sets `train`. Returns the adapter that takes its factors, if they go alone."""
        adapter, served = self.settings.adapter, {n for s in seats for n in s.facts.adapters}
        is_peft = any(self._everywhere(lambda: has_factors(self.model)))
        if adapter is None and is_peft and served:
            if len(served) > 1:
                raise Error(f"the servers have the adapters {sorted(served)}; pick one as adapter=")
            (adapter,) = served
        self.train = self.model

        def wrap() -> None:
            if adapter and self.model is not None:
                self.train = FactorsOf(self.model, matcher(self.settings.exclude))

        self._everywhere(wrap)
        return str(adapter) if adapter else None

    def _record(self, train: Layout, adapter: str | None) -> list[str]:
        """The key of each worker's layout."""

        def describe_checkpoints() -> None:
            conversions: list[Conversion] = [as_adapter_file]
            if not adapter:
                conversions = [*conversions_for(train), dict]
            forms = encode_checkpoints(checkpoints_of(train, conversions))
            _store.put(self.store, "checkpoints", forms)

        self._on_first(describe_checkpoints)
        own = self.train.scales if isinstance(self.train, FactorsOf) else {}
        scales = {k: v for each in self._everywhere(lambda: own) for k, v in each.items()}
        results = self._ask(
            "record", self._patience, exclude=self.settings.exclude, adapter=adapter, scales=scales
        )
        return [reply["result"]["layout"] for _, reply, _ in results]

    def _compile(self, train: Layout, layouts: dict[int, str], options: dict[str, Any]) -> None:
        found = {
            key: decode_found(json.loads(_store.get_bytes(self.store, key, remove=True)))
            for key in set(layouts.values())
        }
        rollout = layout_from({rank: found[key] for rank, key in layouts.items()}, "connect")
        _store.put_bytes(self.store, "plan", compile(None, train, rollout, **options).data)
