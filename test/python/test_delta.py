"""Deltas: they are small, exact, and give way to whole weights by themselves."""

from pathlib import Path

import pytest
import reshard
import torch
from devices import device_type
from hosts import Unavailable, make_hosts
from launcher import connect_store, run_ranks
from oracle import assert_same, assign, make_checkpoint, named, poison
from stepping import CHANGED, WIDE, Process, Stepping
from switching import refusal
from test_transforms import BLOCKY, Transformed
from unmapping import UnmappingEngine

pytestmark = pytest.mark.any_device


def size_of(side):
    return sum(tensor.nbytes for tensor in named(side).values())


def step(rank, switch):
    process = Process(rank, switch)
    whole, sparse, _ = (process.sync(version).bytes_received for version in (1, 2, 3))
    same = process.sync(3).bytes_received
    switch.checkpoint = lambda version: make_checkpoint(switch.config, version)
    dense = process.sync(4, verify=True).bytes_received
    if process.rollout:
        # Two versions differ in twice CHANGED, at under two bytes for each two-byte weight.
        assert same < whole / 1000 < sparse < 2 * CHANGED * whole
        assert dense == whole < 1.001 * size_of(process.rollout)


@pytest.mark.parametrize(
    ("train", "rollout"),
    [
        ("fsdp2:dp=3,dtype=float32", "vllm:tp=2"),
        ("megatron:tp=2", "hf:replicas=2"),  # Rows of the engine's tensors come from two ranks.
        ("fsdp2:dp=2", "hf:dtype=float32"),
    ],
)
def test_only_changes_travel(train, rollout):
    Stepping(WIDE, train, rollout, "gloo").launch(step)


def drift(rank, switch):
    process = Process(rank, switch)
    whole = process.sync(1).bytes_received
    tensors = list(named(process.rollout).values())
    for version in range(2, 8):
        pending = process.start(version)
        process.meet()
        while not pending.ready():
            pass
        if version == 3:
            poison(process.rollout)
        elif tensors:
            tensors[version].view(-1)[-1] += 1
        assert pending.commit().bytes_received <= whole / 50
        process.assert_holds(version)


def test_an_engine_that_has_drifted_is_mended_from_its_own_host():
    Stepping(WIDE, "fsdp2:dp=2", "vllm:tp=2").launch(drift)


def miss(rank, switch):
    process = Process(rank, switch, timeout=4)
    whole = process.sync(1).bytes_received
    if process.train:
        for version in (2, 3, 4):
            process.sync(version)
    else:
        pending = process.start(2)
    process.meet()
    if process.rollout:
        pending.commit()
        assert process.sync(4).bytes_received > whole / 2
    process.meet()
    assert process.sync(5).bytes_received <= whole / 50


def test_an_engine_that_has_missed_a_version_gets_whole_weights():
    Stepping(WIDE, "fsdp2", "hf").launch(miss)


class Packer:
    """An engine that keeps its weights in another order than it loads them in."""

    def __init__(self, tensors):
        self.tensors = tensors

    def after_update(self):
        for tensor in self.tensors.values():
            tensor.copy_(tensor.cpu().flip(0))


def repack(rank, switch):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout, hooks=rollout and Packer(rollout)) as executor:
        for version in (1, 2, 3):
            assign(train, switch.source(rank, version))
            received = executor.run(version).bytes_received
            if rollout:
                expected = switch.expected(rank, version)
                assert_same(rollout, {name: t.cpu().flip(0) for name, t in expected.items()})
    assert received <= size_of(rollout) / 50


def test_an_engine_that_repacks_takes_deltas_too():
    Stepping(WIDE, "fsdp2", "hf").launch(repack)


def sleep(rank, switch):
    train, like = switch.tensors(rank)
    engine = like and UnmappingEngine(like, torch.device("cuda", torch.cuda.current_device()))
    if engine:
        engine.wake_weights()
    with switch.bind(rank, train, engine and engine.weights) as executor:
        for version in (1, 2):
            assign(train, switch.source(rank, version))
            if engine:
                engine.sleep()
                error = refusal(executor.start(version).commit)
                assert error.kind == "memory" and error.weights_intact
                engine.wake_weights()
            executor.run(version)
            assert_same(engine and engine.weights, switch.expected(rank, version))


