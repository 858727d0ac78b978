"""Answers `/plugin_weight_update` for reshard, in SGLang's front end and in its schedulers.

A platform's handler would run only between `/begin_weight_update` and `/end_weight_update`. The
end repacks all weights whether or not they were written, which spoils some, and each of the three
waits for all requests to finish. So these hooks answer before SGLang asks for either.
"""

import json
from collections.abc import Callable
from typing import Any

from reshard._errors import Error
from reshard.engines._releases import require
from reshard.engines.sglang import HANDLER, TESTED

_FRONT_END = "sglang.srt.managers.tokenizer_control_mixin:TokenizerControlMixin"
_SCHEDULER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"


def install() -> None:
    hooks = {
        f"{_FRONT_END}.plugin_weight_update": _in_front_end,
        f"{_SCHEDULER}.plugin_weight_update": _in_scheduler,
    }
    plugins = "sglang.srt.plugins.hook_registry"
    registry, around, *_ = require(
        "sglang", TESTED, f"{plugins}:HookRegistry", f"{plugins}:HookType.AROUND", *hooks
    )
    for target, hook in hooks.items():
        registry.register(target.replace(":", "."), hook, around)


async def _in_front_end(
    original: Callable[..., Any], manager: Any, obj: Any, request: Any = None
) -> Any:
    if obj.handler != HANDLER:
        return await original(manager, obj, request)
    manager.auto_create_handle_loop()
    # One from each data-parallel replica.
    replies = await manager.plugin_weight_update_communicator(obj)
    if failures := [reply for reply in replies if not reply.success]:
        return failures[0]
    status = json.loads(replies[0].message)
    # Each of several front ends would see only its own requests.
    if obj.payload.get("wait") and manager.tokenizer_ipc_name is None:
        async with manager.is_pause_cond:
            was_paused, manager.is_pause = manager.is_pause, True
        if status.get("generates") and not was_paused:
            async with manager.model_update_lock.writer_lock:  # Each request holds it as a reader.
                pass
        status["waited"] = True
    return _reply(status)


def _in_scheduler(original: Callable[..., Any], manager: Any, request: Any) -> Any:
    """Never raises, since that would end the server."""
    if request.handler != HANDLER:
        return original(manager, request)
    try:
        from reshard.engines.sglang._worker import obey

        return _reply(obey(manager, request.payload.get("command")))
    except Error as error:
        return _reply({"refusal": str(error)})
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        return _reply({"refusal": f"{cause}; reshard is tested with sglang {TESTED}"})


def _reply(status: dict[str, Any]) -> Any:
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(status))
