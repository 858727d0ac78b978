"""The compiler as a user meets it: commands, IR, limits and refusals."""

import json
import os
import random
import re
import resource
import subprocess
import sys
from pathlib import Path

import pytest
import reshard
from oracle import tiny_config
from reshard.trainers._fit import MODEL_TYPES

MODELS = Path(__file__).parents[1] / "models"
BIN = Path(sys.executable).parent
SMALL = MODELS / "Qwen2.5-0.5B.json"
LAYOUTS = ["--train", "fsdp2:dp=2", "--rollout", "vllm:tp=2"]
PASSES = [
    "add-operands",
    "intersect",
    "choose-sources",
    "relay",
    "schedule",
    "form-collectives",
    "split-rounds",
    "assign-staging",
    "plan-memory",
]
LARGE = [
    ("Qwen2.5-7B", "fsdp2:dp=8", "vllm:tp=2,replicas=4", "colocated"),
    ("Qwen3-235B-A22B", "megatron:tp=4,pp=2,dp=8,ep=32,etp=1", "vllm:tp=8,dp=8,ep=64", "separate"),
    ("Llama-3.1-405B", "fsdp2:dp=512", "vllm:tp=16,replicas=32", "colocated"),
    (
        "DeepSeek-V3",
        "megatron:pp=16,dp=16,ep=16,first=3,last=2",
        "vllm:tp=32,replicas=8",
        "separate",
    ),
    (
        "Kimi-K2",
        "megatron:pp=8,dp=32,ep=32,first=7,last=6",
        "vllm:tp=8,dp=16,ep=128,quant=fp8",
        "separate",
    ),
    (
        "Kimi-K2",
        "megatron:tp=2,pp=16,dp=32,ep=64,etp=1,first=3,last=2",
        "vllm:tp=8,dp=16,ep=128,replicas=8",
        "colocated",
    ),
]


def command(*arguments, program="reshard", status=0, **options):
    done = subprocess.run(
        [BIN / program, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--train fsdp2:dp=8 --rollout vllm:tp=2,replicas=8 --cluster h100x8 --staging 8MiB",
        "--train fsdp2:dp=3,lora=4,lora_alpha=8 --rollout vllm:quant=fp8 --offload auto",
        "--train megatron:tp=2,pp=2 --rollout hf --strategy gather --rollout-memory managed",
    ],
)
def test_ir_resumes_to_the_same_bytes(flags, tmp_path):
    direct, resumed, ir = tmp_path / "direct", tmp_path / "resumed", tmp_path / "0.mlir"
    command("compile", SMALL, *flags.split(), "-o", direct)
    command("compile", SMALL, *flags.split(), "--emit", "mlir", "-o", ir)
    for name in PASSES:
        command("compile", ir, "-o", resumed)
        assert resumed.read_bytes() == direct.read_bytes(), f"before {name}"
        before, ir = ir, tmp_path / f"{name}.mlir"
        command(before, f"--reshard-{name}", "-o", ir, program="reshard-opt")
    assert reshard.compile(ir).data == direct.read_bytes()


def test_a_path_a_folder_and_a_dict_give_the_same_bytes(tmp_path):
    (tmp_path / "config.json").write_bytes(SMALL.read_bytes())
    models = (SMALL, tmp_path, json.loads(SMALL.read_text()))
    assert len({reshard.compile(model, "fsdp2:dp=2", "vllm:tp=2") for model in models}) == 1


