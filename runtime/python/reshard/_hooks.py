"""The functions through which an engine sleeps, wakes and learns of new weights."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from reshard._errors import Error

NAMES = ("wake_weights", "after_update", "wake_cache", "sleep")
_EXPECTED = f"expected a mapping or an object with any of {', '.join(NAMES)}"


class Hooks:
    def __init__(self, hooks: Any, rank: int) -> None:
        if not isinstance(hooks, Mapping):
            if hooks is not None and not any(hasattr(hooks, name) for name in NAMES):
                raise Error(f"hooks is a {type(hooks).__name__} with no hook; {_EXPECTED}")
            hooks = {name: getattr(hooks, name, None) for name in NAMES}
        for name, hook in hooks.items():
            if name not in NAMES:
                raise Error(f"unknown hook {name!r}; {_EXPECTED}")
            if hook is not None and not callable(hook):
                raise Error(f"hook {name} is a {type(hook).__name__}; expected a function")
        self._functions = dict(hooks)
        self._rank = rank

    def call(self, name: str) -> None:
        function = self._functions.get(name)
        try:
            if function is not None and inspect.isawaitable(result := function()):
                if inspect.iscoroutine(result):
                    result.close()
                raise Error("it is asynchronous, but a hook must be done when it returns")
        except Exception as error:
            failure = step_error(f"hook {name}", self._rank, error)
            # Whatever the engine derives from its new weights may be stale.
            failure.weights_intact = name != "after_update"
            raise failure from error


def step_error(step: str, rank: int, error: Exception) -> Error:
    """Names the step and the rank at which `error` arose."""
    message = f"{step} failed on rank {rank}: "
    if isinstance(error, Error):
        return Error(message + str(error), error.kind, [rank])
    full = isinstance(error, MemoryError | torch.OutOfMemoryError)
    return Error(f"{message}{type(error).__name__}: {error}", "memory" if full else "input", [rank])
