"""Inboxes, kept elements and audits."""

import os
from pathlib import Path

import pytest
import reshard
import torch
from launcher import connect_store, run_ranks
from oracle import assert_same, assign
from replayed import (
    Replay,
    buffer,
    engine_document,
    engine_side,
    on_device,
    poisoned,
    train_layout,
    trainer_side,
)
from switching import ROUTES, refusal

pytestmark = pytest.mark.any_device

CALLS = [[(1, ["A_log"]), (3, ["k", "q"]), (0, [])], [(1, ["A_log"]), (0, [])]]


def compile_plan(document=None, **options):
    rollout = reshard.Layout(document or engine_document())
    return reshard.compile(train=train_layout(), rollout=rollout, **{"staging": 128} | options)


class Rank:
    """One process: both sides of a rank, or with `split` one of them."""

    def __init__(self, process, plan, route="pulls", split=False, **options):
        self.index = process // 2 if split else process
        self.train = None if split and process % 2 else trainer_side(self.index, 0)
        self.engine = None if split and process % 2 == 0 else poisoned(self.index)
        self.replay = Replay(self.engine)
        transport, ranks_per_host = ROUTES[route]
        if ranks_per_host:
            os.environ["RESHARD_HOST"] = os.environ["NCCL_HOSTID"] = str(self.index)
        if self.engine:
            options = {"replay": self.replay, "rehearse": self.replay.rehearse} | options
        self.executor = reshard.Executor(
            plan,
            train=self.train,
            rollout=self.engine,
            store=connect_store(),
            rank=self.index,
            transport=transport,
            timeout=60,
            **options,
        )

    def step(self, version):
        if self.train:
            assign(self.train, trainer_side(self.index, version))

    def holds(self, version):
        if self.engine:
            assert_same(self.engine, engine_side(self.index, version))


def run_fail_and_audit(process, plan, route, split):
    rank = Rank(process, plan, route, split)
    executor = rank.executor
    for version in (1, 2):
        rank.step(version)
        executor.run(version, verify=version == 2)
        rank.holds(version)
    assert rank.replay.calls == (CALLS[rank.index] * 2 if rank.engine else [])

    executor.audit()
    rank.step(3)
    error = refusal(executor.audit)
    assert error.kind == "mismatch" and error.weights_intact and executor.version == 2
    assert "on ranks 0-1: A, qk and w." in str(error)
    rank.holds(2)

    for batch in (1, 0):
        rank.replay.fails_in = batch if rank.index == 1 else None
        error = refusal(executor.run, 3)
        assert "rank 1: the replay" in str(error) and "no such expert" in str(error)
        assert not error.weights_intact and executor.version is None
    rank.replay.fails_in = None
    executor.run(3)
    rank.holds(3)

    if rank.engine and rank.index == 1:
        rank.engine["w"][6:].copy_(torch.ones(1, 6))
    assert "on rank 1: w." in str(refusal(executor.audit))


@pytest.mark.parametrize(
    ("route", "split"), [("pulls", False), ("gloo", False), ("pulls", True), ("staged", True)]
)
def test_batches_reach_the_replay(route, split):
    count = 2 if split else 1
    plan = compile_plan()
    run_ranks(run_fail_and_audit, 2 * count, plan, route, split, group=False, per_gpu=count)


def sync_once(process, plan):
    rank = Rank(process, plan)
    rank.executor.run()
    rank.holds(0)


def test_saved_layouts_of_every_version_run():
    """Never regenerate these files: a new format version adds one."""
    folder = Path(__file__).parents[1] / "fixtures/layouts"
    train, rollout = (reshard.Layout.load(folder / name) for name in ("v1.json", "v2.json"))
    run_ranks(sync_once, 2, reshard.compile(train=train, rollout=rollout), group=False)


