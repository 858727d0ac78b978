"""The servers that one trainer rank drives, all at once."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch.distributed as dist

from reshard._errors import Error
from reshard._version import __version__
from reshard.engines import _store
from reshard.engines._faults import Fault
from reshard.engines._receiver import Reply
from reshard.engines._server import Server

T = TypeVar("T")

# How long a server may take to note a failure, and a reply to follow the server's own answer.
_GRACE_SECONDS, _REPLY_SECONDS = 10, 2


def is_whole(replies: list[Reply]) -> bool:
    """Whether the workers all have the weights of one sync."""
    stamps = {reply["stamp"] for reply in replies}
    return len(stamps) == 1 and None not in stamps


def is_unbound(replies: list[Reply]) -> bool:
    """Whether a worker answered `prepare` that it must be bound anew."""
    return any(reply.get("result") is False for reply in replies)


class Calls(Generic[T]):
    """One call for each name, each on a thread that a frozen server cannot keep from exiting."""

    def __init__(self, calls: Mapping[str, Callable[[], T]], here: Iterable[str] = ()) -> None:
        self.results: dict[str, T] = {}
        self.faults: list[Fault] = []
        self._threads = {
            name: threading.Thread(target=self._call, args=(name, call), daemon=True)
            for name, call in calls.items()
            if name not in here
        }
        for thread in self._threads.values():
            thread.start()
        for name in calls.keys() - self._threads.keys():
            self._call(name, calls[name])

    def _call(self, name: str, call: Callable[[], T]) -> None:
        try:
            self.results[name] = call()
        except Exception as error:
            self.faults.append(Fault.of(name, error))

    def wait(self, seconds: float) -> list[Fault]:
        deadline, late = time.monotonic() + seconds, []
        for name, thread in self._threads.items():
            thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            if thread.is_alive():
                late.append(Fault(name, f"it has not answered in {seconds:g} s", "timeout", []))
        return sorted([*self.faults, *late])


class Command:
    """One that is on its way."""

    def __init__(self, calls: Calls[list[Reply]]) -> None:
        self._calls = calls
        self._failed_at: float | None = None

    def finish(self, seconds: float) -> tuple[dict[str, list[Reply]], list[Fault]]:
        """The replies of each server whose workers have all given one, and all faults."""
        faults = self._calls.wait(seconds)
        replies = dict(self._calls.results)
        return replies, faults + _faults_in(replies)

    def watch(self) -> None:
        """Raises once a server has given up without the runtime's noticing."""
        if faults := self._calls.faults or _faults_in(dict(self._calls.results)):
            self._failed_at = self._failed_at or time.monotonic()
            if time.monotonic() - self._failed_at > _REPLY_SECONDS:
                raise Error(f"{faults[0].source} has left the call", "peer")


def _faults_in(replies: Mapping[str, list[Reply]]) -> list[Fault]:
    return [Fault(name, *r["error"]) for name, own in replies.items() for r in own if "error" in r]


class Fleet:
    def __init__(
        self, servers: list[Server], store: dist.TCPStore, connection: str, timeout: float
    ) -> None:
        self.servers = {server.name: server for server in servers}
        # The one in this process, which must be called on this thread, and the names of the rest.
        self.local = next((server for server in servers if server.receiver), None)
        self.remote = [server.name for server in servers if not server.receiver]
        self.timeout, self.grace = timeout, min(timeout, _GRACE_SECONDS)
        self._store = store
        self._heading = {
            "release": __version__,
            "connection": connection,
            "store": [store.host, store.port, timeout],
        }
        self._numbers = itertools.count()

    def each(self, call: Callable[[Server], object], names: Iterable[str]) -> list[Fault]:
        return self._start(call, names).wait(self.timeout)

    def ask(
        self, command: str, arguments: dict[str, Any], seconds: float
    ) -> tuple[dict[str, list[Reply]], list[Fault]]:
        return self.tell(command, dict.fromkeys(self.servers, arguments)).finish(seconds)

    def tell(self, command: str, arguments: Mapping[str, Any]) -> Command:
        """Starts a command on the servers that have arguments."""
        number = next(self._numbers)

        def send(server: Server) -> list[Reply]:
            key = f"replies/{number}/{server.name}"
            own = {"command": command, "arguments": arguments[server.name], "reply": key}
            server.send(self._heading | own | {"counted": server.counts_workers})
            return self._read(key, server)

        return Command(self._start(send, arguments))

    def close(self) -> None:
        """Lets the workers free their staging. A server that cannot be reached is left."""
        with contextlib.suppress(RuntimeError):  # No thread starts while Python shuts down.
            command = self._heading | {"command": "close"}
            self._start(lambda server: server.send(command), self.servers).wait(self.grace)

    def _start(self, call: Callable[[Server], T], names: Iterable[str]) -> Calls[T]:
        calls = {name: _bound(call, self.servers[name]) for name in names}
        return Calls(calls, [self.local.name] if self.local else [])

    def _read(self, key: str, server: Server) -> list[Reply]:
        """No worker may be missed, since it would go on serving old weights."""
        replies: list[Reply] = []
        expected = max(server.workers, self._store.add(key, 0))
        while len(replies) < expected:
            own = f"{key}/{len(replies) + 1}/reply"
            if not _store.poll(functools.partial(self._store.check, [own]), _REPLY_SECONDS):
                raise Error(
                    f"{expected - len(replies)} of its {expected} workers did not reach the "
                    f"trainer at {self._store.host}:{self._store.port}; see the server's log, and "
                    "pass store_host=, an address of the first trainer rank that they can reach",
                    "peer",
                )
            replies.append(_store.get(self._store, own, remove=True))
            expected = server.workers = max(expected, replies[-1]["count"])
        self._store.delete_key(key)
        return sorted(replies, key=lambda reply: reply["index"])


def _bound(call: Callable[[Server], T], server: Server) -> Callable[[], T]:
    try:
        server.check_caller()
    except Error as error:
        refusal = error

        def refuse() -> T:
            raise refusal

        return refuse
    return functools.partial(call, server)
