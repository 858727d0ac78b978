"""Small switches over each path, compared bit for bit. Each returns what it has shown."""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

import reshard
from reshard._errors import Error
from reshard.commands.doctor._facts import ptrace_scope, why_no_gpu
from reshard.commands.doctor._model import Model, Tensors, adapt, fsdp_shard, vllm_shard
from reshard.commands.doctor._place import LOST_STATUS, Absent, Place

# Little enough for many rounds, so that each staging slot is used again.
_STAGING = 128 << 10
_LORA_ALPHA_PER_RANK = 2
_ABORT_TIMEOUT = 15
_SLOW_CYCLES = 10_000_000


@dataclass
class Switch:
    """From `fsdp2` over a group of ranks to `vllm` on the same ones."""

    place: Place
    group: list[int]
    train_dtype: str = "float32"
    rollout_dtype: str = "bfloat16"
    hidden: int = 208
    fp8: bool = False
    lora_rank: int = 0
    lora_dtype: str = "float32"
    # Whether each rank is a whole engine, or a part of one.
    replicated: bool = False
    # Whether the first rank is the whole trainer.
    one_trainer: bool = False

    def __post_init__(self) -> None:
        self._model = Model(len(self.group), self.hidden)
        self._trainers = 1 if self.one_trainer else len(self.group)
        self.train, self.rollout = (
            {name: tensor.to(self.place.device, copy=True) for name, tensor in side.items()}
            for side in self.expected(0)
        )

    def compile(self, **options: Any) -> reshard.Plan:
        train = f"fsdp2:dp={self._trainers},dtype={self.train_dtype}"
        if self.lora_rank:
            train += f",lora={self.lora_rank},lora_alpha={_LORA_ALPHA_PER_RANK * self.lora_rank}"
            train += f",lora_dtype={self.lora_dtype}"
        rollout = f"vllm:{'replicas' if self.replicated else 'tp'}={len(self.group)}"
        rollout += f",dtype={self.rollout_dtype}{',quant=fp8' if self.fp8 else ''}"
        options |= {"staging": _STAGING, "device": self.place.device.type}
        if len({self.place.hosts[rank] for rank in self.group}) > 1:
            options["cluster"] = {
                "ranks_per_host": self.place.hosts.count(self.place.hosts[self.group[0]])
            }
        return reshard.compile(self._model.config(), train, rollout, **options)

    def expected(self, version: int) -> tuple[Tensors, Tensors]:
        held = merged = self._model.weights(version, getattr(torch, self.train_dtype))
        if self.lora_rank:
            dtype = getattr(torch, self.lora_dtype)
            factors, merged = adapt(held, self.lora_rank, _LORA_ALPHA_PER_RANK, dtype)
            held = held | factors
        index = self.group.index(self.place.rank)
        train = fsdp_shard(held, index, self._trainers) if index < self._trainers else {}
        engine = (0, 1) if self.replicated else (index, len(self.group))
        dtype = getattr(torch, self.rollout_dtype)
        return train, vllm_shard(merged, *engine, dtype, self.fp8)

    def bind(self, plan: reshard.Plan, paired: bool = False, **options: Any) -> "reshard.Executor":
        if not paired or not self.place.is_partner:
            options["train"] = self.train or None
        if not paired or self.place.is_partner:
            options["rollout"] = self.rollout
        return self.place.bind(plan, self.group, **options)

    def step(self, version: int) -> None:
        values = {name: t.to(self.place.device) for name, t in self.expected(version)[0].items()}
        if self.place.device.type == "cuda":
            # Behind slow work, only a switch that waits for this CUDA stream finds the new values.
            torch.cuda._sleep(_SLOW_CYCLES)
        for name, tensor in self.train.items():
            tensor.copy_(values[name])

    def sync_twice(self, executor: "reshard.Executor", has_rollout: bool = True) -> None:
        for version in (1, 2):
            self.step(version)
            executor.run(verify=version == 2)
            if has_rollout:
                _compare(self.rollout, self.expected(version)[1])

    def check(self, transport: str = "auto", **options: Any) -> None:
        with self.bind(self.compile(**options), transport=transport) as executor:
            self.sync_twice(executor)


def _compare(actual: Tensors, expected: Tensors) -> None:
    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu().contiguous().view(torch.uint8)

    if wrong := [name for name in expected if not bits(actual[name]).equal(bits(expected[name]))]:
        message = f"{len(wrong)} of {len(expected)} tensors are wrong, first {wrong[0]}"
        raise Error(message, kind="mismatch")


def casts(place: Place) -> str:
    # An odd width leaves rows unaligned.
    for dtypes, hidden in [
        (("float32", "bfloat16"), 208),
        (("float32", "float16"), 203),
        (("bfloat16", "float32"), 208),
        (("float16", "bfloat16"), 203),
        (("bfloat16", "bfloat16"), 208),
    ]:
        Switch(place, [place.rank], *dtypes, hidden).check()
    return "exact between fp32, bf16 and fp16"


def fp8(place: Place) -> str:
    for dtype, hidden in [("bfloat16", 208), ("float32", 203)]:
        Switch(place, [place.rank], dtype, hidden=hidden, fp8=True).check()
    return "exact weights and block scales"


