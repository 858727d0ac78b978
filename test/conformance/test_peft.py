"""LoRA adapters under FSDP2 arrive as PEFT's own merge gives them."""

import copy

import pytest
import real_models
import reshard
import torch
from launcher import run_ranks

CASES = [
    ("qwen2", {"target_modules": "all-linear"}, ""),
    ("llama", {}, ",lora_targets=q_proj+v_proj"),
    ("gpt2", {"fan_in_fan_out": True}, ",lora_targets=c_attn"),
    ("qwen3_moe", {"target_modules": ["o_proj"], "use_rslora": True}, None),
]


def adapted(family, **options):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    return peft.get_peft_model(real_models.build(family), config)


def compare(rank):
    for family, options, keys in CASES:
        model = adapted(family, **options)
        expected = real_models.checkpoint_of(copy.deepcopy(model).merge_and_unload())
        real_models.shard(model)
        layouts = [] if keys is None else [f"fsdp2:dp=2,lora=3,lora_alpha=5{keys}"]
        layouts += [] if family == "gpt2" else [reshard.layout_of(model)]
        for layout in layouts:
            with real_models.naming(family, layout):
                result = real_models.blank_like(expected)
                real_models.sync(model, layout, model, "hf:replicas=2", result)
                torch.testing.assert_close(result, expected, rtol=0, atol=1e-6)

    with pytest.raises(reshard.Error, match=r"cannot merge .*lora_magnitude_vector"):
        reshard.layout_of(adapted("llama", use_dora=True))


def test_merged_weights_equal_pefts():
    run_ranks(compare, 2)