@pytest.mark.parametrize(("model", "train", "rollout", "placement"), LARGE)
def test_large_plans_are_small_and_near_the_bound(model, train, rollout, placement, tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    path = tmp_path / "plan"
    flags = f"--train {train} --rollout {rollout} --placement {placement} --cluster h100x8"
    command(
        "compile", MODELS / f"{model}.json", *flags.split(), "-o", path, preexec_fn=limit_memory
    )
    assert path.stat().st_size <= 64 << 20
    report = reshard.Plan.load(path).explain()
    assert 1 <= report["estimated_seconds"] / report["lower_bound_seconds"] <= 1.25
    assert 1 <= report["bytes_moved"] / report["bytes_lower_bound"] <= 1.02
    assert report["gather_seconds"] > report["estimated_seconds"]
    assert report["peak_staging_bytes"] <= 256 << 20


def test_coarse_rows_do_not_unbalance_later_tensors():
    model = MODELS / "Llama-3.1-405B.json"
    report = reshard.compile(model, "fsdp2:dp=5120", "vllm:tp=16,replicas=320").explain()
    assert report["estimated_seconds"] <= 1.25 * report["lower_bound_seconds"]


@pytest.mark.parametrize(
    ("disabled", "train", "rollout"),
    [
        ("balance", "megatron:tp=8,dp=4", "vllm:tp=32"),
        ("relay", "megatron:tp=4,pp=2,dp=2", "vllm:tp=2,pp=2,replicas=16"),
        ("pipeline,collectives", "fsdp2:dp=4", "vllm:replicas=12"),
        ("merge", "megatron:tp=4,pp=2,dp=2", "vllm:tp=2,pp=2,replicas=16"),
        ("pipeline", "fsdp2:dp=8", "vllm:tp=2,replicas=16"),
    ],
)
def test_each_optimisation_earns_its_place(disabled, train, rollout):
    def seconds(**options):
        model = MODELS / "Llama-3.1-70B.json"
        plan = reshard.compile(model, train, rollout, placement="separate", **options)
        return plan.explain()["estimated_seconds"]

    # A pipeline has no collectives, so they earn theirs in plain plans.
    assert seconds(disable=disabled.rpartition(",")[0] or None) < seconds(disable=disabled)


def test_tensors_go_largest_first():
    phases = reshard.compile(SMALL, "fsdp2:dp=2", "vllm:tp=2", staging="8MiB").explain()["phases"]
    sizes = [tensor["bytes"] for phase in phases for tensor in phase["tensors"]]
    assert len(phases) > 3
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_plans_check_and_respect_the_bound(seed):
    pick = random.Random(seed).choice
    train = pick(["fsdp2:dp=5", "fsdp2:dp=3,tp=2", "megatron:tp=2,pp=2,dp=3", "megatron:dp=4,ep=4"])
    rollout = pick(["vllm:tp=4,replicas=3", "vllm:tp=2,dp=3,ep=6", "hf:replicas=7", "vllm:pp=2"])
    staging = pick([1 << 16, 1 << 20, 1 << 30])
    report = reshard.compile(
        MODELS / "Qwen3-30B-A3B.json",
        train,
        rollout,
        placement=pick(["colocated", "separate"]),
        cluster={"ranks_per_host": pick([1, 2, 3, 8]), "nics_per_host": 1},
        staging=staging,
        strategy=pick(["overlap", "overlap", "gather"]),
        disable=pick(["none", "none", "balance", "relay", "collectives", "merge"]),
    ).explain()
    assert report["peak_staging_bytes"] <= staging
    assert report["bytes_moved"] >= report["bytes_lower_bound"]
    assert report["estimated_seconds"] >= report["lower_bound_seconds"]


@pytest.mark.parametrize("mode", ["resident", "engine", "managed"])
@pytest.mark.parametrize("offload", ["none", "auto", "grads,weights"])
def test_the_least_limit_works_and_one_byte_less_does_not(mode, offload):
    def compile_with(limit):
        options = {"rollout_memory": mode, "offload": offload, "kv_cache": "100MiB"}
        return reshard.compile(SMALL, "fsdp2:dp=16", "vllm:tp=2", device_memory=limit, **options)

    with pytest.raises(reshard.Error, match="over the limit of 1 B") as refusal:
        compile_with(1)
    least = int(re.search(r"--device-memory (\d+)", str(refusal.value))[1])
    assert compile_with(least).explain()["peak_device_bytes"] == least
    with pytest.raises(reshard.Error, match=f"--device-memory {least}"):
        compile_with(least - 1)


def test_auto_moves_only_what_it_must():
    def leaving(cache):
        options = {"offload": "auto", "rollout_memory": "engine", "kv_cache": cache}
        plan = reshard.compile(SMALL, "fsdp2:dp=2", "vllm:tp=2", device_memory="3GB", **options)
        steps = [step.partition(" but ")[0] for step in plan.explain()["enter"]]
        return [step for step in steps if step.startswith(("offload", "release"))]

    assert leaving(0) == []
    assert leaving("0.7GB") == ["release grads"]
    assert leaving("1.2GB") == ["release grads", "offload weights"]
    assert leaving("1.7GB") == ["release grads", "offload optimizer"]


def test_nccl_buffers_count_on_gpus():
    def connections(model, **options):
        plan = reshard.compile(MODELS / model, "fsdp2:dp=2", "vllm:tp=2", **options)
        return plan.explain()["peak_device_parts"]["connections"]

    for model in ("Qwen2.5-0.5B.json", "Qwen2.5-7B.json"):
        assert connections(model, device="cpu") == 0
        assert (
            connections(model, device="cuda") == connections(model, cluster="h100x8") == 384 << 20
        )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--staging lots", 1, "--staging is 'lots', not a size"),
        ("--staging=-1", 1, "--staging is '-1', not a size"),
        ("--kv-cache 0.9", 1, "a size and not a share of the memory"),
        ("--device-memory 0.85", 1, "a size and not a share of the memory"),
        ("--staging 8", 1, "must be at least 32"),
        ("--offload moments", 1, "lists 'moments'; expected none, auto, or any of grads"),
        ("--placement apart", 1, "expected colocated or separate"),
        ("--cluster a100", 1, "neither h100x8 nor a JSON or YAML file"),
        ("--speed 11", 2, "--speed"),
    ],
)
def test_bad_flags_leave_the_old_plan(flags, status, message, tmp_path):
    (plan := tmp_path / "plan").write_text("old")
    assert message in command("compile", SMALL, *LAYOUTS, *flags.split(), "-o", plan, status=status)
    assert plan.read_text() == "old"
    assert os.listdir(tmp_path) == ["plan"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "usage: reshard"),
        (["frobnicate"], 2, "unknown command 'frobnicate'"),
        (["compile", SMALL, *LAYOUTS], 2, "-o is missing"),
        (["compile", SMALL, "--train", "hf", "-o", "plan"], 2, "--rollout is missing"),
        (["compile", "absent.json", *LAYOUTS, "-o", "plan"], 1, "cannot read absent.json"),
        (["compile", SMALL, *LAYOUTS, "-o", "absent/plan"], 1, "cannot write absent/plan"),
        (["compile", SMALL, *LAYOUTS, "-o", SMALL], 1, "would overwrite the input"),
        (["verify", SMALL], 1, "not a reshard plan"),
        (["explain", "."], 1, "cannot read .: Is a directory"),
    ],
)
def test_bad_commands(arguments, status, message, tmp_path):
    assert message in command(*arguments, status=status, cwd=tmp_path)
    assert not os.listdir(tmp_path)


