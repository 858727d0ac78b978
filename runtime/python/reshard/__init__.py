"""Moves LLM weights from a trainer's layout to a rollout engine's, by a compiled plan."""

import importlib
from typing import TYPE_CHECKING, Any

from reshard._compile import compile
from reshard._errors import Error
from reshard._pending import Pending
from reshard._plan import Plan
from reshard._version import __version__ as __version__
from reshard.layouts._layout import Layout

if TYPE_CHECKING:
    from reshard._connect import connect as connect
    from reshard._executor import Executor as Executor
    from reshard._executor import Stats as Stats
    from reshard.layouts._layout_of import layout_of as layout_of
    from reshard.layouts._trace import trace_layout as trace_layout
    from reshard.memory._memory_log import log_memory as log_memory
    from reshard.memory._memory_log import set_memory_log as set_memory_log
    from reshard.memory._memory_log import timed as timed
    from reshard.memory._memory_log import timers as timers
    from reshard.memory._offload import offload as offload
    from reshard.memory._offload import reload as reload
    from reshard.memory._offload import resident as resident
    from reshard.memory._offload import trim_host_memory as trim_host_memory
    from reshard.memory._offload import wait_for_offload as wait_for_offload
    from reshard.memory._startup import frozen_copy as frozen_copy
    from reshard.memory._startup import staggered as staggered

# Names that need torch, which is imported only when one of them is first used.
_LAZY = {
    "Executor": "_executor",
    "Stats": "_executor",
    "connect": "_connect",
    "layout_of": "layouts._layout_of",
    "trace_layout": "layouts._trace",
    "frozen_copy": "memory._startup",
    "log_memory": "memory._memory_log",
    "offload": "memory._offload",
    "reload": "memory._offload",
    "resident": "memory._offload",
    "set_memory_log": "memory._memory_log",
    "staggered": "memory._startup",
    "timed": "memory._memory_log",
    "timers": "memory._memory_log",
    "trim_host_memory": "memory._offload",
    "wait_for_offload": "memory._offload",
}

__all__ = ["Error", "Layout", "Pending", "Plan", "compile"]
__all__ += _LAZY


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'reshard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"reshard.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
