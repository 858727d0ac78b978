"""Background syncs: `start` and `commit`, and who waits for whom."""

import os
import signal
import time

import pytest
import replayed
import reshard
import torch
from launcher import connect_store, run_ranks
from oracle import assert_same, assign, named, poison, tiny_config
from stepping import Process, Stepping
from switching import Switch, assert_untouched, refusal, sync_twice
from test_transforms import BLOCKY, Transformed

pytestmark = pytest.mark.any_device

TINY = tiny_config()
MODES = pytest.mark.parametrize("mode", ["background", "delta"])
# Two trainers, and then two engines of two ranks.
PAIRS = (TINY, "fsdp2:dp=2", "vllm:tp=2,replicas=2")


def await_ready(pending):
    deadline = time.monotonic() + 30
    while not pending.ready():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("mode", "train", "rollout", "route"),
    [
        ("background", "fsdp2:dp=3,dtype=float32", "vllm:tp=2,replicas=2", "hosts"),
        ("delta", "megatron:tp=2,pp=2", "hf:replicas=2,dtype=float32", "gloo"),
        ("delta", "hf:replicas=2", "vllm:tp=2,pp=2", "pulls"),
    ],
)
def test_run_is_exact(mode, train, rollout, route):
    switch = Switch(TINY, train, rollout, route, placement="separate", **{mode: True})
    stats = switch.launch(sync_twice)
    assert sum(each.bytes_sent for each in stats) == sum(each.bytes_received for each in stats) > 0
    assert not any(each.missed for each in stats)


@pytest.mark.parametrize("route", ["pulls", "gloo"])
def test_scales_and_factors_go_among_the_trainers_first(route):
    layouts = "fsdp2:dp=3,lora=4,lora_alpha=2", "vllm:tp=2,quant=fp8"
    Transformed(BLOCKY, *layouts, route, placement="separate", delta=True).launch(sync_twice)


def overlap(rank, switch):
    process = Process(rank, switch)
    process.sync(1)
    if process.rollout:
        pending = process.start(2)
        assert not pending.ready()
    process.meet()
    if process.train:
        pending = process.start(2)
        poison(process.train)
        pending.commit()
    process.meet()
    await_ready(pending)
    if process.rollout:
        process.assert_holds(1)
    assert pending.commit() is pending.commit()
    process.assert_holds(2)


@MODES
def test_the_trainer_is_free_after_start_and_an_engine_unchanged_until_its_commit(mode):
    Stepping(*PAIRS, delta=mode == "delta", background=True).launch(overlap)


def run_ahead(rank, switch):
    process = Process(rank, switch)
    for version in range(1, 7):
        if process.train:
            assign(process.train, switch.source(rank, version))
        else:
            time.sleep(0.03 * (rank % 3))
        process.executor.run(version if process.train or version % 2 else None)
        process.assert_holds(version)
    # The trainer need not commit each version itself.
    first = process.start(7)
    if process.rollout:
        first.commit()
    process.sync(8)
    assert first.ready() and first.commit().missed == []


def test_ranks_that_only_call_run_stay_in_step():
    Stepping(*PAIRS).launch(run_ahead)


def lag(rank, switch):
    process, is_slow = Process(rank, switch, timeout=4), rank >= 4
    process.sync(1)
    process.meet()
    if is_slow:
        pending = process.start(2)
        process.meet()
        process.assert_holds(1)
        pending.commit()
        process.assert_holds(2)
        error = refusal(process.start(3).commit)
        assert error.weights_intact and error.kind in ("input", "peer")
        process.assert_holds(2)
        process.executor.start().commit()
        process.assert_holds(5)
    else:
        for version in range(2, 6):
            stats = process.sync(version)
            assert stats.missed == ([4, 5] if process.train and version > 2 else [])
        process.meet()
    process.meet()
    assert process.sync(6).missed == []


def test_an_engine_that_does_not_commit_holds_nobody_up():
    Stepping(*PAIRS, "hosts").launch(lag)