def test_no_output_replaces_a_config_or_comes_alone(tmp_path):
    (config := tmp_path / "config.json").write_bytes(SMALL.read_bytes())
    assert "overwrite" in command("compile", tmp_path, *LAYOUTS, "-o", config, status=1)
    reshard.compile(tmp_path, "fsdp2:dp=2,order=tp-dp-pp", "hf").save(tmp_path / "plan")
    command("explain", "plan", "--html=page", "--trace=absent/trace", status=1, cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "plan"]


def test_a_full_disk_leaves_nothing(tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    arguments = ("compile", SMALL, *LAYOUTS, "-o", tmp_path / "plan")
    assert "cannot write" in command(*arguments, status=1, preexec_fn=limit_files)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected JSON or YAML with keys"),
        ('{"ranks_per_host": 2', "line 1"),
        ("gpus: 8", "unknown key gpus; expected name, ranks_per_host"),
        ("ranks_per_host: 0", "ranks_per_host must be from 1"),
        ("ranks_per_host: 2\nranks_per_host: 4", "given twice"),
        ("nic: {bandwidth: 400Gb/s}", "write bytes, as in 50GB/s"),
        ("nic: {bandwidth: 0}", "at least 1 byte per second"),
        ("nic: [1, 2]", "nic needs one plain value"),
    ],
)
def test_bad_cluster_files(text, message, tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(text)
    with pytest.raises(reshard.Error, match=message):
        reshard.compile(SMALL, "hf", "hf", cluster=path)


def test_a_cluster_reads_alike_as_json_and_yaml(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(
        "\ufeffranks_per_host: 1  # One GPU.\r\nnic:\r\n  bandwidth: 2GB/s\r\n  latency: 1ms\r\n"
    )
    as_json = {"ranks_per_host": 1, "nic": {"bandwidth": 2e9, "latency": 0.001}}
    plans = {reshard.compile(SMALL, "fsdp2:dp=2", "hf", cluster=c) for c in (path, as_json)}
    assert len(plans) == 1
    assert plans.pop().explain()["lower_bound_seconds"] == pytest.approx(494_032_768 / 2e9)


def test_a_damaged_plan_does_not_load(tmp_path):
    reshard.compile(SMALL, "hf", "vllm").save(path := tmp_path / "plan")
    path.write_bytes(path.read_bytes()[:-1] + b"\1")
    with pytest.raises(reshard.Error, match="plan: the plan is damaged"):
        reshard.Plan.load(path)


def test_a_plan_states_its_device_and_counts_tables_on_any():
    config = tiny_config(num_hidden_layers=8)

    def explain(**flags):
        return reshard.compile(config, "fsdp2:dp=2", "vllm:tp=2", staging=64, **flags).explain()

    cpu, cuda = explain(device="cpu"), explain(device="cuda")
    assert (cpu["device"], cuda["device"]) == ("cpu", "cuda")
    assert explain(cluster="h100x8")["device"] == explain(offload="auto")["device"] == "cuda"
    assert explain(cluster="h100x8", device="cpu")["peak_device_parts"]["connections"] == 0
    parts = cpu["peak_device_parts"]
    assert parts["tables"] > parts["train_weights"] and parts["allocator"] == 0
    assert all(cuda["peak_device_parts"][part] > 0 for part in ("connections", "allocator"))
    with pytest.raises(reshard.Error, match="tables"):
        explain(device="cpu", device_memory=cpu["peak_device_bytes"] - parts["tables"])
    with pytest.raises(reshard.Error, match="cpu or cuda"):
        explain(device="tpu")


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"rollout": "vllm:tp=2"}, {"rollout": "vLLM:TP=2,"}),
        ({"rollout": "vllm:tp=2,pp=2"}, {"rollout": "vllm:tensor_parallel_size=2, --pp-size=2"}),
        ({"rollout": "hf:dtype=bf16"}, {"rollout": "HuggingFace:torch_dtype=BF16"}),
        ({"rollout": "vllm:dtype=float16"}, {"rollout": "vllm:dtype=half"}),
        ({"rollout": "vllm:quant=fp8"}, {"rollout": "vllm:quantization=FP8"}),
        ({"train": "megatron:tp=2"}, {"train": "Megatron-LM:tensor_model_parallel_size=2"}),
        ({"kv_cache": "80GB", "staging": "512MB"}, {"kv_cache": "80G", "staging": "512m"}),
        ({"kv_cache": "80GiB"}, {"kv_cache": "80Gi"}),
        ({"kv_cache": 72_000_000_000}, {"kv_cache": 72e9 + 0.1}),
        ({"offload": "grads,master,optimizer,weights"}, {"offload": "all"}),
        ({"offload": "grads,weights"}, {"offload": "Gradients, params,"}),
        ({"placement": "separate", "device": "cuda"}, {"placement": "Separate", "device": "GPU"}),
    ],
)
def test_other_spellings_give_the_same_plan(usual, other):
    layouts = {"train": "fsdp2:dp=2", "rollout": "vllm"}
    assert reshard.compile(SMALL, **layouts | usual) == reshard.compile(SMALL, **layouts | other)


