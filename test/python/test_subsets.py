"""Plans for only some of the engines."""

import subprocess

import pytest
import reshard
from oracle import tiny_config
from reshard import _compiler
from switching import Switch, refusal
from test_compiler import MODELS
from test_pipelining import SLOW, over_the_bound


def test_a_subset_is_planned_as_well_as_the_whole():
    layouts = ("fsdp2:dp=512", "vllm:tp=16,replicas=32")
    whole = reshard.compile(MODELS / "Llama-3.1-405B.json", *layouts, cluster="h100x8")
    subset = whole.for_replicas(engine for engine in range(32) if engine != 5)
    before, after = whole.explain(), subset.explain()
    assert set(before["served_ranks"]) - set(after["served_ranks"]) == set(range(80, 96))
    assert after["bytes_moved"] < before["bytes_moved"]
    assert after["most_peers"] <= 1.5 * before["most_peers"]
    assert 1 <= over_the_bound(after) <= 1.15


def test_a_subset_keeps_the_options_and_leads_back_to_the_whole():
    options = {"offload": "grads,optimizer", "rollout_memory": "engine", "device_memory": "2GiB"}
    whole = reshard.compile(tiny_config(), "fsdp2:dp=4", "vllm:replicas=4", **options)
    subset = whole.for_replicas([2, 0])
    assert subset != whole and subset.explain()["enter"] == whole.explain()["enter"]
    assert "only replicas 0, 2" in subset.summary()
    assert subset == reshard.compile(
        tiny_config(), "fsdp2:dp=4", "vllm:replicas=4", replicas=[0, 2], **options
    )
    assert subset.for_replicas(None) == whole.for_replicas(range(4)) == whole


@pytest.mark.parametrize(
    ("listed", "message"),
    [("0,4", "replicas names 4, but vllm:replicas=4 has 4"), ("first", "engine numbers such as")],
)
def test_engines_that_do_not_exist_are_refused(listed, message, tmp_path):
    reshard.compile(tiny_config(), "fsdp2:dp=4", "vllm:replicas=4").save(tmp_path / "a.rplan")
    command = [_compiler.executable(), "compile", "a.rplan", "--replicas", listed, "-o", "b.rplan"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and message in done.stderr
    assert not (tmp_path / "b.rplan").exists()


def sync_without_an_engine(rank, switch):
    train, rollout = switch.tensors(rank)
    if rank != 3:
        with switch.bind(rank, train, rollout, replicas=[0, 2, 3]) as executor:
            switch.sync(executor, train, rollout, 1, verify=True)
        assert executor.plan == switch.plan
        assert executor.subset_plan.explain()["served_ranks"] == [2, 4, 5]
    with switch.bind(rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 2)
    assert executor.subset_plan is None
    switch.plan = switch.plan.for_replicas([0, 1, 3])
    if rank != 4:
        with switch.bind(rank, train, rollout) as executor:
            switch.sync(executor, train, rollout, 3)


@pytest.mark.any_device
def test_an_executor_runs_the_plan_of_its_subset():
    options = {"placement": "separate", "cluster": SLOW, "staging": "8KiB"}
    switch = Switch(tiny_config(), "fsdp2:dp=2", "hf:replicas=4", "hosts", **options)
    assert switch.plan.for_replicas([0, 2, 3]).explain()["pipelined"]
    switch.launch(sync_without_an_engine)


def sync_without_a_compiler(rank, switch, subset):
    if rank == 1:
        _compiler.EXECUTABLE /= "absent"
    train, rollout = switch.tensors(rank)
    with pytest.warns(UserWarning, match="compile it with --replicas 0"):
        executor = switch.bind(rank, train, rollout, replicas=[0])
    with executor:
        executor.run(1)
    switch.plan = subset
    assert "serves only replicas 0" in str(refusal(switch.bind, rank, train, rollout, replicas=[1]))
    return executor.version


def test_all_go_by_the_whole_plan_if_one_has_no_compiler():
    switch = Switch(tiny_config(), "fsdp2:dp=2", "vllm:replicas=2")
    assert switch.launch(sync_without_a_compiler, switch.plan.for_replicas([0])) == [1, None]