def idle(rank, switch):
    process = Process(rank, switch, timeout=4)
    if rank == 0:
        for version in range(1, 6):
            stats = process.sync(version)
            assert not stats.missed
        process.executor.close()
        # After resuming from a checkpoint, the same label stands for other weights.
        process.bind()
    process.meet()
    if rank == 0:
        assign(process.train, switch.source(rank, 77))
    process.executor.run(5)
    assert_same(process.rollout, switch.expected(rank, 77))

    # A version that comes after an engine has seen its time run out is still taken.
    if rank == 1:
        pending = process.start(6)
        await_ready(pending)
    process.meet()
    if rank == 0:
        process.sync(6)
    process.meet()
    if rank == 1:
        pending.commit()
        process.assert_holds(6)


def test_an_idle_engine_takes_the_newest_trainers_version():
    Stepping(TINY, "fsdp2", "hf").launch(idle)


def lose_a_relay(rank, switch, fault):
    process = Process(rank, switch, timeout=4)
    process.sync(1)
    process.meet()
    if rank == 2:
        time.sleep(0.1)
        os.kill(os.getpid(), fault)
    time.sleep(0.2)
    for version in (2, 3):
        stats = process.sync(version)
        assert stats.missed == ([2] if process.train else [])


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "frozen"])
def test_the_others_go_round_an_engine_that_is(fault):
    switch = Stepping(TINY, "fsdp2:dp=2", "hf:replicas=4", "hosts")
    switch.launch(lose_a_relay, fault, doomed=[2])


def lose_a_trainer(rank, switch):
    process = Process(rank, switch, timeout=10)
    process.sync(1)
    process.meet()
    if rank == 1:
        time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    error = refusal(lambda: process.start(2).commit())
    assert error.kind == "peer" and error.weights_intact
    process.assert_holds(1)


def test_engines_keep_their_version_when_a_trainer_dies():
    Stepping(*PAIRS).launch(lose_a_trainer, doomed=[1])


def come_back(rank, switch):
    process = Process(rank, switch)
    process.sync(1)
    for version, ranks in ((2, (4, 5)), (3, (0, 1))):
        process.meet()
        if rank in ranks:
            process.executor.close()
            poison(process.rollout)
            process.bind()
        process.meet()
        process.sync(version)


@MODES
def test_either_side_can_bind_anew_by_itself(mode):
    Stepping(*PAIRS, delta=mode == "delta", background=True).launch(come_back)


def follow_each_other(rank, switch, other):
    """Executors of one name, where either side may be the first to go on to the next."""
    for turn, each in enumerate([switch, switch, other, switch, switch, other]):
        process = Process(rank, each)
        if process.train:
            assign(process.train, each.source(rank, turn))
        process.executor.run()
        if process.rollout:
            assert_same(process.rollout, each.expected(rank, turn))
        time.sleep(0.3 * (bool(process.train) == (turn < 3)))
        process.executor.close()

    side_by_side = [Process(rank, each) for each in (switch, other, switch)]
    for version, process in enumerate(side_by_side * 2):
        process.sync(version)


def test_executors_of_one_name_never_take_each_others_weights():
    layouts = TINY, "fsdp2:dp=2", "vllm:tp=2"
    Stepping(*layouts).launch(follow_each_other, Stepping(*layouts, staging="1MiB"))


def err(rank, switch):
    process = Process(rank, switch, timeout=3)
    process.sync(1)
    if process.train:
        assert "version is" in str(refusal(process.executor.start, rank))
    else:
        assert "version is 'x'" in str(refusal(process.executor.start, "x"))
        dropped = process.start(7)
        process.start(8)
        assert "later call" in str(refusal(dropped.commit))
        assert "version is" in str(refusal(process.start(rank).commit))
    process.meet()

    # One engine asks for an earlier version than the trainer's, and one for a later.
    if process.train:
        process.sync(3)
    else:
        error = refusal(process.start(2 if rank < 4 else 4).commit)
        assert error.weights_intact
        assert error.kind == "peer" or ("gone on to 3" if rank < 4 else "was version 3") in str(
            error
        )
        process.assert_holds(1)
        process.sync(3)
    process.meet()

    if process.rollout:
        name = next(iter(process.rollout))
        kept = process.rollout[name]
        process.rollout[name] = kept[1:] if rank == 2 else kept
        if rank < 4:
            assert refusal(process.start(4).commit).weights_intact
            process.rollout[name] = kept
            process.assert_holds(3)
    process.sync(4)
    process.meet()
    process.executor.close()
    assert "closed" in str(refusal(process.executor.start))


