"""Commits a version that has travelled in the background, on each server by itself."""

import threading
import uuid
from collections.abc import Collection
from typing import Any, NamedTuple

from reshard._errors import Error
from reshard.engines._faults import Fault
from reshard.engines._fleet import Fleet, is_unbound, is_whole
from reshard.engines._receiver import Reply
from reshard.engines._server import InFlight, Server
from reshard.engines._steps import Outcome, reopen


class Order(NamedTuple):
    """As `Receiver.sync` takes them."""

    switch: bool
    version: int | None
    verify: bool


class Commits:
    """For the servers of one trainer rank. None waits for another, not even to be paused.

    It keeps in `torn` the names of those that may have parts of two versions.
    """

    def __init__(self, fleet: Fleet, in_flight: InFlight, torn: set[str]) -> None:
        self._fleet, self._in_flight, self._torn = fleet, in_flight, torn
        # Held by a commit, which goes on after the trainer has stopped waiting for it.
        self._locks = {name: threading.Lock() for name in fleet.servers}

    def find_restarted(self, names: Collection[str]) -> Outcome:
        """One that does not answer is for the commit to report."""
        asked = {name: _preparation(False) for name in names if name in self._fleet.servers}
        states = self._fleet.tell("prepare", asked).finish(self._fleet.grace)[0]
        return Outcome(unbound=any(map(is_unbound, states.values())))

    def commit(self, order: Order, missed: Collection[str]) -> Outcome:
        """`missed` has the servers that lack the version, and are left as they are."""
        outcomes = {name: Outcome() for name in self._fleet.servers if name not in missed}
        is_over = threading.Event()

        def commit(server: Server) -> None:
            if not (lock := self._locks[server.name]).acquire(blocking=False):
                raise Error("it has yet to finish an earlier commit", "timeout")
            try:
                self._commit(server, order, outcomes[server.name], is_over)
            finally:
                lock.release()

        try:
            total = Outcome(self._fleet.each(commit, outcomes))
        finally:
            is_over.set()
        for outcome in outcomes.values():
            total |= outcome
        total.changed = not self._torn.isdisjoint(self._fleet.servers)
        text = "the version has not reached it"
        total.faults += [Fault(n, text, "peer", []) for n in self._fleet.servers if n in missed]
        return total

    def _commit(
        self, server: Server, order: Order, outcome: Outcome, is_over: threading.Event
    ) -> None:
        states = self._ask(server, "prepare", _preparation(order.switch), outcome)
        if is_unbound(states):
            outcome.unbound = True
            raise Error("it has been restarted, and gets the next version", "peer")
        if outcome.faults or is_over.is_set():
            return
        stamp = uuid.uuid4().hex
        try:
            server.pause(self._in_flight)
            if is_over.is_set():  # By now the server may hold a version that nobody has committed.
                return
            self._torn.add(server.name)  # Until it has said otherwise.
            states = []
            states = self._ask(server, "sync", order._asdict() | {"stamp": stamp}, outcome)
            states = states or self._ask(server, "state", {}, Outcome())
        finally:
            if is_whole(states):
                self._torn.discard(server.name)
                reopen(server, states, stamp, states[0]["version"], generates=True)
        # An executor that has failed does not recover.
        if outcome.faults:
            outcome.unbound = self.find_restarted([server.name]).unbound

    def _ask(
        self, server: Server, command: str, arguments: dict[str, Any], outcome: Outcome
    ) -> list[Reply]:
        running = self._fleet.tell(command, {server.name: arguments})
        states, faults = running.finish(threading.TIMEOUT_MAX)
        outcome.faults += faults
        return states.get(server.name, [])


def _preparation(switch: bool) -> dict[str, bool]:
    return {"wakes": switch, "enters": switch, "audits": False}
