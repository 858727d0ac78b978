"""Times collective work and measures its memory, for `reshard bench`."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from reshard.commands._launch import progress


def mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def wait_for_all(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    dist.all_reduce(torch.zeros(1))


def time_in_turn(
    methods: dict[str, Callable[[], object]], repeats: int, device: torch.device
) -> dict[str, dict[str, float]]:
    """Times each method from barrier to barrier. They take turns, so that noise hits all alike."""
    seconds = torch.zeros(len(methods), repeats, dtype=torch.float64)
    for repeat in progress(range(repeats), "timing"):
        for index, method in enumerate(methods.values()):
            wait_for_all(device)
            start = time.perf_counter()
            method()
            wait_for_all(device)
            seconds[index, repeat] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return {
        name: {"seconds": statistics.median(row), "min_seconds": min(row), "max_seconds": max(row)}
        for name, row in zip(methods, seconds.tolist(), strict=True)
    }


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+) kB", status)[0])


class ExtraMemory:
    """How far this rank's memory has risen, at its highest, since the object was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        gc.collect()
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._start = self._device_bytes()
        else:
            # Free heap that is still resident would hide later allocations.
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
            self._start = _status_bytes("VmRSS")

    def _device_bytes(self) -> int:
        # The driver's count has staging and NCCL's buffers, and torch's cache keeps its peak.
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free

    def peak(self) -> int:
        on_gpu = self._device.type == "cuda"
        return max(0, (self._device_bytes() if on_gpu else _status_bytes("VmHWM")) - self._start)
