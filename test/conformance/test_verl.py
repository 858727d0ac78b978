"""verl's PPO loop on CPU ranks, with the settings of docs/verl.md. verl has its own environment."""

import itertools
import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
import reshard

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
STAND_INS = HERE / "verl_on_cpu"
PYTHON = ROOT / ".venv-verl/bin/python"
ENVIRONMENT = {
    "PYTHONPATH": f"{STAND_INS}:{HERE}:{ROOT / 'docs/examples/grpo'}",
    "VERL_USE_EXTERNAL_MODULES": "verl_platform",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    # At INFO, verl 0.9.1 fails on a message of its own under hybrid_engine=False.
    "VERL_LOGGING_LEVEL": "WARN",
    # Nothing leaves this host.
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
# Ray checks its GPUs against the first. With the second, each process would compile vLLM anew.
UNSET = ("CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE")

SHARED, SEPARATE = (
    re.findall(r"\S+=\S+", command)
    for command in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/verl.md").read_text(), re.S)
)
ONE_STEP_A_SYNC = "trainer.v1.separate_async.parameter_sync_step=1"

pytestmark = pytest.mark.timeout(1500)


def run_script(name, folder, *arguments):
    """`@` in an argument stands for `actor_rollout_ref.`."""
    inherited = {key: value for key, value in os.environ.items() if key not in UNSET}
    given = [argument.replace("@", "actor_rollout_ref.") for argument in arguments]
    log = folder / "log"
    with open(log, "w") as output:
        process = subprocess.Popen(
            [PYTHON, STAND_INS / name, folder, *given],
            cwd=folder,
            env=inherited | ENVIRONMENT,
            stdout=output,
            stderr=output,
        )
    try:
        assert process.wait() == 0, log.read_text()[-8000:]
    finally:
        process.send_signal(signal.SIGINT)  # Unlike a kill, it has Ray stop its processes.
        process.wait()
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def check_syncs(syncs, backend, steps, replicas):
    own = [sync for sync in syncs if sync["backend"] == backend]
    assert [sync["step"] for sync in own] == steps
    for sync in own:
        assert len(sync["replicas"]) == replicas
        for replica in sync["replicas"]:
            assert replica["version"] == sync["step"]
            assert replica["tokens"] == replica["trainer_tokens"]
            assert replica["gap"] < 1e-4
    # Each step moves the policy by far more, so that stale weights could not pass.
    logprobs = [sync["replicas"][0]["logprob"] for sync in own]
    assert all(abs(new - old) > 1e-2 for old, new in itertools.pairwise(logprobs))


def test_shared_devices_from_fsdp2_with_experts(tmp_path):
    settings = ["@actor.strategy=fsdp2", "@actor.fsdp_config.param_offload=True"]
    syncs = run_script("job.py", tmp_path, "experts", *SHARED, *settings)
    check_syncs(syncs, "naive", [0, 1, 2], 1)


def test_separate_and_shared_devices_from_fsdp1(tmp_path):
    settings = ["@actor.strategy=fsdp", "@actor.fsdp_config.param_offload=True", ONE_STEP_A_SYNC]
    syncs = run_script("job.py", tmp_path, "dense", *SEPARATE, *settings)
    check_syncs(syncs, "reshard", [0, 1, 2], 1)
    check_syncs(syncs, "naive", [0], 1)


def test_two_separate_replicas_from_fsdp2_with_lora(tmp_path):
    settings = [
        *("@actor.strategy=fsdp2", "@model.lora_rank=4", "@model.lora.merge=True"),
        *("@hybrid_engine=False", "@rollout.tensor_model_parallel_size=1", ONE_STEP_A_SYNC),
        "+@rollout.checkpoint_engine.engine_kwargs.reshard.staging=1MiB",
    ]
    syncs = run_script("job.py", tmp_path, "dense", *SEPARATE, *settings)
    check_syncs(syncs, "reshard", [0, 1, 2], 2)


def test_settings_that_a_sync_would_get_wrong_are_refused(tmp_path):
    expected = {
        "@model.lora_rank=4": "set model.lora.merge=True",
        "@rollout.quantization=fp8": "does not take rollout.quantization",
        "@actor.fsdp_config.qat.enable=True": "does not take QAT",
        "+@model.override_config.quantization_config=fp8": "a quantised checkpoint",
        "@model.mtp.enable=True @model.mtp.enable_rollout=True": "model.mtp.enable_rollout",
        "@rollout.disaggregation.enabled=True": "does not take rollout.disaggregation",
        "+@rollout.engine_kwargs.vllm.worker_extension_cls=pathlib.Path": "derive that class",
        "@model.lora_rank=4 @model.lora.merge=True": "accepted",
    }
    outcomes = run_script("try_settings.py", tmp_path, *expected)
    for outcome, words in zip(outcomes, expected.values(), strict=True):
        assert words in outcome


def test_without_verl_the_import_says_what_to_install():
    with pytest.raises(reshard.Error, match=r"needs verl, which is missing.*verl==0\.9\.1"):
        import reshard.verl as _  # noqa: F401
