"""The memory part of `reshard bench`: the speed of offloading, and the peak of a whole switch."""

import argparse
import itertools
import mmap
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from reshard._compile import compile
from reshard._executor import Executor
from reshard._native import _C
from reshard._plan import Plan
from reshard.commands._launch import progress
from reshard.commands._measure import from_all_ranks, mib, time_in_turn
from reshard.commands._pieces import allocate_poisoned, local_tensors
from reshard.memory._memory_log import log_memory
from reshard.memory._offload import offload, reload, trim_host_memory

# The first fills the arena, and the allocators settle over the next.
_WARM_UP_CYCLES = 3
_PEAK_LABELS = {
    "measured_bytes": "measured at the allocator",
    "planned_bytes": "planned",
    "bound_bytes": "larger side + largest rollout tensor + staging",
    "both_sides_bytes": "both sides whole",
}


class Managed(NamedTuple):
    """A plan that offloads weights while it fills managed rollout memory."""

    plan: Plan
    # Its peak in tensors and staging, which is all that an allocator sees.
    planned_bytes: int


def compile_managed(model: str, flags: dict[str, Any]) -> Managed:
    flags = flags | {"offload": "weights", "rollout_memory": "managed", "train_state": "none"}
    # On CUDA, the fullest rank may be the one with the most connections.
    on_cpu: dict[str, Any] = flags | {"device": "cpu"}
    explained = compile(model, **on_cpu).explain()
    parts = explained["peak_device_parts"]
    unseen = parts["connections"] + parts["tables"] + parts["allocator"]
    return Managed(compile(model, **flags), explained["peak_device_bytes"] - unseen)


class _PerTensor:
    """The usual way: a fresh host tensor for each, copied out and back."""

    def __init__(self, tensors: list[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = [tensor.clone() for tensor in tensors], device

    def __call__(self) -> None:
        for device in ("cpu", self._device):
            for tensor in self._tensors:
                tensor.data = tensor.to(device, non_blocking=True, copy=True)


class _PlainCopy:
    """One copy out and one back, between buffers that are already in use."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type == "cuda":
            self._host = torch.zeros(size, dtype=torch.uint8, pin_memory=True)
        else:
            pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            pages.madvise(mmap.MADV_HUGEPAGE)  # As the arena has.
            self._host = torch.frombuffer(pages, dtype=torch.uint8)
        self._device = torch.ones(size, dtype=torch.uint8, device=device)

    def __call__(self) -> None:
        self._host.copy_(self._device, non_blocking=True)
        self._device.copy_(self._host, non_blocking=True)


def _bench_offload(
    tensors: list[torch.Tensor], device: torch.device, repeats: int, cycles: int
) -> dict[str, Any]:
    """Times an offload and a reload of `tensors`, and finds how `cycles` of them grow the host."""

    def cycle() -> None:
        offload(tensors)
        reload(tensors)

    size = sum(tensor.nbytes for tensor in tensors)
    methods: dict[str, Callable[[], object]] = {
        "reshard": cycle,
        "per_tensor": _PerTensor(tensors, device),
        "copy": _PlainCopy(max(size, 1), device),
    }
    time_in_turn(methods, _WARM_UP_CYCLES, device)
    results = time_in_turn(methods, repeats, device)
    methods.clear()
    cycle()
    before = log_memory("before cycles")["rss"]
    for _ in progress(range(cycles), "cycles"):
        cycle()
    growth = log_memory("after cycles")["rss"] / before - 1
    trim_host_memory()
    return {
        "bytes": sum(from_all_ranks(size)),
        "methods": results,
        "cycles": cycles,
        "host_growth": max(from_all_ranks(growth)),
    }


def switch_peak(bind: Callable[[], Executor], device: torch.device) -> int:
    """The most bytes that are allocated on the device during a switch there and back.

    It counts what `bind` allocates and the executor's own memory, and nothing from before.
    """

    def switch() -> None:
        executor.enter_rollout()
        executor.exit_rollout()

    def requested(moment: str) -> int:
        # Before the allocator rounds, for which a plan has an allowance of its own.
        return torch.cuda.memory_stats(device).get(f"requested_bytes.all.{moment}", 0)

    on_gpu = device.type == "cuda"
    start = requested("current") if on_gpu else 0
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it calls the lack of a GPU an error.
    # On the CPU, only the profiler hears from torch's allocator.
    with torch.autograd.profiler.profile(profile_memory=True) as profile, bind() as executor:
        switch()  # Before the first, a managed rollout is still whole.
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(device)
        with torch.profiler.record_function("measured"):
            switch()
        own = executor._native.device_bytes
    if on_gpu:
        return own + requested("peak") - start
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    first = next(index for index, event in enumerate(events) if event.name() == "measured")
    changes = (event.nbytes() if event.name() == "[memory]" else 0 for event in events)
    return own + max(list(itertools.accumulate(changes))[first:])


def _bench_peak(managed: Managed, device: torch.device, transport: Any) -> dict[str, int]:
    plan, planned = managed
    layouts = _C.Plan(plan.data)
    sides = {side: local_tensors(layouts, side, dist.get_rank()) for side in ("train", "rollout")}
    train, rollout = ([t.shape.numel() * t.dtype.itemsize for t in side] for side in sides.values())

    def bind() -> Executor:
        chunks = [allocate_poisoned(side, device) or None for side in sides.values()]
        return Executor(plan, train=chunks[0], rollout=chunks[1], transport=transport)

    measured = switch_peak(bind, device)
    bound = max(sum(train), sum(rollout)) + max(rollout, default=0) + layouts.staging_bytes
    return {
        "measured_bytes": max(from_all_ranks(measured)),
        "planned_bytes": planned,
        "both_sides_bytes": max(from_all_ranks(sum(train) + sum(rollout))),
        "bound_bytes": max(from_all_ranks(bound)),
    }


def bench_memory(
    managed: Managed, weights: list[torch.Tensor], device: torch.device, options: argparse.Namespace
) -> dict[str, Any]:
    return {
        "offload": _bench_offload(weights, device, options.repeats, options.cycles),
        "peak": _bench_peak(managed, device, options.transport),
    }


def format_memory(report: dict[str, Any]) -> list[str]:
    moves, peak = report["offload"], report["peak"]
    lines = [
        "",
        f"Offload and reload of the trainer's {mib(moves['bytes'])}",
        f"{'':12}{'median ms':>10}{'x copy':>9}",
    ]
    for name, result in moves["methods"].items():
        ratio = result["seconds"] / moves["methods"]["copy"]["seconds"]
        lines.append(f"{name:12}{result['seconds'] * 1e3:10.1f}{ratio:9.2f}")
    return [
        *lines,
        f"{moves['cycles']} more cycles change host memory by {moves['host_growth']:+.2%}.",
        "",
        "Peak on a rank, when weights are offloaded as managed rollout memory fills",
        *(f"{label:48}{mib(peak[key]):>14}" for key, label in _PEAK_LABELS.items()),
    ]
