"""`reshard run`, `reshard bench` and the demo, as a user starts them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import emulator
import pytest
import reshard
import torch
from devices import device_type
from oracle import FINAL_NORM, make_checkpoint, tiny_config
from reshard.commands._bench_background import format_report
from reshard.commands._run import main
from safetensors.torch import save_file
from switching import refusal

pytestmark = pytest.mark.any_device

ROOT = Path(__file__).parents[2]
CONFIG = tiny_config(num_attention_heads=6, num_key_value_heads=3, hidden_size=24, vocab_size=150)


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file(make_checkpoint(CONFIG, 0), tmp_path / "model.safetensors")
    plan = reshard.compile(CONFIG, train="megatron:pp=2,dtype=float32", rollout="vllm:tp=3")
    plan.save(tmp_path / "model.rplan")
    return tmp_path


def command(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def reshard_command(*arguments):
    return command(Path(sys.executable).with_name("reshard"), *arguments)


def test_run(model):
    trace = model / "trace.json"
    output = reshard_command("run", model / "model.rplan", "--checkpoint", model, "--trace", trace)
    assert "All 45 rollout tensors equal the checkpoint" in output
    assert ("mean nothing" in output) == (" ms" not in output) == emulator.active()
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {"rank 0", "rank 1", "rank 2"}


@pytest.mark.parametrize("quant", ["fp8_per_channel", "mxfp8"])
def test_run_checks_each_encoding(tmp_path, quant):
    config = tiny_config(hidden_size=64, intermediate_size=64, num_hidden_layers=1, head_dim=32)
    save_file(make_checkpoint(config, 0), tmp_path / "model.safetensors")
    reshard.compile(config, train="hf", rollout=f"vllm:quant={quant}").save(tmp_path / "q.rplan")
    output = reshard_command("run", tmp_path / "q.rplan", "--checkpoint", tmp_path)
    assert "rollout tensors equal the checkpoint" in output


@pytest.mark.parametrize("placement", ["colocated", "separate"])
def test_run_checks_only_the_engines_that_a_plan_serves(model, placement):
    plan = reshard.compile(CONFIG, "fsdp2:dp=2", "vllm:replicas=2", placement=placement)
    plan.for_replicas([1]).save(model / "one.rplan")
    output = reshard_command("run", model / "one.rplan", "--checkpoint", model)
    assert "All 15 rollout tensors equal the checkpoint" in output


def test_run_under_torchrun(model):
    reshard.compile(CONFIG, train="fsdp2:dp=2", rollout="vllm").save(model / "two.rplan")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    run = [Path(sys.executable).with_name("reshard"), "run", model / "two.rplan"]
    output = command(*torchrun, "--nproc-per-node=2", *run, "--checkpoint", model)
    assert "All 15 rollout tensors equal the checkpoint" in output


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        (None, f"{FINAL_NORM} is missing"),
        (torch.ones(5), f"{FINAL_NORM} is [5], expected [24]"),
        ("truncated", "cannot read"),
    ],
)
def test_run_refuses_the_wrong_checkpoint(model, norm, message):
    path, tensors = model / "model.safetensors", make_checkpoint(CONFIG, 0) | {FINAL_NORM: norm}
    save_file({name: t for name, t in tensors.items() if isinstance(t, torch.Tensor)}, path)
    if isinstance(norm, str):
        path.write_bytes(path.read_bytes()[:-1])
    assert message in str(refusal(main, [str(model / "model.rplan"), "--checkpoint", str(model)]))


@pytest.mark.parametrize(
    "layouts",
    [
        # Rank 3 has no messages, and NCCL's first call waits for it too.
        "--train fsdp2:dp=2,replicas=2,dtype=float32 --rollout vllm:tp=3",
        "--train megatron:tp=3,pp=2 --rollout vllm:pp=2 --placement separate",
    ],
)
def test_bench(model, layouts):
    report = json.loads(reshard_command("bench", model, *layouts.split(), "--repeats=1", "--json"))
    assert report["emulated"] == ("mean nothing" in report.get("warning", "")) == emulator.active()
    assert report["methods"].keys() == {"reshard", "p2p", "gather", "floor"}
    assert all(method["seconds"] > 0 for method in report["methods"].values())
    assert 0 < report["bytes_moved"] <= report["rollout_bytes"]
    assert report["offload"]["methods"].keys() == {"reshard", "per_tensor", "copy"}
    assert 0 < report["peak"]["measured_bytes"] <= report["peak"]["planned_bytes"]


def test_bench_of_deltas(model):
    config = tiny_config(hidden_size=128, intermediate_size=512, head_dim=32, vocab_size=256)
    (model := model / "wider.json").write_text(json.dumps(config))
    options = "--train fsdp2:dp=2,dtype=float32 --rollout vllm --delta --lr 1e-6 --repeats 2"
    report = json.loads(reshard_command("bench", model, *options.split(), "--json"))
    rows = report["syncs"]
    assert rows.keys() == {"blocking", "background", "delta, dense", "delta, lr 1e-06"}
    whole = rows["blocking"][0]["bytes"]
    assert (
        rows["background"][0]["bytes"] == whole <= rows["delta, dense"][0]["bytes"] < 1.02 * whole
    )
    for step in rows["delta, lr 1e-06"]:
        assert 0 < step["entropy"] < step["bytes"] < step["index and value"] < whole / 2
    assert "best other, x reshard" in format_report(report)


@pytest.mark.emulated
def test_bench_with_more_messages_than_one_nccl_group_takes(model):
    (model / "config.json").write_text(json.dumps(tiny_config(num_hidden_layers=60)))
    options = "--train fsdp2:dp=2 --rollout vllm:replicas=2 --skip gather --skip memory --repeats 1"
    output = reshard_command("bench", model, *options.split())
    assert "equal those of p2p" in output and "mean nothing" in output


def test_demo_without_a_hub(tmp_path):
    output = command(ROOT / "docs/examples/demo.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "seeded random weights" in output
    assert f"Switched on {device_type()} tensors" in output
    assert ("x as long" in output) != emulator.active()
    assert "546 of 546 rollout tensors equal" in output
