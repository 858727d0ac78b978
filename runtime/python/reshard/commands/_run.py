"""`reshard run`: tries a plan on a real checkpoint."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from reshard._errors import Error
from reshard._executor import Executor
from reshard._native import _C
from reshard._plan import Plan
from reshard.commands._checkpoint import Checkpoint, find_files
from reshard.commands._emulation import NO_TIMINGS, is_emulated
from reshard.commands._launch import add_rank_options, launch, progress
from reshard.commands._measure import from_all_ranks, mib
from reshard.commands._pieces import (
    LocalTensor,
    allocate,
    allocate_poisoned,
    as_bytes,
    local_tensors,
)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="reshard run",
        description="Loads a checkpoint into a plan's train layout, runs the plan, and checks "
        "every rollout tensor. Starts local ranks unless it is under torchrun.",
    )
    parser.add_argument("plan", help="a file from `reshard compile`")
    parser.add_argument(
        "--checkpoint", required=True, help="a folder of safetensors files, or a hub id"
    )
    parser.add_argument("--trace", metavar="FILE", help="write a Chrome trace of the run")
    add_rank_options(parser)
    options = parser.parse_args(argv)

    plan = Plan.load(options.plan)
    layouts = _C.Plan(plan.data)
    files = find_files(options.checkpoint)
    Checkpoint(files, layouts)  # Refuses the wrong one before any rank starts.
    served = plan.explain()["served_ranks"] if layouts.replicas else layouts.rollout.ranks
    launch(_run_rank, layouts.world_size, options.device, plan, served, files, options)
    return 0


def _write_trace(path: Path, own_events: list[dict[str, Any]]) -> None:
    events = [event for events in from_all_ranks(own_events) for event in events]
    try:
        if dist.get_rank() == 0:
            path.write_text(json.dumps({"traceEvents": events}))
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _run_rank(
    device: torch.device,
    plan: Plan,
    served: list[int],
    files: list[Path],
    options: argparse.Namespace,
) -> None:
    rank, layouts = dist.get_rank(), _C.Plan(plan.data)
    checkpoint = Checkpoint(files, layouts)

    def load(tensor: LocalTensor) -> torch.Tensor:
        return tensor.build(lambda piece: checkpoint.read(piece, tensor.dtype), device)

    train = allocate(progress(local_tensors(layouts, "train", rank), "loading"), load)
    targets = local_tensors(layouts, "rollout", rank) if rank in served else []
    rollout = allocate_poisoned(targets, device)
    seconds, received, events = 0.0, 0, []
    if layouts.replicas and not train and not rollout:
        dist.all_reduce(torch.zeros(1))
    else:
        with Executor(
            plan, train=train or None, rollout=rollout or None, transport=options.transport
        ) as executor:
            dist.all_reduce(torch.zeros(1))
            stats = executor.run(trace=bool(options.trace))
        seconds, received, events = stats.seconds, stats.bytes_received, stats.trace
    if options.trace:
        _write_trace(Path(options.trace), events)
    wrong = [
        f"{tensor.name} on rank {rank}"
        for tensor in progress(targets, "checking")
        if not torch.equal(as_bytes(tensor.find(rollout)), as_bytes(load(tensor)))
    ]

    if wrong := [name for names in from_all_ranks(wrong) for name in names]:
        message = f"{len(wrong)} rollout tensors differ from the checkpoint, first {wrong[0]}"
        raise Error(message, kind="mismatch")
    times, sizes, counts = zip(*from_all_ranks((seconds, received, len(targets))), strict=True)
    if rank == 0:
        print(f"{layouts.model}: {layouts.train.label} -> {layouts.rollout.label}")
        print(f"{mib(sum(sizes))} moved between {len(counts)} {device.type} ranks", end=" ")
        print(f"({NO_TIMINGS})" if is_emulated(device) else f"in {max(times) * 1e3:.1f} ms")
        print(f"All {sum(counts)} rollout tensors equal the checkpoint.")
