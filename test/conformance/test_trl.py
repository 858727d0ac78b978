"""TRL's GRPO trainer on two CPU ranks, judged by the log-probability gap that TRL itself logs."""

import importlib
import sys
from unittest import mock

import pytest
import reshard
import serving
import tiny_policy
import torch
from launcher import run_ranks

LORA = {"target_modules": "all-linear", "modules_to_save": ["norm"]}
SLEEPS = {"vllm_enable_sleep_mode": True}
COLOCATED = {
    "awake": {"vllm_tensor_parallel_size": 2},
    "asleep": {"vllm_tensor_parallel_size": 2, **SLEEPS},
    "two_engines_with_lora": {"lora": LORA, **SLEEPS},
    "unsynced": {},
}
SERVED = {"unsynced": {}, "whole": {}, "lora": {"lora": LORA}}

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policy")
    tiny_policy.save_checkpoint(folder)
    return str(folder)


def train_each(rank, checkpoint, cases, common):
    import trl_on_cpu
    from reshard.trl import GRPOTrainer

    def train(name, settings):
        trainer = trl_on_cpu.make_trainer(GRPOTrainer, checkpoint, checkpoint, **settings, **common)
        trainer.vllm_generation._iter_named_params = None  # TRL's gather.
        if name == "unsynced":
            trainer.vllm_generation.sync_weights = lambda: None
        return trl_on_cpu.gaps(trainer)

    return {name: train(name, settings) for name, settings in cases.items()}


def check_gaps(gaps):
    for name, steps in gaps.items():
        assert len(steps) == 4, name
        if name == "unsynced":  # Both sides start from one checkpoint.
            assert steps[0] < 1e-4 and min(steps[1:]) > 1e-2
        else:
            assert all(gap < 1e-4 for gap in steps), name


def test_colocate_mode_follows_the_trainer(checkpoint):
    common = {"vllm_mode": "colocate"}
    check_gaps(run_ranks(train_each, 2, checkpoint, COLOCATED, common, timeout=1000)[0])


def test_server_mode_follows_the_trainer(checkpoint):
    flags = (*serving.BACKEND, "--logprobs-mode", "processed_logprobs", "-tp", 2)
    with serving.vllm_serve(checkpoint, *flags) as (url, _):
        common = {"vllm_mode": "server", "vllm_server_base_url": url}
        check_gaps(run_ranks(train_each, 2, checkpoint, SERVED, common, timeout=800)[0])


def refuse(rank, checkpoint):
    import trl_on_cpu
    from reshard.trl import GRPOTrainer
    from trl.distributed import DistributedBackend
    from trl.generation.vllm_generation import VLLMGeneration
    from trl.trainer import grpo_trainer

    def make(model=checkpoint, **settings):
        return trl_on_cpu.make_trainer(GRPOTrainer, model, checkpoint, **settings)

    # Neither DeepSpeed nor bitsandbytes is installed, so only their marks are there.
    zero3 = mock.patch.object(DistributedBackend, "is_zero3", True)
    with zero3, pytest.raises(reshard.Error, match=r"ZeRO-3.*train with FSDP"):
        make()
    model = grpo_trainer.create_model_from_path(checkpoint, device_map=None)
    packed = type("Params4bit", (torch.nn.Parameter,), {"__module__": "bitsandbytes.nn"})
    model.lm_head.weight.__class__ = packed
    with pytest.raises(reshard.Error, match=r"lm_head\.weight is a 4-bit weight"):
        make(model)
    with pytest.raises(reshard.Error, match="connect has no option stagin"):
        make(keywords={"connect_options": {"stagin": "1MiB"}}).train()
    assert grpo_trainer.VLLMGeneration is VLLMGeneration
    make(use_vllm=False, max_steps=1).train()

    del sys.modules["reshard.trl"], VLLMGeneration._init_vllm
    with pytest.raises(ImportError, match=r"_init_vllm, which trl 1\.20\.0 does not give"):
        importlib.import_module("reshard.trl")


def test_what_it_cannot_take_is_refused_by_name(checkpoint):
    run_ranks(refuse, 1, checkpoint, timeout=600)


def test_without_trl_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    with pytest.raises(reshard.Error, match=r"needs trl, which is missing.*trl==1\.20\.0"):
        importlib.import_module("reshard.trl")
