"""What the core needs from one worker process of an engine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from reshard._tensors import Side
from reshard.layouts._trace import record_live
from reshard.layouts.recording._record import Recording
from reshard.layouts.recording._values import Value
from reshard.layouts.recording._watch import Loader

WEIGHTS, CACHE = "weights", "kv_cache"


class Facts(NamedTuple):
    """What a trainer has to know before it can plan."""

    # The model's name or folder, for messages, and the values of its config.json.
    model: str
    config: dict[str, Any]
    can_sleep: bool = False
    weight_bytes: int = 0
    cache_bytes: int = 0
    # The names of the LoRA adapters that it serves.
    adapters: Sequence[str] = ()


class Request(NamedTuple):
    """What the trainer will send."""

    # The checkpoint that it would save, in each likely form.
    forms: Callable[[], Iterator[Mapping[str, Value]]]
    is_excluded: Callable[[str], bool]
    # For factors alone: the adapter that takes them, and the scale of each module.
    adapter: str | None
    scales: dict[str, float]


class Worker(ABC):
    """An adapter translates these calls into its engine's. `side` and `load` are what is synced."""

    side: Side
    load: Loader

    def __init__(self, index: int, count: int, device: torch.device) -> None:
        # A number that no other worker of its server has, and how many there are at least.
        self.index, self.count, self.device = index, count, device
        # Which of WEIGHTS and CACHE have no memory.
        self.asleep: set[str] = set()
        # False from when weights are discarded or overwritten until a sync is complete.
        self.whole = True

    @abstractmethod
    def facts(self) -> Facts: ...

    def record(self, request: Request) -> Recording:
        """May first choose another `side` and `load`, or refuse."""
        with self.as_loaded():
            return record_live(self.side, self.load, request.forms(), request.is_excluded)

    def as_loaded(self) -> contextlib.AbstractContextManager[None]:
        """Gives the tensors the shapes that the loader expects, and puts them back afterwards."""
        return contextlib.nullcontext()

    def check(self, audits: bool) -> None:  # noqa: B027
        """Raises if a sync, or an audit, could not start. The engine may be generating."""

    @abstractmethod
    def after_update(self) -> None:
        """Does what the engine does after a load. It is called inside `as_loaded`."""

    def wake(self, part: str) -> None:
        """Gives memory to a part that is in `asleep`, and takes it out of that."""
        raise NotImplementedError

    def sleep(self) -> None:
        """Frees both parts, and puts them in `asleep`. Weights that are `whole` must survive."""
        raise NotImplementedError

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        """Lets the weights be read, and leaves the engine as it was."""
        if WEIGHTS not in self.asleep:
            yield
            return
        self.wake(WEIGHTS)
        try:
            yield
        finally:
            self.sleep()

    def sleep_until_sync(self) -> None:
        """Sleeps with no copy of the weights, which the next sync replaces anyway."""
        self.whole = False
        self.sleep()
