"""Gives verl a CPU platform. Its processes find this by VERL_USE_EXTERNAL_MODULES."""

import contextlib
import os
import types

import torch.distributed as dist
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


def nothing(*_, **__):
    pass


class DeviceId(str):
    """verl uses a device's id both as a device, and as the index in a device's name."""

    def __format__(self, _):
        return "0"


class Platform(PlatformCUDA):
    """Ray still hands out GPUs, which are only numbers to it."""

    device_name = "cpu"
    device_module = types.SimpleNamespace(
        is_available=lambda: False,
        mem_get_info=lambda: (0, 0),
        **dict.fromkeys(["empty_cache", "ipc_collect", "set_device", "synchronize"], nothing),
        **dict.fromkeys(["memory_allocated", "max_memory_allocated"], int),
        **dict.fromkeys(["memory_reserved", "max_memory_reserved"], int),
        get_device_name=lambda: "CPU",
    )
    empty_cache = set_allocator_settings = set_device = synchronize = is_ipc_supported = nothing
    nvtx_range = contextlib.nullcontext

    def current_device(self):
        return DeviceId("cpu")

    def communication_backend_name(self):
        return "gloo"


def init_process_group(backend=None, *, start=dist.init_process_group, **options):
    """verl would name the CPU twice, as the host and as the device."""
    return start("gloo" if backend == "cpu:gloo,cpu:gloo" else backend, **options)


set_platform(Platform())
dist.init_process_group = init_process_group
# verl has its FSDP engines registered for accelerators only.
os.environ["VERL_ENGINE_DEVICE"] = "cuda"
# FSDP1 insists on an accelerator to broadcast the first weights.
_init_utils._check_module_states_for_sync_module_states = nothing