@pytest.mark.cuda
def test_an_engine_that_has_slept_gets_all_its_weights():
    Stepping(WIDE, "fsdp2", "hf", rollout_memory="engine").launch(sleep)


class Rescaled(Stepping, Transformed):
    def checkpoint(self, version):
        """One block's largest weight grows, and with it that block's scale."""
        weights = super().checkpoint(version)
        weights["model.layers.0.mlp.up_proj.weight"][130, 5] = 5.0 + version
        return weights


def quantise(rank, switch):
    process = Process(rank, switch)
    whole, *rest = (process.sync(version).bytes_received for version in (1, 2, 3))
    assert process.train or max(rest) <= whole / 10


def test_fp8_with_changed_scales_is_exact():
    Rescaled(BLOCKY, "fsdp2:dp=2", "vllm:tp=2,quant=fp8").launch(quantise)


TYPES = [torch.bool, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.float64]


def odd_values(version):
    """NaNs with payloads, signed zeros and the largest steps, as a few changes of each type."""
    tensors = {}
    for dtype in TYPES:
        draw = torch.Generator().manual_seed(version)
        data = torch.zeros(67, 301 * dtype.itemsize, dtype=torch.uint8)
        last = data[:, dtype.itemsize - 1 :: dtype.itemsize]
        last[torch.rand(last.shape, generator=draw) < 0.01] = 0x80
        for pattern in (0xFF, 0x7F):
            data[torch.rand(data.shape, generator=draw) < 0.002] = pattern
        data[version, : 8 * dtype.itemsize] = 0xFF
        tensors[str(dtype)] = (data & 1 if dtype == torch.bool else data).view(dtype)
    return tensors


def send_bits(rank, plan):
    tensors = {name: tensor.to(device_type()) for name, tensor in odd_values(0).items()}
    side = {"rollout" if rank else "train": tensors}
    with reshard.Executor(plan, **side, store=connect_store(), rank=rank) as executor:
        for version in range(1, 5):
            if rank == 0:
                assign(tensors, odd_values(version))
            stats = executor.run(version)
            for name, wanted in odd_values(version).items():
                assert torch.equal(tensors[name].cpu().view(torch.uint8), wanted.view(torch.uint8))
    assert stats.bytes_received < size_of(tensors) / 5


def test_every_pattern_of_bits_is_exact():
    layout = reshard.layout_of(odd_values(0))
    plan = reshard.compile(train=layout, rollout=layout, placement="separate", delta=True)
    run_ranks(send_bits, 2, plan, group=False)


def counted(direction):
    line = next(x for x in Path("/proc/thread-self/net/dev").read_text().split("\n") if "eth0" in x)
    return int(line.partition(":")[2].split()[{"in": 0, "out": 8}[direction]])


def count_bytes(rank, switch, hosts):
    store = connect_store()
    hosts.enter(rank // 3)
    process = Process(rank, switch, store=store)
    counts = []
    for version in (1, 2):
        process.meet()
        before = counted("out" if process.train else "in")
        process.meet()
        stats = process.sync(version)
        process.meet()
        counts.append((counted("out" if process.train else "in") - before, stats.bytes_received))
    return counts


@pytest.mark.cpu_only
def test_weights_cross_to_each_host_once_whatever_the_cluster_says():
    switch = Stepping(WIDE | {"num_hidden_layers": 8}, "fsdp2:dp=3", "hf:replicas=6")
    try:
        with make_hosts(3) as hosts:
            counts = switch.launch(count_bytes, hosts)
    except Unavailable as reason:
        pytest.skip(str(reason))
    for version in (0, 1):
        once = counts[-1][version][1]
        # The rest is TCP's headers, and the ranks keeping in touch.
        assert all(once < each[version][0] < 1.6 * once for each in counts)
