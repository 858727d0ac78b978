"""The simulator against reality: `tools/dev links`, as root.

Plans run over hosts made of network namespaces, whose links `tc tbf` limits to a rate that the
cluster description states. Nothing is fitted to the measurements. With `background`, it runs
`reshard bench --delta` on such hosts instead.
"""

import argparse
import statistics
import sys

import reshard
import torch
from hosts import make_hosts
from huggingface_hub import snapshot_download
from launcher import connect_store, run_ranks
from oracle import tiny_config
from reshard.commands._bench_background import compile_plans, format_report, measure
from switching import Switch

HOSTS, RANKS_PER_HOST, RUNS = 3, 2, 3
LINK_RATE = 25e6
# The limit counts whole Ethernet frames, of which TCP's payload is this much.
PAYLOAD_SHARE = 1448 / 1514
CLUSTER = {
    "ranks_per_host": RANKS_PER_HOST,
    "nics_per_host": 1,
    "nic": {"bandwidth": LINK_RATE * PAYLOAD_SHARE, "latency": "200us"},
    "local": {"bandwidth": "3GB/s", "latency": "50us"},
    "device": {"bandwidth": "6GB/s", "latency": "10us"},
}
CONFIG = tiny_config(
    hidden_size=512, intermediate_size=2048, head_dim=128, vocab_size=8192, num_hidden_layers=4
)
SWITCHES = [
    ("fsdp2:dp=2", "hf:replicas=4", "separate"),
    ("megatron:tp=2", "vllm:tp=2,replicas=2", "separate"),
    # The trainer shares its host with one engine, and the last host has one too.
    ("fsdp2", "hf:replicas=4", "separate"),
    ("fsdp2:dp=6", "vllm:replicas=6", "colocated"),
]
MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M", 7
BACKGROUND_SWITCHES = [
    ("fsdp2:dp=2,dtype=float32", "vllm:replicas=2"),
    ("fsdp2:dp=2", "vllm:replicas=4"),
]
PREDICTED = {
    "seconds": "estimated_seconds",
    "stall": "trainer_stall_seconds",
    "pause": "engine_pause_seconds",
}


def time_runs(rank, switch, hosts):
    store = connect_store()
    hosts.enter(rank // RANKS_PER_HOST)
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout, store=store) as executor:
        switch.sync(executor, train, rollout, 1)
        runs = [executor.run() for _ in range(RUNS)]
    return [stats.seconds - stats.phases["wait"] for stats in runs]


def predicted_and_measured(hosts, train, rollout, **options):
    switch = Switch(CONFIG, train, rollout, cluster=CLUSTER, staging="32MiB", **options)
    by_rank = switch.launch(time_runs, hosts)
    measured = statistics.median(map(max, zip(*by_rank, strict=True)))
    return switch.plan.explain()["estimated_seconds"], measured


def time_background(rank, hosts, plans, options, trainers):
    # The group that deals out the versions stays on loopback.
    hosts.enter(0 if rank < trainers else 1 + (rank - trainers) // RANKS_PER_HOST)
    return measure(torch.device("cpu"), plans, options)


def print_predictions(model, flags, report):
    """Of the machine, the simulator is told only the links' rate and that of a local copy."""
    samples, engine = report["syncs"]["background"], report["engine_bytes"]
    measured = {name: statistics.median(each[name] for each in samples) for name in samples[0]}
    memory = {"bandwidth": 2 * engine / measured["engine_copy"], "latency": "10us"}
    flags = flags | {"cluster": CLUSTER | {"device": memory}, "background": True}
    facts = reshard.compile(model, **flags).explain()
    for name, key in PREDICTED.items():
        print(f"Whole, {name}: predicted {facts[key]:.3f} s, measured {measured[name]:.3f} s")


def background():
    # The hosts reach no hub.
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    options = argparse.Namespace(model=model, lr=[1e-6, 1e-5], repeats=STEPS, transport="auto")
    with make_hosts(HOSTS, LINK_RATE) as hosts:
        for train, rollout in BACKGROUND_SWITCHES:
            flags = {"train": train, "rollout": rollout, "placement": "separate", "device": "cpu"}
            plans = compile_plans(model, flags | {"cluster": CLUSTER}, delta=True)
            facts = plans["delta"].explain()
            arguments = hosts, plans, options, len(facts["train_ranks"])
            report = run_ranks(time_background, facts["ranks"], *arguments, timeout=1800)[0]
            print(format_report(report))
            report["engine_bytes"] = plans["background"].explain()["engine_host_buffer_bytes"]
            print_predictions(model, flags, report)
            print(flush=True)


def main():
    print("| Switch | Disabled | Predicted | Measured | Error |\n|---|---|---|---|---|")
    with make_hosts(HOSTS, LINK_RATE) as hosts:
        for train, rollout, placement in SWITCHES:
            name = f"`{train}` -> `{rollout}`, {placement}"
            for disable in ("none", "pipeline,collectives"):
                predicted, measured = predicted_and_measured(
                    hosts, train, rollout, placement=placement, disable=disable
                )
                print(
                    f"| {name} | {disable} | {predicted:.2f} s | {measured:.2f} s "
                    f"| {predicted / measured - 1:+.0%} |",
                    flush=True,
                )
                name = ""


if __name__ == "__main__":
    background() if sys.argv[1:] == ["background"] else main()