def test_mistakes_are_refused_and_leave_the_executor_usable():
    Stepping(*PAIRS).launch(err)


def bind_wrongly(rank, switch, culprit, other_plan):
    train, rollout = switch.tensors(rank)
    if rank == culprit and other_plan:
        switch.plan = other_plan
    elif rank == culprit:
        (train or rollout).popitem()
    error = refusal(switch.bind, rank, train, rollout)
    assert_untouched(rollout)
    return error.kind, error.peers


@pytest.mark.parametrize(("culprit", "has_other_plan"), [(1, False), (3, False), (3, True)])
def test_a_refusal_to_bind_reaches_both_sides(culprit, has_other_plan):
    layouts = TINY, "fsdp2:dp=2", "hf:replicas=2"
    other = Stepping(*layouts, staging="1MiB").plan if has_other_plan else None
    assert Stepping(*layouts).launch(bind_wrongly, culprit, other) == [("binding", [culprit])] * 4


def serve_one(rank, switch):
    if rank not in (2, 3):
        assert Process(rank, switch, replicas=[1]).sync(1).missed == []


def test_engines_that_are_left_out_need_not_be_alive():
    Stepping(*PAIRS).launch(serve_one)


def audit(rank, switch):
    process = Process(rank, switch)
    if process.rollout:
        assign(process.rollout, switch.expected(rank, 0))
    process.executor.audit()
    if rank == 3:
        process.rollout["model.norm.weight"][0] += 1
    if rank < 4:
        error = refusal(process.executor.audit)
        assert error.kind == "mismatch" and "model.norm.weight" in str(error)
    else:
        process.executor.audit()
    process.sync(1, verify=True)


def test_an_audit_tells_the_trainer_and_the_engine_at_fault():
    Stepping(*PAIRS).launch(audit)


def replay(rank, plan):
    index = rank % 2
    engine = replayed.poisoned(index) if rank > 1 else None
    sides = {"train": replayed.trainer_side(index, 0)}
    if engine:
        loader = replayed.Replay(engine)
        sides = {"rollout": engine, "replay": loader, "rehearse": loader.rehearse}
    with reshard.Executor(plan, **sides, store=connect_store(), rank=rank) as executor:
        for version in (1, 1, 2):
            if not engine:
                assign(sides["train"], replayed.trainer_side(index, version))
            executor.run(version, verify=True)
            if engine:
                assert_same(engine, replayed.engine_side(index, version))
        executor.audit()


def test_inboxes_are_replayed_at_the_commit():
    rollout = reshard.Layout(replayed.engine_document())
    options = {"placement": "separate", "delta": True}
    plan = reshard.compile(train=replayed.train_layout(), rollout=rollout, **options)
    run_ranks(replay, 4, plan, group=False)


def switch_managed(rank, switch):
    process = Process(rank, switch)
    for version in (1, 2):
        if process.train:
            assign(process.train, switch.source(rank, version))
        with process.executor.rollout(version):
            process.assert_holds(version)
            assert all(not t.untyped_storage().nbytes() for t in named(process.train).values())
        assert all(not t.untyped_storage().nbytes() for t in named(process.rollout).values())


def test_the_switch_works_on_a_background_plan():
    options = {"rollout_memory": "managed", "offload": "weights"}
    Stepping(TINY, "fsdp2:dp=2", "vllm:tp=2", **options).launch(switch_managed)


def test_a_blocking_plan_has_no_start():
    weights = {"w": torch.zeros(4, 4)}
    layout = reshard.layout_of(weights)
    plan = reshard.compile(train=layout, rollout=layout)
    with reshard.Executor(plan, train=weights, rollout={"w": torch.ones(4, 4)}) as executor:
        assert "background=True" in str(refusal(executor.start))
        executor.run()
