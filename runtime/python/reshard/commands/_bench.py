"""`reshard bench`: times a switch beside the usual ways of doing it, on random weights."""

import argparse
import functools
import json
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from reshard._compile import compile
from reshard._errors import Error
from reshard._executor import Executor
from reshard._native import _C
from reshard._plan import Plan
from reshard.commands._baselines import Floor, Gather, PointToPoint, Workload
from reshard.commands._bench_background import bench_background, compile_plans
from reshard.commands._bench_memory import Managed, bench_memory, compile_managed, format_memory
from reshard.commands._emulation import NO_TIMINGS, is_emulated
from reshard.commands._launch import add_rank_options, launch, progress
from reshard.commands._measure import ExtraMemory, from_all_ranks, mib, time_in_turn
from reshard.commands._pieces import (
    LocalTensor,
    allocate,
    allocate_poisoned,
    as_bytes,
    each_tensor,
    local_tensors,
    poison,
)

_BASELINES: dict[str, Callable[[Workload], Callable[[], None]]] = {
    "p2p": PointToPoint,
    "gather": Gather,
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got {text!r}")
    return int(text)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="reshard bench",
        description="Times a switch on random weights, beside gathering whole tensors, "
        "shard-to-shard sends and a local copy. Starts local ranks unless it is under torchrun.",
    )
    parser.add_argument("model", help="a config.json, its folder, or a hub id")
    parser.add_argument("--train", required=True, metavar="LAYOUT")
    parser.add_argument("--rollout", required=True, metavar="LAYOUT")
    for name in ("placement", "staging", "cluster"):
        parser.add_argument(f"--{name}", help="as for `reshard compile`")
    parser.add_argument("--repeats", type=_count, default=7, help="timed runs of each (default 7)")
    parser.add_argument("--skip", action="append", default=[], choices=[*_BASELINES, "memory"])
    parser.add_argument(
        "--cycles",
        type=_count,
        default=10,
        help="offloads over which growth is measured (default 10)",
    )
    parser.add_argument(
        "--background", action="store_true", help="time a background sync's stalls instead"
    )
    parser.add_argument(
        "--delta", action="store_true", help="the same, and the deltas of real AdamW steps"
    )
    parser.add_argument(
        "--lr", type=float, nargs="+", default=[1e-6, 1e-5], help="of those (default 1e-6 1e-5)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    add_rank_options(parser)
    options = parser.parse_args(argv)

    names = ("train", "rollout", "placement", "staging", "cluster", "device")
    flags = {name: getattr(options, name) for name in names}
    if in_background := options.background or options.delta:
        flags["placement"] = flags["placement"] or "separate"
    plan = compile(options.model, **flags)
    layouts = _C.Plan(plan.data)
    if any(tensor.role != "weight" for tensor in layouts.tensors()):
        raise Error("the baselines neither quantise nor merge LoRA; try the layouts without those")
    if in_background:
        plans = compile_plans(options.model, flags, options.delta)
        launch(bench_background, layouts.world_size, options.device, plans, options)
        return 0
    managed = None if "memory" in options.skip else compile_managed(options.model, flags)
    launch(_bench_rank, layouts.world_size, options.device, plan, managed, options)
    return 0


def _make_workload(plan: _C.Plan, device: torch.device) -> Workload:
    shapes = {tensor.name: tensor.shape for tensor in plan.tensors()}

    @functools.lru_cache(maxsize=4)
    def random(name: str) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return torch.empty(shapes[name], device=device).uniform_(-1, 1, generator=generator)

    def make(tensor: LocalTensor) -> torch.Tensor:
        return tensor.build(lambda piece: piece.cut(random(piece.tensor)), device)

    train = allocate(progress(local_tensors(plan, "train", dist.get_rank()), "weights"), make)
    rollout = allocate_poisoned(local_tensors(plan, "rollout", dist.get_rank()), device)
    return Workload(plan, device, train, rollout)


def _compare(name: str, method: Callable[[], object], work: Workload) -> None:
    """Checks that a baseline writes the bytes that the rollout holds now."""
    expected = [as_bytes(tensor).to("cpu", copy=True) for tensor in each_tensor(work.rollout)]
    poison(work.rollout)
    _zero_padding(work)
    method()
    actual = (as_bytes(tensor).cpu() for tensor in each_tensor(work.rollout))
    if not all(from_all_ranks(all(map(torch.equal, actual, expected)))):
        raise Error(f"reshard and the {name} baseline give different weights", kind="mismatch")


def _zero_padding(work: Workload) -> None:
    """The baselines, like the code they stand for, leave padding as the engine made it."""
    for tensor in local_tensors(work.plan, "rollout", dist.get_rank()):
        if sum(len(piece.rows) * len(piece.cols) for piece in tensor.pieces) < tensor.shape.numel():
            tensor.find(work.rollout).copy_(
                tensor.build(lambda _: torch.tensor(torch.nan), work.device)
            )


def _bench_switch(plan: Plan, work: Workload, options: argparse.Namespace) -> dict[str, Any]:
    memory = ExtraMemory(work.device)
    with Executor(
        plan, train=work.train or None, rollout=work.rollout or None, transport=options.transport
    ) as executor:
        received = [executor.run().bytes_received for _ in range(2)][-1]
        extra = {"reshard": memory.peak()}
        methods: dict[str, Callable[[], object]] = {"reshard": executor.run}
        for name in progress([name for name in _BASELINES if name not in options.skip], "checking"):
            memory = ExtraMemory(work.device)
            methods[name] = _BASELINES[name](work)
            methods[name]()
            extra[name] = memory.peak()
            _compare(name, methods[name], work)
        methods["floor"] = Floor(work)
        results = time_in_turn(methods, options.repeats, work.device)
    for name, result in results.items():
        result["floor_ratio"] = result["seconds"] / results["floor"]["seconds"]
        if name in extra:
            result["extra_bytes"] = max(from_all_ranks(extra[name]))
    return {"bytes_moved": sum(from_all_ranks(received)), "methods": results}


def _bench_rank(
    device: torch.device, plan: Plan, managed: Managed | None, options: argparse.Namespace
) -> None:
    layouts = _C.Plan(plan.data)
    work = _make_workload(layouts, device)
    report = {
        "model": layouts.model,
        "train": options.train,
        "rollout": options.rollout,
        "ranks": layouts.world_size,
        "device": device.type,
        "emulated": is_emulated(device),
        "threads": torch.get_num_threads(),
        "repeats": options.repeats,
        "staging_bytes": layouts.staging_bytes,
        "rollout_bytes": sum(from_all_ranks(sum(t.nbytes for t in each_tensor(work.rollout)))),
        **_bench_switch(plan, work, options),
    }
    if managed is not None:
        work.rollout.clear()
        report |= bench_memory(managed, list(each_tensor(work.train)), device, options)
    if report["emulated"]:
        report["warning"] = NO_TIMINGS
    if dist.get_rank() == 0:
        print(json.dumps(report, indent=2) if options.json else _format(report))


def _format(report: dict[str, Any]) -> str:
    lines = [
        "{model}: {train} -> {rollout}, on {ranks} {device} ranks".format_map(report),
        f"{mib(report['rollout_bytes'])} of rollout weights, {mib(report['bytes_moved'])} of them "
        f"from other ranks; staging {mib(report['staging_bytes'])}",
        *([f"Warning: {report['warning']}."] if "warning" in report else []),
        "",
        f"{'':8}{'median ms':>10}{'range':>18}{'x floor':>9}{'extra memory':>15}",
    ]
    for name, result in report["methods"].items():
        spread = f"{result['min_seconds'] * 1e3:.1f}-{result['max_seconds'] * 1e3:.1f}"
        extra = mib(result["extra_bytes"]) if "extra_bytes" in result else "-"
        lines.append(
            f"{name:8}{result['seconds'] * 1e3:10.1f}{spread:>18}"
            f"{result['floor_ratio']:9.2f}{extra:>15}"
        )
    if compared := [name for name in _BASELINES if name in report["methods"]]:
        lines += ["", f"reshard's weights equal those of {' and '.join(compared)}, bit for bit."]
    if "offload" in report:
        lines += format_memory(report)
    return "\n".join(lines)