def lora(place: Place) -> str:
    for dtype, rank, quantized in [
        ("float32", 8, False),
        ("bfloat16", 5, True),
        ("float16", 3, False),
    ]:
        options: dict[str, Any] = {"fp8": quantized, "lora_rank": rank, "lora_dtype": dtype}
        Switch(place, [place.rank], "bfloat16", hidden=203, **options).check()
    return "exact merges, also into FP8"


def whole_switch(place: Place) -> str:
    switch = Switch(place, [place.rank])
    with switch.bind(switch.compile()) as executor:
        switch.step(1)
        reshard.offload(*switch.train.values(), non_blocking=True)
        executor.run()
        reshard.reload(*switch.train.values(), non_blocking=True)
        _compare(switch.train, switch.expected(1)[0])
        _compare(switch.rollout, switch.expected(1)[1])
    with switch.bind(switch.compile(offload="weights", rollout_memory="managed")) as executor:
        for version in (2, 3):
            switch.step(version)
            with executor.rollout():
                if any(tensor.untyped_storage().nbytes() for tensor in switch.train.values()):
                    raise Error("the trainer's weights were not offloaded", kind="memory")
                _compare(switch.rollout, switch.expected(version)[1])
            _compare(switch.train, switch.expected(version)[0])
    return "exact from offloaded weights, and through the whole switch and back"


def two_processes(place: Place) -> str:
    switch = Switch(place, [place.rank])
    with switch.bind(switch.compile(), paired=True) as executor:
        switch.sync_twice(executor, has_rollout=place.is_partner)
    means = "CUDA IPC" if place.device.type == "cuda" else "shared memory"
    return f"exact between a trainer's process and an engine's, by {means}"


def _host_group(place: Place) -> list[int]:
    if len(group := place.host_mates()) == 1:
        raise Absent("a host has only one rank")
    return group


def pulls(place: Place) -> str:
    switch = Switch(place, _host_group(place))
    with switch.bind(switch.compile()) as executor:
        if not executor._native.pulls:
            raise Absent(f"process_vm_readv is denied; ptrace scope is {ptrace_scope()}")
        switch.sync_twice(executor)
    return f"exact among {len(switch.group)} ranks"


def shared_memory(place: Place) -> str:
    for replicated in (False, True):
        Switch(place, group := _host_group(place), replicated=replicated).check("collective")
    return f"exact among {len(group)} ranks"


def _wide_group(place: Place) -> list[int]:
    if len(group := place.neighbours()) == 1:
        raise Absent("there is only one rank")
    return group


@contextlib.contextmanager
def _host_label(label: str) -> Iterator[None]:
    before = os.environ.get("RESHARD_HOST", "")
    os.environ["RESHARD_HOST"] = label
    try:
        yield
    finally:
        os.environ["RESHARD_HOST"] = before


def gloo(place: Place) -> str:
    group, one_host = _wide_group(place), max(place.hosts) == 0
    with _host_label(f"doctor-{place.rank % 2}") if one_host else contextlib.nullcontext():
        for replicated in (False, True):
            Switch(place, group, replicated=replicated).check()
    return f"exact among {len(group)} ranks{', which pretend to have two hosts' * one_host}"


def _nccl_group(place: Place) -> list[int]:
    if place.device.type != "cuda":
        raise Absent(why_no_gpu())
    return _wide_group(place)


def nccl_messages(place: Place) -> str:
    Switch(place, group := _nccl_group(place)).check(disable="collectives")
    return f"exact among {len(group)} ranks"


def nccl_collectives(place: Place) -> str:
    group, kinds = _nccl_group(place), set()
    for one_trainer in (False, True):
        switch = Switch(place, group, replicated=True, one_trainer=one_trainer)
        # This keeps the compiler from trying plans without collectives.
        plan = switch.compile(disable="merge,pipeline")
        phases = plan.explain()["phases"]
        if used := {kind for kind in ("all_gathers", "broadcasts") for p in phases if p[kind]}:
            with switch.bind(plan) as executor:
                switch.sync_twice(executor)
            kinds |= used
    if not kinds:
        raise Absent(f"plans for {len(group)} ranks use messages only")
    return f"exact {' and '.join(sorted(kinds)).replace('_', '-')} among {len(group)} ranks"


def abort(place: Place) -> str:
    """One process ends without warning while all run over and over."""
    switch = Switch(place, place.neighbours())
    paired = len(switch.group) == 1
    doomed = place.is_partner if paired else place.rank == switch.group[-1]
    timeout = min(_ABORT_TIMEOUT, place.seconds / 2)
    with switch.bind(switch.compile(), paired, transport="collective", timeout=timeout) as executor:
        executor.run()
        try:
            for runs in itertools.count():
                executor.run()
                # By now every rank is in this loop.
                if doomed and runs == 0:
                    threading.Timer(0.2, os._exit, [LOST_STATUS]).start()
        except Error as error:
            if doomed or error.kind not in ("peer", "timeout"):
                raise
    Switch(place, [place.rank]).check()
    return "after a lost peer the others raise, close, and switch again"
