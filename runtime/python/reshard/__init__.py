"""Moves LLM weights from a trainer's layout to a rollout engine's, by a compiled plan."""

import importlib
from typing import TYPE_CHECKING, Any

from reshard._compile import compile
from reshard._errors import Error
from reshard._layout import Layout
from reshard._plan import Plan

if TYPE_CHECKING:
    from reshard._executor import Executor as Executor
    from reshard._executor import Stats as Stats
    from reshard._layout_of import layout_of as layout_of
    from reshard._memory_log import log_memory as log_memory
    from reshard._memory_log import set_memory_log as set_memory_log
    from reshard._memory_log import timed as timed
    from reshard._memory_log import timers as timers
    from reshard._offload import offload as offload
    from reshard._offload import reload as reload
    from reshard._offload import resident as resident
    from reshard._offload import trim_host_memory as trim_host_memory
    from reshard._offload import wait_for_offload as wait_for_offload
    from reshard._startup import frozen_copy as frozen_copy
    from reshard._startup import staggered as staggered
    from reshard._trace import trace_layout as trace_layout

# Names that need torch, which is imported only when one of them is first used.
_LAZY = {
    "Executor": "_executor",
    "Stats": "_executor",
    "layout_of": "_layout_of",
    "trace_layout": "_trace",
    "frozen_copy": "_startup",
    "log_memory": "_memory_log",
    "offload": "_offload",
    "reload": "_offload",
    "resident": "_offload",
    "set_memory_log": "_memory_log",
    "staggered": "_startup",
    "timed": "_memory_log",
    "timers": "_memory_log",
    "trim_host_memory": "_offload",
    "wait_for_offload": "_offload",
}

__all__ = ["Error", "Layout", "Plan", "compile"]
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'reshard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"reshard.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
