"""The servers that one trainer rank drives, all at once."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch.distributed as dist

from reshard._errors import Error, Kind
from reshard._job import as_refusal
from reshard._version import __version__
from reshard.engines import _store
from reshard.engines._receiver import Reply
from reshard.engines._server import Server

T = TypeVar("T")

# How long a server may take to note a failure, and a reply to follow the server's own answer.
GRACE_SECONDS, _REPLY_SECONDS = 10, 2


class Fault(NamedTuple):
    """What went wrong with a server, or with no `server`, in the trainer."""

    server: str
    text: str
    kind: Kind
    peers: list[int]

    @classmethod
    def of(cls, server: str, cause: Exception) -> "Fault":
        error = as_refusal(cause, "peer" if server else "input")
        return cls(server, str(error), error.kind, error.peers)


def merged(faults: Iterable[Fault], weights_intact: bool = True) -> Error:
    """One error, with each cause once, after the servers that gave it."""
    faults = list(faults)
    # One that only saw another fail knows less about the cause.
    first = min(faults, key=lambda fault: fault.kind == "peer")
    causes: dict[str, dict[str, None]] = {}
    for fault in faults:
        causes.setdefault(fault.text, {})[fault.server] = None
    lines = [
        text if "" in servers else f"{', '.join(servers)}: {text}"
        for text, servers in sorted(causes.items(), key=lambda cause: cause[0] != first.text)
    ]
    peers = sorted({peer for fault in faults for peer in fault.peers})
    return Error("\n  ".join(lines), first.kind, peers, weights_intact)


def is_whole(replies: list[Reply]) -> bool:
    """Whether the workers all have the weights of one sync."""
    stamps = {reply["stamp"] for reply in replies}
    return len(stamps) == 1 and None not in stamps


class Calls(Generic[T]):
    """One call for each name, each on a thread that a frozen server cannot keep from exiting."""

    def __init__(self, calls: Mapping[str, Callable[[], T]], here: Iterable[str] = ()) -> None:
        self.results: dict[str, T] = {}
        self._faults: dict[str, Fault] = {}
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
            self._faults[name] = Fault.of(name, error)

    def wait(self, seconds: float) -> list[Fault]:
        deadline, late = time.monotonic() + seconds, []
        for name, thread in self._threads.items():
            thread.join(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            if thread.is_alive():
                late.append(Fault(name, f"it has not answered in {seconds:g} s", "timeout", []))
        return [*self._faults.values(), *late]


class Answers(NamedTuple):
    # For each server whose workers have all replied, in the workers' order.
    replies: dict[str, list[Reply]]
    faults: list[Fault]


class Fleet:
    def __init__(
        self, servers: list[Server], store: dist.TCPStore, connection: str, timeout: float
    ) -> None:
        self.servers = {server.name: server for server in servers}
        # The one in this process, which must be called on this thread.
        self.local = next((server for server in servers if server.receiver), None)
        self._store, self._timeout = store, timeout
        self._heading = {
            "release": __version__,
            "connection": connection,
            "store": [store.host, store.port, timeout],
        }
        self._numbers = itertools.count()

    def each(self, call: Callable[[Server], object], names: Iterable[str]) -> list[Fault]:
        return self._start(call, names).wait(self._timeout)

    def ask(self, command: str, arguments: dict[str, Any], seconds: float) -> Answers:
        return self.tell(command, dict.fromkeys(self.servers, arguments))(seconds)

    def tell(self, command: str, arguments: Mapping[str, Any]) -> Callable[[float], Answers]:
        """Starts a command on the named servers. Returns a function that waits for the answers."""
        key = f"replies/{next(self._numbers)}"

        def send(server: Server) -> None:
            own = {"command": command, "arguments": arguments[server.name]}
            server.send(self._heading | own | {"reply": f"{key}/{server.name}"})

        calls = self._start(send, arguments)

        def finish(seconds: float) -> Answers:
            answers = Answers({}, calls.wait(seconds))
            for name in arguments.keys() - {fault.server for fault in answers.faults}:
                try:
                    answers.replies[name] = self._read(f"{key}/{name}", self.servers[name])
                except (Error, dist.DistError) as error:
                    answers.faults.append(Fault.of(name, error))
            for name, replies in answers.replies.items():
                answers.faults.extend(Fault(name, *r["error"]) for r in replies if "error" in r)
            return answers

        return finish

    def close(self) -> None:
        """Lets the workers free their staging. A server that cannot be reached is left."""
        with contextlib.suppress(RuntimeError):  # No thread starts while Python shuts down.
            command = self._heading | {"command": "close"}
            seconds = min(self._timeout, GRACE_SECONDS)
            self._start(lambda server: server.send(command), self.servers).wait(seconds)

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
