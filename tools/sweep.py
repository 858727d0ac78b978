"""How near plans come to the lower bound, over random jobs: `tools/dev sweep`.

A job is a real model, a cluster, a number of hosts for each side, and layouts that divide them
and whose weights fit. Times are simulated. The same seed gives the same jobs.
"""

import argparse
import itertools
import json
import os
import random
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
COMPILER = ROOT / "build/bin/reshard-compiler"
# With its ranks for each host, and how often it is drawn.
CLUSTERS = {
    "h100x8": (8, 6),
    "h200x8": (8, 1),
    "b200x8": (8, 1),
    "a100x8": (8, 1),
    "h100x8-ethernet": (8, 1),
    "gb200x72": (72, 1),
}
HOST_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
SIZES = (1, 2, 4, 8, 16, 32, 64)
# Of bf16 weights on a rank. A trainer also needs room for its optimizer.
TRAINER_BYTES, ENGINE_BYTES = 20e9, 50e9
# Below this bound, the fixed costs of a run count for as much as its routes.
LONG_SECONDS = 0.02


class Model:
    def __init__(self, path: Path) -> None:
        config = json.loads(path.read_text())
        self.path = path
        self.layers = config["num_hidden_layers"]
        self.heads = config["num_attention_heads"]
        self.kv_heads = config["num_key_value_heads"]
        counts = ("num_experts", "n_routed_experts", "num_local_experts")
        self.experts = max(config.get(key) or 1 for key in counts)
        self.width = config.get("moe_intermediate_size", config["intermediate_size"])
        hidden = config["hidden_size"]
        layer = hidden * (3 * self.width * self.experts + 3 * hidden)
        self.bytes = 2 * (self.layers * layer + 2 * hidden * config["vocab_size"])

    def trainers(self, ranks: int) -> Iterator[list[str]]:
        """The layouts on so many ranks, in a list for each framework."""
        yield [
            f"fsdp2:dp={ranks // copies},replicas={copies},dtype={dtype}{adapter}"
            for copies in (1, 1, 2, 4)
            for dtype in ("bfloat16", "float32")
            for adapter in [""] * 7 + [",lora=16,lora_alpha=32"]
            if ranks % copies == 0 and self.bytes * copies / ranks <= TRAINER_BYTES
        ]
        layouts = []
        for tp, pp, ep in itertools.product(SIZES[:4], SIZES[:5], SIZES):
            stage = -(-self.layers // pp)
            last = self.layers - stage * (pp - 1)
            cuts = pp * (ep if self.experts > 1 else tp)
            divides = not (self.kv_heads % tp or self.experts % ep or ranks % (pp * max(tp, ep)))
            if divides and last > 0 and self.bytes / cuts <= TRAINER_BYTES:
                keys = f"tp={tp},pp={pp},dp={ranks // tp // pp}"
                keys += f",last={last}" if last != stage else ""
                keys += f",ep={ep},etp=1" if self.experts > 1 else ""
                layouts.append(f"megatron:{keys}")
        yield layouts

    def engines(self, ranks: int) -> list[str]:
        layouts = []
        for tp, pp, dp in itertools.product(SIZES[:6], (1, 1, 1, 2), SIZES):
            size = tp * pp * dp
            shares_kv = self.kv_heads % tp == 0 or tp % self.kv_heads == 0
            if self.heads % tp or not shares_kv or ranks % size or self.bytes / size > ENGINE_BYTES:
                continue
            keys = f"vllm:tp={tp},pp={pp},replicas={ranks // size}"
            if dp == 1:
                layouts.append(keys)
            if self.experts > 1 and self.experts % (tp * dp) == 0:
                # Past tp=16, a dense layer would be cut inside a block of FP8.
                quants = ("none", "fp8") if tp <= 16 else ("none",)
                layouts += [f"{keys},dp={dp},ep={tp * dp},quant={q}" for q in quants]
        return layouts


def draw_job(rng: random.Random, models: list[Model], most_ranks: int, uneven: bool) -> list[str]:
    """The arguments of `reshard compile`."""
    while True:
        model = rng.choice(models)
        (cluster,) = rng.choices(list(CLUSTERS), [weight for _, weight in CLUSTERS.values()])
        host = CLUSTERS[cluster][0]
        for _ in range(50):
            trainers, engines = (host * rng.choice(HOST_COUNTS) for _ in range(2))
            separate = uneven or rng.random() < 0.5
            lent = rng.randrange(1, host) if uneven else 0
            trainers, engines = trainers - lent, engines + lent if separate else trainers
            # Nobody spreads a small model over a thousand GPUs.
            if trainers + separate * engines > min(most_ranks, max(2 * host, model.bytes / 2e7)):
                continue
            frameworks = [layouts for layouts in model.trainers(trainers) if layouts]
            if not frameworks or not model.engines(engines):
                continue
            return [
                str(model.path.relative_to(ROOT)),
                f"--train={rng.choice(rng.choice(frameworks))}",
                f"--rollout={rng.choice(model.engines(engines))}",
                f"--placement={'separate' if separate else 'colocated'}",
                f"--cluster={cluster}",
                f"--staging={rng.choice(['256MiB'] * 4 + ['64MiB', '1GiB'])}",
                f"--offload={'none' if separate else rng.choice(['none', 'optimizer', 'all'])}",
            ]


@dataclass
class Usage:
    output: str
    seconds: float
    mebibytes: float


def call(*arguments: str) -> Usage:
    with tempfile.TemporaryFile("w+") as errors:
        command = [str(COMPILER), *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, cwd=ROOT) as child:
            assert child.stdout
            output = child.stdout.read().decode()
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            errors.seek(0)
            sys.exit(f"reshard {shlex.join(arguments)}\n{errors.read()}")
    return Usage(output, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def measure(job: list[str]) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".rplan") as plan:
        compiled = call("compile", *job, "-o", plan.name)
        explained = call("explain", "--json", plan.name)
    report: dict[str, Any] = json.loads(explained.output)
    return report | {"job": job, "compile": compiled, "explain": explained}


def print_row(name: str, values: list[float], unit: str) -> None:
    if values:
        values = sorted(values)
        figures = statistics.median(values), values[len(values) * 9 // 10], values[-1]
        print(f"| {name} | {len(values)} | " + " | ".join(f"{v:.2f}{unit}" for v in figures) + " |")


def summarize(reports: list[dict[str, Any]]) -> None:
    def ratio(report: dict[str, Any]) -> float:
        return float(report["estimated_seconds"] / report["lower_bound_seconds"])

    long = [r for r in reports if r["lower_bound_seconds"] > LONG_SECONDS]
    short = [r for r in reports if r["lower_bound_seconds"] <= LONG_SECONDS]
    offloading = [r for r in reports if len(r["exit"]) > 1]
    gathered = [r for r in reports if r["gather_seconds"]]
    print("| | Jobs | Median | 9 in 10 | Worst |\n|---|---|---|---|---|")
    print_row("A run over its bound, where that is above 20 ms", [ratio(r) for r in long], "x")
    print_row(
        "A run less its bound, for the other jobs",
        [1e3 * (r["estimated_seconds"] - r["lower_bound_seconds"]) for r in short],
        " ms",
    )
    print_row(
        "The way in over its bound, with offloads",
        [r["enter_seconds"] / r["enter_lower_bound_seconds"] for r in offloading],
        "x",
    )
    print_row(
        "A run over `--strategy gather`",
        [r["estimated_seconds"] / r["gather_seconds"] for r in gathered],
        "x",
    )
    for name in ("compile", "explain"):
        print_row(f"`{name}`, CPU time", [r[name].seconds for r in reports], " s")
    print_row("`compile`, memory", [r["compile"].mebibytes / 1024 for r in reports], " GiB")
    print()
    for report in sorted(long, key=ratio, reverse=True)[:5]:
        print(f"{ratio(report):.2f}x: reshard compile {shlex.join(report['job'])}")
    if below := [report["job"] for report in reports if ratio(report) < 1]:
        sys.exit(f"these beat their lower bound, so it or the simulator is wrong: {below}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev sweep", description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1024, help="the most in one job")
    parser.add_argument("--uneven", action="store_true", help="one host has ranks of both sides")
    parser.add_argument("--disable", default="none", help="as for reshard compile")
    options = parser.parse_args()
    if options.jobs < 1 or options.ranks < 16:
        parser.error("expected at least 1 job and 16 ranks")
    # These two have other keys in their configs.
    others = ("gpt2", "Qwen2.5-VL-7B")
    paths = sorted((ROOT / "test/models").glob("*.json"))
    models = [Model(path) for path in paths if path.stem not in others]
    rng = random.Random(options.seed)
    jobs = [draw_job(rng, models, options.ranks, options.uneven) for _ in range(options.jobs)]
    summarize([measure([*job, f"--disable={options.disable}"]) for job in jobs])


if __name__ == "__main__":
    main()
