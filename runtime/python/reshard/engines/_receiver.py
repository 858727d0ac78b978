"""The part of the core that lives in each worker of an engine, and does what its trainer says."""

import contextlib
import dataclasses
import hashlib
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from reshard._errors import Error
from reshard._executor import Executor
from reshard._job import as_refusal
from reshard._native import _C
from reshard._plan import Plan
from reshard._version import __version__
from reshard.engines import _store
from reshard.engines._worker import CACHE, WEIGHTS, Request, Worker
from reshard.layouts._families import folded
from reshard.layouts._transit import decode_checkpoint
from reshard.layouts.recording._replay import Replay
from reshard.trainers._reading import matcher

Reply = dict[str, Any]

_log = logging.getLogger("reshard")
_COMMANDS = {"describe", "record", "join", "prepare", "sync", "audit", "exit_rollout", "state"}


def gpu_id(device: torch.device) -> str | None:
    """The same in every process that uses this GPU, however it numbers it."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


class _WorkerExecutor(Executor):
    """A plan's mesh need not say which of its ranks are one server's."""

    def __init__(self, plan: Plan, ranks: Sequence[int], **options: Any) -> None:
        self._engine_ranks = ranks
        super().__init__(plan, **options)


class Receiver:
    """One worker's executor, and the state of its weights."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._executor: Executor | None = None
        self._replay: Replay | None = None
        # The connection that has bound it, and the sync whose weights it holds.
        self._connection: str | None = None
        self._stamp = self._next_stamp = ""
        self._version: int | None = None
        # The syncs that have reached its weights. One that is asleep has no stamp to lose.
        self._updates = 0
        self._store: dist.Store | None = None
        self._store_of: str | None = None

    def handle(self, command: Any) -> None:
        """Replies through the trainer's store, and raises only if it would otherwise be missed.

        Engines drop what their workers return, and an exception can leave the replies of other
        workers unread, to be taken for the answers to the engine's next call.
        """
        try:
            name, connection = command["command"], command["connection"]
            if name == "close":  # The store may have gone.
                return self.close() if self._connection == connection else None
            if self._store is None or self._store_of != connection:
                self._store = _store.join_store(*command["store"])
                self._store_of = connection
            store, key = self._store, command["reply"]
            reply = self.attempt(lambda: self._obey(command))
            _store.put(store, f"{key}/{store.add(key, 1)}/reply", reply)
        except Exception as error:
            _log.error("reshard cannot answer a trainer: %s: %s", type(error).__name__, error)
            if isinstance(command, dict) and command.get("counted") is False:
                raise

    def attempt(self, work: Callable[[], Any]) -> Reply:
        """The result or the error, and the state that it leaves, as plain data."""
        reply: Reply = {}
        try:
            reply["result"] = work()
        except Exception as cause:
            if not isinstance(cause, Error):
                _log.exception("reshard failed in a worker")
            error = as_refusal(cause, "input")
            # The runtime gives a hook's exception as the cause, in the process that raised it.
            is_own = not isinstance(cause, Error) or cause.__cause__ is not None
            reply["error"] = [str(error), error.kind, error.peers, is_own]
        return reply | self.state()

    def state(self) -> Reply:
        return {
            "index": self.worker.index,
            "count": self.worker.count,
            "stamp": self._stamp if self.worker.whole else None,
            "updates": self._updates,
            "version": self._version,
            "awake": not self.worker.asleep,
        }

    def _obey(self, command: Any) -> Any:
        if command["release"] != __version__:
            raise Error(
                f"it has reshard {__version__} and the trainer {command['release']}; install one "
                "release in both"
            )
        if command["command"] not in _COMMANDS:
            raise Error(f"there is no command {command['command']!r}")
        if command["command"] in ("describe", "record"):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                result = getattr(self, command["command"])(**command["arguments"])
            return result | {"warnings": [str(w.message) for w in caught if _is_ours(w)]}
        if command["command"] != "join" and self._connection not in (None, command["connection"]):
            raise Error("another trainer has connected to it since; connect again", "binding")
        return getattr(self, command["command"])(**command["arguments"])

    @property
    def _trainers_store(self) -> dist.Store:
        assert self._store is not None
        return self._store

    # Commands.

    def describe(self) -> dict[str, Any]:
        facts = json.loads(json.dumps(self.worker.facts()._asdict(), default=str))
        return {
            "facts": facts,
            "gpu": gpu_id(self.worker.device),
            "asleep": sorted(self.worker.asleep),
        }

    def record(
        self, exclude: list[str], adapter: str | None, scales: dict[str, float]
    ) -> dict[str, Any]:
        """Leaves its layout in the store, under a key that its replicas share."""
        self.forget()
        store = self._trainers_store
        encoded = _store.get(store, "checkpoints")
        request = Request(
            lambda: map(decode_checkpoint, encoded), matcher(exclude), adapter, scales
        )
        with self.worker.awake():
            recording = self.worker.record(request)
        self._replay = recording.replay
        data = json.dumps(folded(recording.found())).encode()
        key = f"layouts/{hashlib.sha256(data).hexdigest()}"
        if not store.check([key]):
            _store.put_bytes(store, key, data)
        return {"layout": key}

    def join(self, places: list[tuple[int, int, bool]], **options: Any) -> None:
        """`places` has each worker's index and rank, and whether it sleeps between rollouts."""
        rank, sleeps = next(place[1:] for place in places if place[0] == self.worker.index)
        store = self._trainers_store
        plan, ranks = Plan(_store.get_bytes(store, "plan")), [place[1] for place in places]
        self.bind(plan, sleeps, ranks, store=store, rank=rank, **options)

    def bind(self, plan: Plan, sleeps: bool, ranks: Sequence[int] = (), **options: Any) -> None:
        with self.binding(plan, sleeps) as own:
            self._executor = _WorkerExecutor(plan, ranks, **own, **options)

    def prepare(self, wakes: bool, enters: bool, audits: bool) -> bool:
        """Whether it is bound, which a restarted worker is not. Raises if it would refuse."""
        has_missed_exit = enters and self._executor and self._executor.phase == "rollout"
        has_failed = self._executor and self._executor._native.has_failed
        if self._connection is None or has_missed_exit or has_failed:
            return False
        self._check_awake(wakes)
        self.worker.check(audits)
        return True

    def sync(self, switch: bool, stamp: str, version: int | None, verify: bool) -> dict[str, Any]:
        executor = self._bound()
        self._check_awake(switch)
        with self.syncing(stamp):
            stats = (executor.enter_rollout if switch else executor.run)(version, verify)
        self._version = executor.version
        return dataclasses.asdict(stats)

    def audit(self) -> None:
        with self.worker.as_loaded():
            self._bound().audit()

    def exit_rollout(self, sleeps: bool) -> None:
        if self._executor is not None:
            self._executor.exit_rollout()
        if sleeps:  # Even if there was no rollout, since the trainer is about to need the room.
            self.sleep()

    def sleep(self) -> None:
        if len(self.worker.asleep) < 2:
            self.worker.sleep_until_sync()

    def close(self) -> None:
        if self._executor is not None:
            self._executor.close()
        self._executor = self._connection = None

    def forget(self) -> None:
        """Closes, and drops the recording, which a plan from elsewhere does not have."""
        self.close()
        self._replay = None

    # A trainer in this worker's own process has the one executor, and uses these two.

    @contextlib.contextmanager
    def binding(self, plan: Plan, sleeps: bool) -> Iterator[dict[str, Any]]:
        """The keywords of `Executor` for the rollout side."""
        self.close()
        hooks = {
            "wake_weights": lambda: self._wake(WEIGHTS),
            "wake_cache": lambda: self._wake(CACHE),
            "after_update": self._after_update,
            "sleep": self.sleep if sleeps else None,
        }
        own: dict[str, Any] = {"rollout": self.worker.side, "hooks": hooks}
        if _C.Plan(plan.data).replayed and self._replay is not None:
            own |= {"replay": self._replay.replay, "rehearse": self._replay.rehearse}
        # The executor saves the values that no sync writes, which only a recording has.
        reads = self.worker.awake if self._replay is not None else contextlib.nullcontext
        with reads(), self.worker.as_loaded():
            yield own
        self._connection = self._store_of or ""

    @contextlib.contextmanager
    def syncing(self, stamp: str) -> Iterator[None]:
        self._next_stamp = stamp
        try:
            with self.worker.as_loaded():
                yield
        except BaseException as error:
            if not (isinstance(error, Error) and error.weights_intact):
                self.worker.whole = False
            raise

    def _bound(self) -> Executor:
        if self._executor is None:
            raise Error("the engine has no plan; call bind first")
        return self._executor

    def _check_awake(self, wakes: bool) -> None:
        if WEIGHTS in self.worker.asleep and not wakes:
            raise Error("the engine is asleep, and this call never wakes it; call enter_rollout")

    def _wake(self, part: str) -> None:
        if part in self.worker.asleep:
            self.worker.wake(part)

    def _after_update(self) -> None:
        self.worker.whole = False
        self._updates += 1
        self.worker.after_update()
        self.worker.whole, self._stamp = True, self._next_stamp


def _is_ours(warning: warnings.WarningMessage) -> bool:
    return str(warning.message).startswith("no sync will change")
