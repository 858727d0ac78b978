"""A version on its way."""

import copy
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from reshard._errors import Error

if TYPE_CHECKING:
    from reshard._executor import Stats


class Pending:
    """What `Executor.start` returns."""

    def __init__(self, is_ready: Callable[[], bool], commit: Callable[[], "Stats"]) -> None:
        self._is_ready, self._commit = is_ready, commit
        self._outcome: Stats | Error | None = None
        self._committing = threading.Lock()

    def ready(self) -> bool:
        """Whether `commit` has no more to wait for from the other side. It never blocks."""
        if self._outcome is not None:
            return True
        return not self._committing.locked() and self._is_ready()

    def commit(self) -> "Stats":
        """The trainer waits until the version is sent. An engine waits for it, and writes it.

        All ranks of an engine call it. Another call gives the same result, and does nothing.
        """
        if self._outcome is None:
            if not self._committing.acquire(blocking=False):
                raise Error("another thread is committing this version")
            try:
                self._outcome = self._commit()
            except BaseException as error:
                # A copy has no traceback, which would keep the caller's frames alive.
                self._outcome = (
                    copy.copy(error)
                    if isinstance(error, Error)
                    else Error("this commit was interrupted")
                )
                raise
        if isinstance(self._outcome, Error):
            raise copy.copy(self._outcome)
        return self._outcome


class Latest:
    """The last `Pending`, held weakly: it refers to its executor, which would then linger."""

    def __init__(self) -> None:
        self._find: Callable[[], Pending | None] = lambda: None

    def remember(self, pending: Pending) -> None:
        self._find = weakref.ref(pending)

    def end(self, outcome: "Stats | None" = None) -> None:
        """Unless it is committed, its commit will return `outcome`, or without one raise."""
        if (pending := self._find()) and pending._outcome is None:
            pending._outcome = outcome or Error("a later call has taken the place of this start")
