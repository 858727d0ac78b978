"""Keeps track of what of a vLLM worker's memory is asleep, whoever has asked for that."""

import glob
from fnmatch import fnmatchcase
from typing import Any

from reshard._errors import Error
from reshard.engines._worker import CACHE, WEIGHTS, Worker
from reshard.trainers._modules import listed


class Sleep:
    """Takes the place of the worker's `sleep`, `wake_up` and `discard`, and skips what is done.

    A switch sleeps and wakes inside the worker, in the plan's order. The engine is told
    afterwards, by calls that reach the worker a second time.
    """

    def __init__(self, state: Worker, worker: Any) -> None:
        self._state, self._config = state, worker.model_config
        self._sleep, self._wake_up = worker.sleep, worker.wake_up
        self._discard = getattr(worker, "discard", None)
        worker.sleep, worker.wake_up, worker.discard = (
            self._on_sleep,
            self._on_wake,
            self._on_discard,
        )
        # An idle data-parallel engine steps along, even in a pause, until it knows of a sleep.
        step = worker.execute_dummy_batch
        worker.execute_dummy_batch = lambda *given, **named: (
            None if state.asleep else step(*given, **named)
        )
        # None for a release that cannot keep single parameters through a sleep.
        self._asked = getattr(self._config, "sleep_preserve_parameter_names", None)
        self._preserved = ["draft.*"]
        # What has been kept through every sleep that discarded weights, if there was one.
        self._survivors: set[str] | None = None

    @property
    def has_discarded(self) -> bool:
        return self._survivors is not None and "*" not in self._survivors

    def preserve(self, patterns: list[str]) -> None:
        """Has later sleeps keep the parameters that no sync would bring back."""
        self._preserved = patterns

    def preserve_unsent(self, names: list[str]) -> None:
        if self.has_discarded and self._asked is not None:
            kept = [*self._asked, *(self._survivors or ())]
            if lost := [name for name in names if not any(fnmatchcase(name, p) for p in kept)]:
                raise Error(
                    f"a sleep at level 2 has discarded {listed(lost)}, which the trainer does not "
                    "have; restart the server, and let it sleep at level 1 until it is connected"
                )
        self._preserved += map(glob.escape, names)

    def sleep(self, discards: bool) -> None:
        self._on_sleep(level=2 if discards else 1)

    def _on_sleep(self, level: int = 1) -> None:
        if len(self._state.asleep) == 2:
            return
        if self._asked is None:  # Such a release unmaps all of its memory, mapped or not.
            self._on_wake()
        if level == 2 and "*" not in self._preserved:
            self._state.whole = False
            kept = set(self._preserved)
            self._survivors = kept if self._survivors is None else self._survivors & kept
        else:
            level = 1
        if self._asked is not None:
            self._config.sleep_preserve_parameter_names = [*self._asked, *self._preserved]
        try:
            self._sleep(level=level)
        finally:
            if self._asked is not None:
                self._config.sleep_preserve_parameter_names = self._asked
        self._state.asleep = {WEIGHTS, CACHE}

    def _on_wake(self, tags: list[str] | None = None) -> None:
        if due := sorted(self._state.asleep.intersection(tags or (WEIGHTS, CACHE)), reverse=True):
            self._wake_up(tags=due)
            self._state.asleep.difference_update(due)

    def _on_discard(self, tags: tuple[str, ...]) -> None:
        if self._discard is not None:
            self._discard(tags)
            self._state.asleep.update({WEIGHTS, CACHE}.intersection(tags))
            self._state.whole &= WEIGHTS not in tags
