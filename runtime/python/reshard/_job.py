"""What the runtime asks Python about a job: its tensors, its state and its engine's hooks."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch

from reshard._errors import Error, Kind
from reshard._groups import add_gloo_to_named
from reshard._hooks import call_hook, find_hooks
from reshard._native import _C
from reshard._tensors import Side, local_tensor
from reshard.engines._statements import Statements
from reshard.layouts.recording._replay import replay_of
from reshard.memory._guards import BY_SWITCH, User, guard, unguard
from reshard.memory._memory_log import timed
from reshard.memory._state import State
from reshard.trainers._checks import Check
from reshard.trainers._reading import Exclude, StatedTensors

_T = TypeVar("_T")
Replace = Callable[[_C.Side, list[torch.Tensor]], None]
# Each takes the number of a batch, and its inboxes by name.
Replay = Callable[[int, dict[str, torch.Tensor]], object]
Rehearse = Callable[[int, dict[str, torch.Tensor]], Iterable[str]]
_TRAIN, _ROLLOUT = _C.Side.train, _C.Side.rollout


class Job:
    """The objects that were given to one executor. The runtime calls back into it."""

    def __init__(self, plan: _C.Plan, rank: int, train: Side, rollout: Side) -> None:
        given = {_TRAIN: train, _ROLLOUT: rollout}
        self.sides = {side: value for side, value in given.items() if value is not None}
        self.bound: dict[_C.Side, StatedTensors] = {}
        self.hooks: dict[str, Callable[[], Any]] = {}
        # For a plan with a replay. The runtime asks whether they are set when it binds.
        self.replay: Replay | None = None
        self.rehearse: Rehearse | None = None
        self.watch: Callable[[], None] | None = None
        # The first that a callback has raised in this call, for the error that reports it.
        self.cause: Exception | None = None
        self._checks = {side: Check(plan, side, rank) for side in self.sides}
        self._statements = Statements(plan, rank)
        self.offloaded, self._managed = plan.offloaded, plan.managed
        self._optimizer: Any = None
        # Why the trainer could not catch up, for the refusal of this call.
        self._behind: Error | None = None
        # Whether the engine has inference tensors; None until a replay asks.
        self._inference: bool | None = None
        self._parts: list[tuple[str, contextlib.AbstractContextManager[None]]] = []
        self._users: dict[_C.Side, list[User]] = {_TRAIN: [], _ROLLOUT: []}

    def bind(self, optimizer: Any, hooks: Any, exclude: Exclude) -> None:
        State(optimizer)  # Refuses what is no optimizer now, while all ranks are binding.
        self._optimizer, self.hooks = optimizer, find_hooks(hooks)
        for side, value in self.sides.items():
            self.bound[side] = self._checks[side].bind(value, exclude)
        if _ROLLOUT in self.bound:
            self._statements.read(self.bound[_ROLLOUT])

    def catch_up(self, in_rollout: bool) -> None:
        """Finishes what the trainer has put off until its next forward.

        That may be collective, so it comes before anything that could make this rank refuse.
        """
        if trainer := self.bound.get(_TRAIN):
            self._behind = self._attempt(lambda: trainer.catch_up(in_rollout), "binding")[1]

    def find_replay(self) -> None:
        """Takes the replay that recording the engine's loader has left with its tensors."""
        if _ROLLOUT in self.bound and self.replay is None:
            recorded = replay_of(self.bound[_ROLLOUT].given.values())
            if recorded is not None:
                self.replay, self.rehearse = recorded.replay, recorded.rehearse

    def gpu(self) -> int:
        """The GPU that the trainer computes on, if FSDP keeps its shards on the host; else -1."""
        if _TRAIN in self.bound and _ROLLOUT not in self.bound:
            for tensor in self.bound[_TRAIN].dtensors.values():
                if tensor.device_mesh.device_type == "cuda":
                    return torch.cuda.current_device()
            for wrapper, _ in self.bound[_TRAIN].fsdp1:
                if wrapper.compute_device.type == "cuda":
                    return int(wrapper.compute_device.index)
        return -1

    def close(self) -> None:
        """Keeps what the way back from a rollout needs."""
        self.sides, self.bound, self._optimizer = {}, {}, None
        self.replay = self.rehearse = None
        self._statements.forget()

    def settle_guards(self, in_rollout: bool) -> None:
        """After a switch, guards the side whose memory is away, and no longer the other."""
        if in_rollout:
            unguard(self._users[_ROLLOUT], BY_SWITCH)
        else:
            unguard(self._users[_TRAIN], BY_SWITCH)
            self._users[_TRAIN] = []
            guard(self._users[_ROLLOUT], BY_SWITCH)

    # Callbacks that return a result and None, or None and the failure.

    def refresh(self, replace: Replace) -> tuple[None, Error | None]:
        return self._attempt(lambda: self._refresh(replace), "binding")

    def state(self) -> tuple[list[list[torch.Tensor]] | None, Error | None]:
        return self._attempt(self._train_state, "input")

    def hook(self, name: str) -> tuple[None, Error | None]:
        return self._attempt(lambda: call_hook(self.hooks[name]), "input")

    def deliver(self, batch: int, inboxes: dict[str, torch.Tensor]) -> tuple[None, Error | None]:
        def work() -> None:
            if self.replay is None:
                raise Error("the executor was closed meanwhile")
            with self._writing():
                self.replay(batch, inboxes)

        return self._attempt(work, "input")

    def try_out(
        self, batch: int, inboxes: dict[str, torch.Tensor]
    ) -> tuple[list[str] | None, Error | None]:
        def work() -> list[str]:
            if self.rehearse is None:
                raise Error("the executor was closed meanwhile")
            with self._writing():
                return [str(name) for name in self.rehearse(batch, inboxes)]

        return self._attempt(work, "input")

    def look_out(self) -> tuple[None, Error | None]:
        """The way back must be finished, whatever has failed."""
        if self.watch is None or "exit_rollout" in (part for part, _ in self._parts):
            return None, None
        return self._attempt(self.watch, "peer")

    def warn(self, text: str) -> tuple[None, Error | None]:
        return self._attempt(lambda: warnings.warn(text, stacklevel=5), "input")

    # Other callbacks.

    def begin(self, part: str) -> None:
        timer = timed(part)
        timer.__enter__()
        self._parts.append((part, timer))

    def end(self) -> None:
        self._parts.pop()[1].__exit__(None, None, None)

    def add_gloo(self, group: str, timeout: timedelta) -> None:
        add_gloo_to_named(group, timeout)

    def _attempt(self, work: Callable[[], _T], kind: Kind) -> tuple[_T | None, Error | None]:
        try:
            return work(), None
        except Exception as error:
            self.cause = self.cause or error
            return None, as_refusal(error, kind)

    def _writing(self) -> contextlib.AbstractContextManager[Any]:
        """The mode in which torch lets a replay write the engine's tensors."""
        if self._inference is None:
            tensors = self.bound[_ROLLOUT].given.values()
            self._inference = any(tensor.is_inference() for tensor in tensors)
        return torch.inference_mode() if self._inference else torch.no_grad()

    def _refresh(self, replace: Replace) -> None:
        """Looks every name up again, since a replaced parameter would otherwise go stale."""
        if self._behind:
            raise as_refusal(self._behind)
        for side, bound in self.bound.items():
            if not bound.is_current():
                now = self._read_again(side)
                replace(side, list(map(local_tensor, now.given.values())))
                self._inference = None
                self.bound[side] = now  # Last, so that an interruption has it done again.
            self._checks[side].check_masks(self.bound[side])
        if _ROLLOUT in self.bound:
            self._statements.check()
            # The runtime sees only local shards, and a DTensor has a counter of its own.
            torch.autograd.graph.increment_version(list(self.bound[_ROLLOUT].dtensors.values()))

    def _read_again(self, side: _C.Side) -> StatedTensors:
        bound, now = self.bound[side], self._checks[side].read(self.sides[side])
        if changed := now.given.keys() ^ bound.given.keys():
            names = ", ".join(sorted(name for _, name in changed))
            raise Error(
                f"{side.name} tensors have come or gone since they were bound: {names}; "
                "make a new executor",
                kind="binding",
            )
        if side == _ROLLOUT:
            self._statements.read(now)
        now.given = bound.given | now.given  # In the order in which they were bound.
        return now

    def _train_state(self) -> list[list[torch.Tensor]]:
        if self._managed and _ROLLOUT in self.bound:
            self._users[_ROLLOUT] = [*self.bound[_ROLLOUT].modules]
        if _TRAIN not in self.sides or not self.offloaded:
            return State().tensors()
        if _C.StateKind.optimizer in self.offloaded and self._optimizer is None:
            warnings.warn(
                "the plan counts on offloading the optimizer, but the executor has none; "
                "pass optimizer=",
                stacklevel=5,
            )
        state = State(self.sides[_TRAIN], self._optimizer)
        modules = state.modules if _C.StateKind.weights in self.offloaded else []
        self._users[_TRAIN] = [*modules, *state.optimizers]
        guard(self._users[_TRAIN], BY_SWITCH)  # Already, since the engine's hooks may reach them.
        return state.tensors()


def as_refusal(error: Exception, kind: Kind = "binding") -> Error:
    """A local failure, in the form that the runtime passes on to every rank."""
    if isinstance(error, Error):
        return Error(str(error), error.kind, error.peers)  # Without the traceback's references.
    full = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return Error(f"{type(error).__name__}: {error}", "memory" if full else kind)
