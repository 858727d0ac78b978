"""An executor that drives its servers too: it pauses them, syncs them, and lets them resume."""

import contextlib
import dataclasses
import functools
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from reshard._errors import Error
from reshard._exchange import exchange
from reshard._executor import Executor, Stats
from reshard._tensors import Side
from reshard.engines._faults import TRAINER, Fault, at_fault, merged
from reshard.engines._find import Names
from reshard.engines._meeting import Meeting, ServerError, Settings
from reshard.engines._steps import Outcome, Steps
from reshard.trainers._factors import FactorsOf


class Connection(Executor):
    """What `connect` returns for servers. Every rank of the trainer makes every call."""

    def __init__(self, model: Side, engine: Any, optimizer: Any, settings: Settings) -> None:
        self._model, self._optimizer, self._settings = model, optimizer, settings
        # The servers that the last call failed on.
        self.failed: list[str] = []
        self._is_closed = self._is_bound = self._must_rebind = False
        # From a sync that has failed after writing, until one succeeds. No server resumes then.
        self._is_torn = False
        self._version: int | None = None
        self._names = Names(settings.group)
        # This rank's servers, by name.
        self._engines = self._names.of(engine)
        self._connect(self._engines)

    @property
    def servers(self) -> list[str]:
        return list(self._meeting.names)

    @property
    def version(self) -> int | None:
        return self._version

    def drop(self, servers: Any) -> None:
        """Carries on without these servers, which may be dead. Collective."""
        given = servers if isinstance(servers, list | tuple) else [servers] if servers else []

        def find() -> tuple[list[str], list[str]]:
            names = [each for each in given if each in self.servers]
            others = self._names.of([each for each in given if each not in self.servers])
            return [*names, *others], list(self._engines)

        with self._changing():
            found = exchange(find, "drop", self._settings.group)
            dropped, present = ({name for each in found for name in each[i]} for i in (0, 1))
            if unknown := sorted(dropped - present - set(self.servers)):
                raise Error(f"{unknown[0]} is none of the servers, which are {self.servers}")
            if present <= dropped:
                raise Error("that would leave no server; add another first, or close the executor")
            # They stay dropped even if another server turns out to be dead too.
            self._engines = {n: e for n, e in self._engines.items() if n not in dropped}
            self._reconnect(self._engines)

    def add(self, servers: Any) -> None:
        """Takes further servers, or dropped ones, into the next sync. Collective."""
        with self._changing():
            exchange(lambda: list(self._names.of(servers)), "add", self._settings.group)
            engines = self._engines | self._names.of(servers)
            self._reconnect(engines)
            self._engines, self._version = engines, None

    def run(self, version: int | None = None, verify: bool = False, trace: bool = False) -> Stats:
        return self._sync(False, verify, lambda: Executor.run(self, version, verify, trace))

    def enter_rollout(self, version: int | None = None, verify: bool = False) -> Stats:
        return self._sync(True, verify, lambda: Executor.enter_rollout(self, version, verify))

    def audit(self) -> None:
        def work() -> None:
            with self._local.worker.as_loaded() if self._local else contextlib.nullcontext():
                Executor.audit(self)

        with self._reporting():
            self._prepare(switch=False, audits=True)
            with self._steps.call():
                self._settle(self._steps.together("audit", lambda _: {}, work))

    def exit_rollout(self) -> None:
        if not self._is_bound or os.getpid() != self._pid:
            return Executor.exit_rollout(self)
        with self._reporting(), self._steps.call():
            self._settle(self._steps.leave(lambda: Executor.exit_rollout(self), waits=True))

    def close(self) -> None:
        """Leaves the servers as they are, apart from freeing their staging."""
        if os.getpid() == self._pid and not self._is_closed:
            self._is_closed = True
            self._unbind()

    # Binding.

    def _connect(self, engines: dict[str, Any]) -> None:
        try:
            meeting = Meeting(self._model, self._optimizer, engines, self._settings)
        except ServerError as error:
            self.failed = error.servers
            raise error.error from None
        self._meeting, self._steps = meeting, Steps(meeting, self._settings.in_flight)
        self._local = meeting.fleet.local.receiver if meeting.fleet.local else None
        self._must_rebind = False
        shared = {k: v for k, v in self._settings.executor.items() if k == "transport"}

        def arguments(name: str) -> dict[str, Any]:
            return {"places": meeting.places[name], "timeout": self._settings.timeout, **shared}

        with self._steps.call():
            outcome = self._steps.together("join", arguments, self._bind)
        if outcome.faults:
            self._unbind()
        self._settle(outcome)

    def _bind(self) -> None:
        meeting, own = self._meeting, dict(self._settings.executor)
        self._watch = self._steps.watch
        with contextlib.ExitStack() as stack:
            if self._local and meeting.fleet.local:
                (place,) = meeting.places[meeting.fleet.local.name]
                own |= stack.enter_context(self._local.binding(meeting.plan, place.sleeps))
            Executor.__init__(
                self,
                meeting.plan,
                train=meeting.train,
                optimizer=self._optimizer,
                store=meeting.store,
                rank=meeting.rank,
                **own,
            )
            self._is_bound = True

    def _unbind(self) -> None:
        if self._is_bound:
            self._is_bound = False
            Executor.close(self)
        self._meeting.fleet.close()

    def _reconnect(self, engines: dict[str, Any]) -> None:
        if self.phase == "rollout":
            raise Error("it must bind anew, which it cannot in a rollout; call exit_rollout first")
        self._unbind()
        self._connect(engines)

    # Calls.

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        self.failed = []
        try:
            yield
        except Error as error:
            error.weights_intact &= not self._is_torn
            raise

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with self._reporting():
            self._check_open()
            if self.phase == "rollout":
                raise Error("the servers can change only between rollouts; call exit_rollout first")
            yield

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("the executor is closed; make a new one")
        if os.getpid() != self._pid:
            raise Error("this executor belongs to the process that this one was forked from")

    def _prepare(self, switch: bool, audits: bool = False) -> None:
        """Binds anew if it must, but only once."""
        self._check_open()
        if self._is_bound and not self._is_stale(switch, audits):
            return
        self._reconnect(self._engines)
        if self._is_stale(switch, audits):
            raise Error("a server has forgotten that it was bound; is its URL a load balancer's?")

    def _own_faults(self, switch: bool) -> list[Fault]:
        """Why this rank would refuse."""
        try:
            if switch and self.phase == "rollout":
                raise Error("the executor is already in a rollout; call exit_rollout first")
            if isinstance(self._meeting.train, FactorsOf):
                self._meeting.train.check()
        except Error as error:
            return [Fault.of(TRAINER, error)]
        return []

    def _is_stale(self, switch: bool, audits: bool) -> bool:
        own = Outcome(self._own_faults(switch), unbound=self._must_rebind)
        with self._steps.call():
            wakes = switch and self._meeting.wakes
            enters = switch and self.phase == "train"
            outcome = self._steps.prepare(own, wakes=wakes, enters=enters, audits=audits)
        self._note_change(outcome)
        self._settle(outcome)
        return outcome.unbound

    def _sync(self, switch: bool, verify: Any, call: Callable[[], Stats]) -> Stats:
        with self._reporting():
            start = time.perf_counter()
            self._prepare(switch)
            ready = time.perf_counter()
            try:
                with self._steps.call():
                    paused, stats = self._transfer(switch, bool(verify), call)
            except Error as error:
                if switch and self.phase == "rollout":
                    self._steps.leave(functools.partial(Executor._turn_back, self, error), False)
                raise
        seconds = time.perf_counter() - start
        rest = seconds - (paused - start) - stats.seconds
        phases = {"check": ready - start, "pause": paused - ready, **stats.phases, "resume": rest}
        return dataclasses.replace(stats, seconds=seconds, phases=phases)

    def _transfer(
        self, switch: bool, verify: bool, call: Callable[[], Stats]
    ) -> tuple[float, Stats]:
        """Returns when the servers had paused, and this rank's statistics."""
        # It only has to differ from the servers' earlier ones, so each rank makes its own.
        stamp, results = uuid.uuid4().hex, []

        def work() -> None:
            with self._local.syncing(stamp) if self._local else contextlib.nullcontext():
                results.append(call())

        outcome, paused = self._steps.pause(), time.perf_counter()
        if not outcome.faults:
            # The trainer's ranks tell the servers the version as they meet.
            arguments = {"switch": switch, "stamp": stamp, "version": None, "verify": verify}
            outcome = self._steps.together("sync", lambda _: arguments, work)
        if outcome.faults:
            self._note_change(outcome)
        else:
            self._is_torn, self._version = False, self._native.version
        outcome |= self._steps.resume(stamp, self._native.version, generates=not self._is_torn)
        self._settle(outcome, intact=not outcome.changed)
        return paused, results[0]

    def _turn_back(self, error: BaseException) -> None:
        if not self._is_bound or os.getpid() != self._pid:
            return Executor._turn_back(self, error)
        waits = isinstance(error, Exception)
        with self._steps.call() if waits else contextlib.nullcontext():
            self._steps.leave(lambda: Executor._turn_back(self, error), waits)

    def _note_change(self, outcome: Outcome) -> None:
        if outcome.changed:
            self._is_torn, self._version = True, None

    def _settle(self, outcome: Outcome, intact: bool = True) -> None:
        """Raises if there are faults."""
        self._must_rebind |= outcome.unbound
        if not outcome.faults:
            return
        places, size = self._meeting.places, self._meeting.size
        owners = {p.rank: name for name, own in places.items() for p in own if p.rank >= size}
        self.failed = at_fault(outcome.faults, owners)
        error = merged(outcome.faults, self.failed)
        error.peers = error.peers or sorted(p.rank for name in self.failed for p in places[name])
        error.weights_intact = intact
        raise error
