"""`reshard bench --background` and `--delta`: the bytes and the stalls of real training steps."""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from reshard._compile import compile
from reshard._errors import Error
from reshard._exchange import exchange
from reshard._executor import Executor
from reshard._native import _C
from reshard._plan import Plan
from reshard.commands._emulation import NO_TIMINGS, is_emulated
from reshard.commands._launch import progress
from reshard.commands._measure import from_all_ranks, mib, wait_for_all
from reshard.commands._pieces import allocate_poisoned, as_bytes, each_tensor, local_tensors
from reshard.commands._training import Training, Weights, other_encodings

Sample = dict[str, float]

_OTHERS = ("index and value", "gaps and values, zstd", "XOR, zstd")
_WHOLE_REPEATS = 3


def compile_plans(model: str, flags: dict[str, Any], delta: bool) -> dict[str, Plan]:
    plans = {"background": compile(model, **flags, background=True)}
    if delta:
        plans["delta"] = compile(model, **flags, delta=True)
    return plans | {"blocking": compile(model, **flags)}


class _Rank:
    """This rank's tensors. The first rank also trains, and gives each version to all."""

    def __init__(self, plan: _C.Plan, device: torch.device) -> None:
        self.device, self.shapes = device, {t.name: t.shape for t in plan.tensors()}
        self.side = "train" if dist.get_rank() in plan.train.ranks else "rollout"
        self._local = local_tensors(plan, self.side, dist.get_rank())
        self.tensors = allocate_poisoned(self._local, device)
        # What the tensors should hold, and the source of the copy that stalls are compared with.
        self._wanted = allocate_poisoned(self._local, device)
        self._trained_as = {t.name: getattr(torch, str(t.train_dtype)) for t in plan.tensors()}
        for tensor in each_tensor(self._wanted):
            tensor.zero_()

    def take(self, weights: Weights | None) -> None:
        """Collective. The trainer gets the version, and an engine learns what to expect."""
        pieces: dict[str, list[Any]] = {name: [] for name in self.shapes}
        for tensor in self._local:
            for piece in tensor.pieces:
                pieces[piece.tensor].append((piece, tensor.find(self._wanted)))
        for name, shape in self.shapes.items():
            whole = weights[name].contiguous() if weights else torch.empty(shape)
            dist.broadcast(whole, 0)
            for piece, tensor in pieces[name]:
                piece.view(tensor).copy_(piece.cut(whole).to(self._trained_as[name]))
        if self.side == "train":
            self.copy()

    def copy(self) -> None:
        for pair in zip(each_tensor(self.tensors), each_tensor(self._wanted), strict=True):
            pair[0].copy_(pair[1])

    def check(self) -> None:
        pairs = zip(each_tensor(self.tensors), each_tensor(self._wanted), strict=True)
        if not all(from_all_ranks(all(torch.equal(as_bytes(a), as_bytes(b)) for a, b in pairs))):
            raise Error("a sync has left other weights than the trainer's", kind="mismatch")

    def timed(self, side: str, work: Callable[[], object]) -> float:
        """Collective. The ranks of one side work, and the slowest one's seconds count."""
        wait_for_all(self.device)
        start = time.perf_counter()
        if side in (self.side, "both"):
            work()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return float(max(from_all_ranks(time.perf_counter() - start)))

    def sync(self, executor: Executor) -> Sample:
        """The engines commit once all has arrived, so that their pause is timed by itself."""
        own: Sample = {"stall": 0, "encode": 0, "bytes": 0}
        pending = executor.start() if self.side == "rollout" else None

        def send() -> None:
            if pending is None:
                start = time.perf_counter()
                sending = executor.start()
                own["stall"] = time.perf_counter() - start
                own["encode"] = sending.commit().phases["encode"]

        def commit() -> None:
            assert pending is not None
            own["bytes"] = pending.commit().bytes_received

        arrival, pause = self.timed("train", send), self.timed("rollout", commit)
        self.check()
        everyone = from_all_ranks(own)
        return {key: max(each[key] for each in everyone) for key in ("stall", "encode")} | {
            "bytes": sum(each["bytes"] for each in everyone),
            "seconds": arrival + pause,
            "pause": pause,
            "trainer_copy": self.timed("train", self.copy),
            "engine_copy": self.timed("rollout", self.copy),
        }

    def run(self, executor: Executor) -> Sample:
        received: list[int] = []
        seconds = self.timed("both", lambda: received.append(executor.run().bytes_received))
        self.check()
        return {"seconds": seconds, "bytes": sum(from_all_ranks(received[0]))}


def _rounded(weights: Weights, plan: _C.Plan, dtype: torch.dtype) -> Weights:
    return {t.name: weights[t.name].to(dtype, copy=True) for t in plan.tensors()}