@pytest.mark.parametrize(
    ("side", "usual", "other"),
    [
        ("train", "hf:lora=4,lora_alpha=8", "hf:lora=4,lora_alpha=8,lora_targets=all-linear"),
        ("rollout", "vllm:tp=2,dp=2,ep=4", "vllm:tp=2,dp=2,enable_expert_parallel=True"),
        ("rollout", "vllm", "vllm:dtype=auto"),
        ("rollout", "vllm:tp=2", "vllm:tp=2,enable_expert_parallel=false"),
        (
            "rollout",
            "vllm:tp=2,ep=2,expert_placement=round_robin",
            "vllm:tp=2,ep=2,expert_placement_strategy=round_robin",
        ),
        ("train", "megatron:pp=2", "megatron:pp=2,virtual_pipeline_model_parallel_size=None"),
    ],
)
def test_the_frameworks_own_words_give_the_same_layout(side, usual, other):
    def pieces(layout):
        layouts = {"train": "hf", "rollout": "vllm", side: layout}
        flags = [f"--{name}={value}" for name, value in layouts.items()]
        ir = command("compile", MODELS / "Qwen3-30B-A3B.json", *flags, "--emit=mlir")
        return [line for line in ir.splitlines() if "reshard.mesh" not in line]

    assert pieces(usual) == pieces(other)


