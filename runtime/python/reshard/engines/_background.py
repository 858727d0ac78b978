"""A connection whose versions travel while the trainer trains and the servers generate."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from reshard._errors import Error
from reshard._executor import Executor, Stats
from reshard._pending import Latest, Pending
from reshard._tensors import Side
from reshard.engines._commits import Commits, Order
from reshard.engines._connection import Connection
from reshard.engines._meeting import Settings
from reshard.engines._steps import Outcome

T = TypeVar("T")


class BackgroundConnection(Connection):
    """What `connect` returns for servers, with `background` or `delta`."""

    def __init__(self, model: Side, engine: Any, optimizer: Any, settings: Settings) -> None:
        self._uncommitted = Latest()
        self._torn: set[str] = set()
        super().__init__(model, engine, optimizer, settings)

    def start(self, version: int | None = None, verify: bool = False) -> Pending:
        """Collective, as is the commit. An earlier version that is not committed is given up."""
        with self._reporting():
            self._get_ready()
            sending = self._on_trainer(lambda: Executor.start(self, version, verify))
        pending = Pending(sending.ready, functools.partial(self._finish, sending.commit, verify))
        self._uncommitted.remember(pending)
        return pending

    def run(self, version: int | None = None, verify: bool = False, trace: bool = False) -> Stats:
        with self._reporting():
            self._get_ready()
        return self._finish(lambda: Executor.run(self, version, verify, trace), verify)

    def enter_rollout(self, version: int | None = None, verify: bool = False) -> Stats:
        with self._reporting():
            self._get_ready(switch=True)
        try:
            return self._finish(lambda: Executor.enter_rollout(self, version, verify), verify, True)
        except Error as error:
            if self.phase == "rollout":
                self._steps.leave(functools.partial(Executor._turn_back, self, error), False)
            raise

    def audit(self) -> None:
        self._uncommitted.end()
        Connection.audit(self)

    def _connect(self, engines: dict[str, Any]) -> None:
        Connection._connect(self, engines)
        self._commits = Commits(self._meeting.fleet, self._settings.in_flight, self._torn)

    def _unbind(self) -> None:
        self._uncommitted.end()
        Connection._unbind(self)

    def _servers_of(self, ranks: Iterable[int]) -> set[str]:
        wanted, places = set(ranks), self._meeting.places
        return {name for name in places if any(place.rank in wanted for place in places[name])}

    def _get_ready(self, switch: bool = False) -> None:
        """Binds anew if it must. It asks only the servers whose connections have ended."""
        self._check_open()
        self._uncommitted.end()
        if self._is_bound and not self._must_rebind:
            own = Outcome(self._own_faults(switch), absent=self._native.disconnected)
            with self._steps.call():
                outcome = self._steps.agree(own)
                if names := self._servers_of(outcome.absent):
                    outcome |= self._steps.agree(self._commits.find_restarted(names))
            self._settle(outcome)
        if not self._is_bound or self._must_rebind:
            self._reconnect(self._engines)

    def _on_trainer(self, work: Callable[[], T]) -> T:
        """The runtime has all ranks raise alike."""
        try:
            return work()
        except Error:
            self._must_rebind |= self._is_bound and self._native.has_failed
            raise

    def _finish(self, send: Callable[[], Stats], verify: bool, switch: bool = False) -> Stats:
        with self._reporting(), self._steps.call():
            stats = self._on_trainer(send)
            sent = time.perf_counter()
            outcome = self._steps.agree(Outcome(absent=stats.missed))
            self._settle(outcome)
            missed = self._servers_of(outcome.absent)
            order = Order(switch, self._native.version, bool(verify))
            outcome = self._steps.agree(self._commits.commit(order, missed))
            self._is_torn = outcome.changed
            if self._is_torn:
                self._version = None
            elif set(self.servers) - {fault.source for fault in outcome.faults}:
                self._version = order.version
            self._settle(outcome)
        seconds = time.perf_counter() - sent
        phases = stats.phases | {"servers": seconds}
        return dataclasses.replace(stats, seconds=stats.seconds + seconds, phases=phases)
