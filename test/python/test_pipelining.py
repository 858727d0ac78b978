"""Plans whose relays overlap their hops, and the choice among strategies."""

import pytest
import reshard
from oracle import tiny_config
from switching import Switch, sync_twice
from test_compiler import MODELS
from test_transforms import BLOCKY, Transformed
from test_transport import one_side_each

# Links this slow make even a tiny model worth pipelining.
SLOW = MODELS.parent / "runtime/models/slow-network.json"


def explain(model, train, rollout, placement="colocated", cluster="h100x8", **options):
    options |= {"placement": placement, "cluster": cluster, "train_state": "none"}
    return reshard.compile(MODELS / f"{model}.json", train, rollout, **options).explain()


def over_the_bound(report):
    return report["estimated_seconds"] / report["lower_bound_seconds"]


def pipelined(train, rollout, route, **options):
    # On so few ranks a ring can be as fast.
    options |= {"cluster": SLOW, "staging": "32KiB", "disable": "collectives"}
    switch = Switch(tiny_config(hidden_size=192), train, rollout, route, **options)
    assert switch.plan.explain()["pipelined"]
    return switch


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("train", "rollout", "route"),
    [
        ("fsdp2:dp=2", "hf:replicas=4", "hosts"),
        # The trainer's rank helps the engine that shares its host.
        ("fsdp2:dtype=float32", "vllm:replicas=3", "gloo"),
    ],
)
def test_pipelined_plans_give_exact_weights(train, rollout, route):
    pipelined(train, rollout, route, placement="separate").launch(sync_twice)


@pytest.mark.any_device
@pytest.mark.parametrize("disable", ["none", "collectives"])
def test_a_lora_factor_is_spread_to_all_that_merge_with_it(disable):
    layouts = ("fsdp2:dp=6,lora=2,lora_alpha=4", "vllm:tp=2,replicas=3")
    Transformed(BLOCKY, *layouts, "hosts", cluster=SLOW, disable=disable).launch(sync_twice)


def test_ranks_that_turn_out_to_share_a_host_skip_the_relays():
    pipelined("fsdp2:dp=4", "vllm:replicas=4", "pulls").launch(sync_twice)


@pytest.mark.any_device
def test_two_processes_share_a_pipeline():
    pipelined("fsdp2:dp=4", "vllm:replicas=4", "hosts").launch(one_side_each, extra=4, per_gpu=2)


@pytest.mark.parametrize(
    "job",
    [
        ("Qwen3-32B", "fsdp2:dp=16", "vllm:tp=4,replicas=4"),
        ("Llama-3.1-8B", "fsdp2:dp=8", "vllm:replicas=64", "separate"),
        ("Qwen2.5-7B", "fsdp2:dp=4", "vllm:replicas=12", "separate"),
        ("Qwen2.5-72B", "fsdp2:dp=64", "vllm:tp=8,replicas=8"),
        ("Llama-3.1-70B", "fsdp2:dp=16,replicas=4", "vllm:tp=8,replicas=8"),
        ("Llama-3.1-70B", "fsdp2:dp=12", "vllm:pp=4,replicas=7", "separate"),
    ],
)
def test_everyday_jobs_come_near_the_bound(job):
    assert 1 <= over_the_bound(explain(*job)) <= 1.15


@pytest.mark.parametrize(
    "job",
    [
        # One engine shares a host with seven trainers, whose bytes must leave on all rails.
        ("Qwen3-4B", "fsdp2:dp=47", "vllm:replicas=257", "separate"),
        ("Qwen3-32B", "fsdp2:dp=22", "vllm:pp=2,replicas=25", "separate"),
        # Every copy of the trainer serves, not only that beside an engine.
        ("Mistral-7B", "megatron:dp=7", "vllm:replicas=33", "separate"),
        ("Qwen2.5-7B", "megatron:dp=11", "vllm:replicas=517", "separate"),
        # Sixteen ranks hold the LoRA factors that all 256 merge with.
        ("Qwen2.5-72B", "fsdp2:dp=256,lora=16,lora_alpha=32", "vllm:tp=8,replicas=32", "separate"),
        # A trainer's host has the experts of only four rails' takers.
        ("Kimi-K2", "fsdp2:dp=128", "vllm:tp=8,pp=2,replicas=4,dp=8,ep=64", "separate"),
    ],
)
def test_no_few_links_hold_up_a_lopsided_job(job):
    assert 1 <= over_the_bound(explain(*job)) <= 1.4


@pytest.mark.parametrize(
    "job",
    [
        ("Qwen2.5-7B", "fsdp2:dp=4", "vllm:replicas=12", "separate"),
        ("Qwen2.5-7B", "megatron:tp=2,pp=2,dp=2", "vllm:tp=2,replicas=4"),
        ("Qwen3-30B-A3B", "megatron:tp=2,dp=8,ep=8", "vllm:tp=4,dp=2,ep=8,replicas=2"),
    ],
)
def test_no_plan_is_slower_than_its_baselines(job):
    seconds = explain(*job)["estimated_seconds"]
    others = [
        {"disable": name} for name in ("balance", "relay", "collectives", "merge", "pipeline")
    ]
    for options in [*others, {"strategy": "gather"}]:
        assert seconds <= explain(*job, **options)["estimated_seconds"], options


def test_a_plan_that_fits_comes_before_a_faster_one():
    job = ("Llama-3.1-8B", "fsdp2:dp=8", "vllm:replicas=64", "separate")
    fast, lean = explain(*job), explain(*job, disable="pipeline")
    assert fast["pipelined"] and fast["peak_device_bytes"] > lean["peak_device_bytes"]
    assert not explain(*job, device_memory=lean["peak_device_bytes"])["pipelined"]