def test_two_words_for_expert_parallelism_must_agree():
    with pytest.raises(reshard.Error, match="expected 1, as enable_expert_parallel says"):
        layout = "vllm:tp=2,ep=2,enable_expert_parallel=false"
        reshard.compile(MODELS / "Qwen3-30B-A3B.json", "hf", layout)


def test_python_knows_the_compilers_architectures():
    with pytest.raises(reshard.Error) as caught:
        reshard.compile({"model_type": "unheard"}, "hf", "hf")
    listed = re.search(r"expected ([^;.]*)", str(caught.value))[1]
    assert set(re.split(r", | or ", listed)) == set(MODEL_TYPES)


def test_what_is_probably_not_meant_warns(recwarn):
    reshard.compile(SMALL, "hf", "vllm", kv_cache="70B", reserve=0, cluster="h100x8")
    assert not recwarn
    with pytest.warns(UserWarning, match="--kv-cache is 70 bytes; for gigabytes, write 70GB"):
        reshard.compile(SMALL, "hf", "vllm", kv_cache=70)
    with pytest.warns(UserWarning, match="does not fit h100x8, which has 74.5 GiB a rank: rank 0"):
        reshard.compile(MODELS / "Qwen2.5-72B.json", "hf", "vllm", cluster="h100x8")
    with pytest.warns(UserWarning, match="which has 1.00 MiB a host: it pins"):
        reshard.compile(SMALL, "hf", "vllm", offload="all", cluster={"host_memory": "1MiB"})


def test_scheduled_ir_refuses_flags_that_the_schedule_has_read(tmp_path):
    ir, scheduled = tmp_path / "0.mlir", tmp_path / "1.mlir"
    command("compile", SMALL, *LAYOUTS, "--staging=8MiB", "--emit=mlir", "-o", ir)
    passes = [f"--reshard-{name}" for name in PASSES[: PASSES.index("schedule") + 1]]
    command(ir, *passes, "-o", scheduled, program="reshard-opt")
    for flag in ({"staging": "1MiB"}, {"rollout_memory": "managed"}):
        with pytest.raises(reshard.Error, match="too late for IR that is after schedule"):
            reshard.compile(scheduled, **flag)
    same = reshard.compile(scheduled, staging="8MiB", rollout_memory="resident")
    assert same == reshard.compile(ir)


@pytest.mark.parametrize(
    ("train", "rollout"),
    [
        ("fsdp2:dp=2048", "vllm:dp=64,ep=64,quant=fp8,replicas=32"),
        ("megatron:pp=8,dp=32,ep=32,first=7,last=6,source=master", "vllm:tp=32,replicas=8"),
    ],
)
def test_finely_cut_experts_stay_within_the_limit_on_overlaps(train, rollout):
    plan = reshard.compile(MODELS / "DeepSeek-V3.json", train, rollout)
    assert len(plan.data) <= 128 << 20


def test_presets_differ_and_a_file_can_start_from_one():
    def bound(cluster):
        plan = reshard.compile(SMALL, "fsdp2:dp=16", "vllm:replicas=16", cluster=cluster)
        return plan.explain()["lower_bound_seconds"]

    names = ("gb200x72", "b200x8", "H200x8", "a100x8", "h100x8-ethernet")
    bounds = [bound(name) for name in names]
    assert bounds == sorted(bounds) and len(set(bounds)) >= 4
    assert bound({"base": "h100x8-ethernet", "device_memory": "94GB"}) == bounds[-1]
    with pytest.raises(reshard.Error, match="the built-in clusters are h100x8, h200x8"):
        bound({"base": "tpu"})
