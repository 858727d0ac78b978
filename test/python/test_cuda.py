"""The CUDA back end under torch.

Tests that take `gpus` need one. RESHARD_REHEARSE=1 runs them on the CPU, which tries only the
tests themselves.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import gpu_plans
import pytest
import reshard
import torch
from launcher import connect_store, run_ranks
from oracle import Layout, assert_same, assign, make_checkpoint, poison


@pytest.fixture
def gpus():
    if not torch.cuda.is_available() and not os.environ.get("RESHARD_REHEARSE"):
        pytest.skip("needs a GPU")
    return torch.cuda.device_count()


def test_the_runtime_shares_torchs_nvidia_libraries():
    code = "from reshard._native import _C; print(open('/proc/self/maps').read())"
    maps = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    for name in ("libnccl", "libcudart"):
        paths = set(re.findall(rf"/\S*/{name}\.so\S*", maps.stdout))
        if not paths:
            pytest.skip("this torch has no CUDA")
        assert len(paths) == 1
        assert Path(paths.pop()).is_relative_to(Path(torch.__file__).resolve().parent.parent)


class Sides:
    """One rank's tensors on its GPU, beside the oracle's values for them."""

    def __init__(self, name, rank, gpus):
        self.plan, self.rank = gpu_plans.load(name), rank
        self.config, *layouts, _ = gpu_plans.PLANS[name]
        self.layouts = [Layout(text, self.config) for text in layouts]
        self.device = torch.device("cuda", rank % gpus) if gpus else torch.device("cpu")
        if rank >= gpus:
            # NCCL takes two ranks on one card only if they seem to be on two hosts.
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        self.train, self.rollout = (self.to(side, self.device) for side in self.values(0))

    @staticmethod
    def to(tensors, device):
        return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}

    def values(self, version):
        checkpoint = make_checkpoint(self.config, version)
        return [layout.shard(checkpoint, self.rank) for layout in self.layouts]

    def bind(self, sides=("train", "rollout")):
        given = {side: getattr(self, side) for side in sides}
        return reshard.Executor(
            self.plan, store=connect_store(), rank=self.rank, timeout=60, **given
        )

    def step_to(self, version):
        """Leaves the new values queued behind slow work, where only stream order finds them."""
        values = self.to(self.values(version)[0], self.device)
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                torch.cuda._sleep(100_000_000)
        assign(self.train, values)
        poison(self.rollout)

    def check(self, version):
        assert_same(self.to(self.rollout, "cpu"), self.values(version)[1])


def _sync_on_two_streams(rank, name, gpus):
    sides = Sides(name, rank, gpus)
    other = torch.cuda.stream(torch.cuda.Stream(sides.device)) if gpus else contextlib.nullcontext()
    with sides.bind() as executor:
        for version, stream in [(1, contextlib.nullcontext()), (2, other)]:
            with stream:
                sides.step_to(version)
                executor.run(verify=version == 2)
                sides.check(version)


def test_a_run_follows_the_current_stream(gpus):
    run_ranks(_sync_on_two_streams, 1, "one-rank", gpus, group=False)


def test_two_ranks(gpus):
    run_ranks(_sync_on_two_streams, 2, "two-ranks", gpus, group=False)


def _sync_one_side(process, name, gpus):
    rank, side = process // 2, ("train", "rollout")[process % 2]
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    sides = Sides(name, rank, gpus)
    assert not gpus or all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    with sides.bind([side]) as executor:
        for version in (1, 2):
            sides.step_to(version)
            executor.run()
            if side == "rollout":
                sides.check(version)


@pytest.mark.parametrize(("name", "ranks"), [("one-rank", 1), ("two-ranks", 2)])
def test_two_processes_share_a_gpu_under_expandable_segments(gpus, name, ranks):
    run_ranks(_sync_one_side, 2 * ranks, name, gpus, group=False)


def _sync_from_the_host(rank, gpus):
    sides = Sides("one-rank", rank, gpus)
    with sides.bind() as executor:
        sides.step_to(1)
        reshard.offload(*sides.train.values(), non_blocking=True)
        executor.run()
        sides.check(1)
    reshard.reload(*sides.train.values(), non_blocking=True)
    assert_same(sides.to(sides.train, "cpu"), sides.values(1)[0])


def test_offloaded_weights_are_sent_from_pinned_memory(gpus):
    run_ranks(_sync_from_the_host, 1, gpus, group=False)


def _switch_twice(rank, gpus):
    sides = Sides("managed", rank, gpus)
    with sides.bind() as executor:
        for version in (1, 2):
            assign(sides.train, sides.values(version)[0])
            with executor.rollout():
                assert not any(t.untyped_storage().nbytes() for t in sides.train.values())
                sides.check(version)
            assert_same(sides.to(sides.train, "cpu"), sides.values(version)[0])


def test_the_whole_switch_with_managed_memory(gpus):
    run_ranks(_switch_twice, 1, gpus, group=False)