def measure(device: torch.device, plans: dict[str, Plan], options: argparse.Namespace) -> Any:
    """Collective. The first rank returns the report."""
    layouts, trainings = _C.Plan(plans["blocking"].data), []
    is_first, rank = dist.get_rank() == 0, _Rank(layouts, device)
    dtypes = [t.dtype for t in local_tensors(layouts, "rollout", layouts.rollout.ranks[0])]
    dtype = statistics.mode(dtypes)

    def load() -> None:
        if is_first:
            trainings.append(Training(options.model))
            if lacking := rank.shapes.keys() - next(trainings[0].versions(0)).keys():
                raise Error(f"transformers has no {min(lacking)} in this model; try a dense one")

    def versions(rate: float) -> Iterator[Weights | None]:
        steps = trainings[0].versions(rate) if is_first else None
        while True:
            weights = next(steps) if steps else None
            rank.take(weights)
            yield weights

    def bound(mode: str) -> Executor:
        side: dict[str, Any] = {rank.side: rank.tensors}
        return Executor(plans[mode], **side, transport=options.transport)

    exchange(load, "bench", None)
    rows: dict[str, list[Sample]] = {}
    with contextlib.ExitStack() as stack:
        executors = {mode: stack.enter_context(bound(mode)) for mode in plans}
        # At this rate nearly every weight changes. The first sync of each opens its connections.
        dense = versions(1e-2)
        for _ in progress(range(1 + min(options.repeats, _WHOLE_REPEATS)), "whole syncs"):
            next(dense)
            for mode, executor in executors.items():
                sample = (rank.run if mode == "blocking" else rank.sync)(executor)
                rows.setdefault("delta, dense" if mode == "delta" else mode, []).append(sample)
        rows = {name: samples[1:] for name, samples in rows.items()}
        for rate in options.lr if "delta" in plans else ():
            steps, before, samples = versions(rate), None, []
            for _ in progress(range(1 + options.repeats), f"steps at {rate:g}"):
                weights = next(steps)
                sample = rank.sync(executors["delta"])
                after = _rounded(weights, layouts, dtype) if weights else None
                if before and after:
                    samples.append(sample | other_encodings(before, after))
                before = after
            rows[f"delta, lr {rate:g}"] = samples
    if not is_first:
        return None
    return {
        "model": layouts.model,
        "train": layouts.train.label,
        "rollout": layouts.rollout.label,
        "device": device.type,
        "emulated": is_emulated(device),
        "pretrained": trainings[0].is_pretrained,
        "engines": dict(layouts.rollout.axes).get("replicas", 1),
        "syncs": rows,
    }


def bench_background(
    device: torch.device, plans: dict[str, Plan], options: argparse.Namespace
) -> None:
    if report := measure(device, plans, options):
        print(json.dumps(report, indent=2) if options.json else format_report(report))


def _spread(values: list[float]) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.3g} ({low:.3g}-{high:.3g})"


def _table(title: str, columns: dict[str, Any], rows: dict[str, list[Sample]]) -> list[str]:
    """A column is a function of a sample. It may raise if the sample lacks what it needs."""
    lines = ["", f"{title:28}" + "".join(f"{name:>24}" for name in rows)]
    for label, value in columns.items():
        cells = []
        for samples in rows.values():
            try:
                cells.append(_spread([value(sample) for sample in samples]))
            except (KeyError, ZeroDivisionError):
                cells.append("-")
        lines.append(f"  {label:26}" + "".join(f"{cell:>24}" for cell in cells))
    return lines


def format_report(report: dict[str, Any]) -> str:
    rows, engines = report["syncs"], report["engines"]
    plain = {
        key: statistics.median(s[key] for s in rows["blocking"]) for key in rows["blocking"][0]
    }
    weights = "its checkpoint" if report["pretrained"] else "random weights, for lack of others"
    lines = [
        "{model}: {train} -> {rollout}, on {device}".format_map(report),
        f"AdamW steps from {weights}. A blocking sync moves {mib(plain['bytes'])} in "
        f"{_spread([sample['seconds'] for sample in rows['blocking']])} s.",
        *([f"Warning: {NO_TIMINGS}."] if report["emulated"] else []),
    ]
    times = {
        "seconds": lambda s: s["seconds"],
        "times as fast as blocking": lambda s: plain["seconds"] / s["seconds"],
        "bytes, % of blocking": lambda s: 100 * s["bytes"] / plain["bytes"],
        "trainer's stall, x copy": lambda s: s["stall"] / s["trainer_copy"],
        "encoding's CPU, x copy": lambda s: s["encode"] / s["trainer_copy"],
        "engine's pause, x copy": lambda s: s["pause"] / s["engine_copy"],
    }
    lines += _table("Median (range)", times, {k: v for k, v in rows.items() if k != "blocking"})
    sizes = {
        "changed weights, %": lambda s: 100 * s["changed"] / s["weights"],
        "reshard": lambda s: s["bytes"] / engines / s["changed"],
        **{name: lambda s, name=name: s[name] / s["changed"] for name in (*_OTHERS, "entropy")},
        "reshard, x entropy": lambda s: s["bytes"] / engines / s["entropy"],
        "best other, x reshard": lambda s: min(s[name] for name in _OTHERS) * engines / s["bytes"],
    }
    if sparse := {name: samples for name, samples in rows.items() if "changed" in samples[0]}:
        lines += _table("Bytes for a changed weight", sizes, sparse)
    return "\n".join([*lines, "", "After every sync the engines had the trainer's bits."])
