"""Offloads that copy during the transfer, and that take only part of a kind."""

import emulator
import pytest
import reshard
import torch
from launcher import run_ranks
from switching import refusal
from test_compiler import MODELS
from test_gpu_memory import CACHE, MIB, Engine, compile_plan, fill, holds, make_side, make_trainer

WITH_STATE = {"train_state": "optimizer", "kv_cache": CACHE}


def explain(**options):
    layouts = ("fsdp2:dp=32", "vllm:tp=4,replicas=8")
    return reshard.compile(
        MODELS / "Qwen3-32B.json", *layouts, cluster="h100x8", **options
    ).explain()


def test_offloads_overlap_the_transfer_where_there_is_room():
    options = {"offload": "all", "rollout_memory": "engine"}
    roomy = explain(**options)
    assert roomy["enter"].index("offload optimizer") > roomy["enter"].index("transfer")
    assert 1 <= roomy["enter_seconds"] / roomy["enter_lower_bound_seconds"] <= 1.15
    tight = explain(**options, device_memory=roomy["peak_device_bytes"] - 1)
    assert tight["enter"].index("offload optimizer") < tight["enter"].index("wake weights")
    assert tight["enter_seconds"] > 1.5 * roomy["enter_seconds"]


def test_auto_offloads_no_more_storages_than_it_must():
    options = {"kv_cache": "40GiB", "train_state": "optimizer"}
    whole, none = (explain(offload=kinds, **options) for kinds in ("optimizer", "none"))
    limit = none["peak_device_bytes"] - whole["peak_host_bytes"] // 4
    some = explain(offload="auto", device_memory=limit, **options)
    assert some["peak_device_bytes"] <= limit
    assert 0.25 <= some["peak_host_bytes"] / whole["peak_host_bytes"] <= 0.35


def moments(optimizer):
    return dict(enumerate(each for state in optimizer.state.values() for each in state.values()))


def bytes_away(tensors):
    return sum(each.nbytes for each in tensors.values() if not each.untyped_storage().nbytes())


def offload_a_part(rank, plan):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    train, rollout = (make_side(plan, side, device) for side in ("train", "rollout"))
    optimizer = torch.optim.SGD(train.values())
    for weight in train.values():
        optimizer.state[weight] = {name: torch.empty_like(weight) for name in ("m", "v")}
    state, away = moments(optimizer), []
    with reshard.Executor(plan, train=train, rollout=rollout, optimizer=optimizer) as executor:
        for version in (1, 2):
            fill(train | state, version)
            with executor.rollout():
                assert holds(rollout, version)
                away.append(bytes_away(train | state))
            assert holds(train | state, version)
    return away


@pytest.mark.any_device
def test_the_switch_moves_only_those_storages():
    peak = compile_plan(**WITH_STATE).explain()["peak_device_bytes"]
    plan = compile_plan(offload="auto", device_memory=peak - 30 * MIB, **WITH_STATE)
    first, second = run_ranks(offload_a_part, 1, plan)[0]
    assert 30 * MIB <= first == second <= plan.explain()["peak_host_bytes"] <= 100 * MIB


def switch_three_times(rank, plan):
    """Returns whether the optimizer had left when the engine woke, in each switch."""
    engine = Engine(plan)
    train, optimizer = make_trainer(plan, with_state=True)
    state, left, wake = moments(optimizer), [], engine.wake_weights

    def wake_weights():
        left.append(bytes_away(state) > 0)
        wake()

    def after_update():
        if len(left) == 2:
            raise RuntimeError("on purpose")

    engine.wake_weights, engine.after_update = wake_weights, after_update
    sides = {"train": train, "rollout": engine.weights, "optimizer": optimizer}
    with reshard.Executor(plan, hooks=engine, **sides) as executor:
        for version in (1, 2, 3):
            fill(train | state, version)
            # The copies that the failed switch began must not pass for those of the next.
            if version == 2:
                assert "on purpose" in str(refusal(executor.enter_rollout))
            else:
                with executor.rollout():
                    assert holds(engine.weights, version) and bytes_away(state) > 0
            assert holds(train | state, version)
    return left


@pytest.mark.emulated
@pytest.mark.parametrize(("capacity", "leaves_first"), [(1536, False), (480, True)])
def test_an_overlapped_offload_leaves_first_on_a_gpu_that_is_fuller_than_planned(
    capacity, leaves_first
):
    flags = {"offload": "optimizer", "rollout_memory": "engine", "device_memory": "1536MiB"}
    plan = compile_plan(**flags | WITH_STATE)
    assert plan.explain()["enter"][:3] == ["wake weights", "transfer", "offload optimizer"]
    with emulator.machine(gpus=1, memory=capacity * MIB):
        assert run_ranks(switch_three_times, 1, plan)[0] == [leaves_first] * 3