def sleep_and_wake(process, plan):
    def sleep():
        assign(rank.engine, {n: torch.full(t.shape, torch.nan) for n, t in rank.engine.items()})

    rank = Rank(process, plan, hooks={"sleep": sleep})
    for version in (1, 2, 3):
        rank.step(version)
        with rank.executor.rollout(version, verify=version == 2):
            rank.holds(version)
    with rank.executor.rollout():
        rank.engine["w"][4:5].copy_(torch.full((1, 6), 5.0))
        rank.executor.run()
    with rank.executor.rollout():
        assert rank.engine["w"].cpu()[3:7, 0].tolist()[1:] == [5, -torch.inf, 0]


@pytest.mark.parametrize("memory", ["engine", "managed"])
def test_kept_values_outlast_the_engines_memory(memory):
    plan = compile_plan(rollout_memory=memory, offload="weights")
    run_ranks(sleep_and_wake, 2, plan, group=False)


def bind_wrongly(process, resident, managed):
    assert "pass one as `replay`" in str(refusal(Rank, process, resident, replay=None))
    assert "pass `rehearse`" in str(refusal(Rank(process, resident, rehearse=None).executor.audit))
    engine = poisoned(process)
    engine["w"].untyped_storage().resize_(0)
    sides = {"train": trainer_side(process, 0), "rollout": engine, "replay": Replay(engine)}
    error = refusal(reshard.Executor, managed, **sides)
    assert "while the engine is awake" in str(error)


def test_what_a_replayed_plan_needs_is_asked_for():
    run_ranks(bind_wrongly, 2, compile_plan(), compile_plan(rollout_memory="managed"))


def change_a_source(process, plan):
    def replay(batch, inboxes):
        # The first batch has arrived by now, so its source no longer matches.
        if batch == 1 and process == 0:
            rank.train["A_log"].copy_(torch.zeros(4, 6))

    rank = Rank(process, plan, "staged", replay=replay)
    error = refusal(rank.executor.run, verify=True)
    assert error.kind == "mismatch" and "A_log (from rank 0)" in str(error)


def test_verify_covers_inboxes():
    run_ranks(change_a_source, 2, compile_plan(), group=False)


def replay_inference_tensors(process, plan):
    with torch.inference_mode():
        engine = on_device(poisoned(process))
    sides = {"train": trainer_side(process, 0), "rollout": engine, "replay": Replay(engine)}
    reshard.Executor(plan, **sides).run()
    assert_same(engine, engine_side(process, 0))


def test_a_replay_may_write_inference_tensors():
    run_ranks(replay_inference_tensors, 2, compile_plan())


@pytest.mark.cpu_only
def test_explain_counts_the_largest_batch_and_names_the_shares():
    plan = compile_plan(device="cpu", rollout_memory="managed")
    report = plan.explain()
    assert report["peak_device_parts"]["workspace"] == 2 * 256 + 1000
    assert report["peak_host_bytes"] == (12 + 24) * 4
    assert report["replayed"]["tensors"] == [{"name": "A_log", "bytes": 192, "share": 1 / 3}]
    assert report["replayed"]["into"] == ["A", "summed"]
    assert [tensor["name"] for tensor in report["by_loader"]["tensors"]] == ["k", "q"]
    assert "q: 96 B, 16.67%" in plan.summary()


def edited(name, /, **changes):
    document = engine_document()
    next(entry for entry in document["buffers"] if entry["name"] == name).update(changes)
    return document


BAD = {
    "12 elements of w are in no piece or padding, but it keeps 11": edited("w", kept=11),
    "element 20 of w is in 2": edited("w", zeros=[{"elements": [20, 26]}], kept=16),
    "cannot keep 43": edited("w", kept=43),
    "inbox q needs": edited("q", use="direct"),
    "inbox q.{layer} needs": edited("q", name="q.{layer}"),
    "direct, replay or loader": edited("q", use="magic"),
    "has no replay": engine_document() | {"replay": None},
    "storage": edited("w", storage=0),
    "two buffers named q": engine_document()
    | {"buffers": [*engine_document()["buffers"], buffer("q", (0,), 0, batch=3, use="loader")]},
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("message", BAD)
def test_bad_layouts_are_refused(message):
    assert message in str(refusal(compile_plan, BAD[message]))
