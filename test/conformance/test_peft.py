"""LoRA adapters under FSDP1 and FSDP2 arrive as PEFT's own merge gives them."""

import copy

import oracle
import real_models
import reshard
import torch
from launcher import run_ranks
from switching import refusal
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import CustomPolicy

CASES = [
    ("qwen2", {"target_modules": "all-linear"}, ""),
    ("llama", {}, ",lora_targets=q_proj+v_proj"),
    ("gpt2", {"fan_in_fan_out": True}, ",lora_targets=c_attn"),
    ("qwen3_moe", {"target_modules": ["o_proj"], "use_rslora": True}, None),
    ("llama", {"layers_to_transform": [1, 3], "modules_to_save": ["norm", "lm_head"]}, None),
    ("llama", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 7}}, None),
    ("mistral", {"target_modules": ["embed_tokens", "lm_head"]}, None),
]


def adapted(family, **options):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    return peft.get_peft_model(real_models.build(family), config)


def merged(model):
    return real_models.checkpoint_of(copy.deepcopy(model).merge_and_unload())


def receive(model, layout, trainer, expected):
    result = real_models.blank_like(expected)
    real_models.sync(model, layout, trainer, "hf:replicas=2", result)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-6)


def under_fsdp():
    for family, options, keys in CASES:
        with real_models.naming(family, options):
            model = adapted(family, **options)
            for name, tensor in model.named_parameters():
                if ".modules_to_save." in name:
                    tensor.data += 1
            expected = merged(model)
            flat = FullyShardedDataParallel(
                copy.deepcopy(model), device_id=torch.device("cpu"), use_orig_params=True
            )
            receive(model, reshard.layout_of(flat), flat, expected)
            real_models.shard(model)
            receive(model, reshard.layout_of(model), model, expected)
            if keys is not None:
                receive(model, f"fsdp2:dp=2,lora=3,lora_alpha=5{keys}", model, expected)


def in_units_of_their_own():
    """Without use_orig_params, FSDP1 has to keep trained and frozen parameters apart."""
    import peft

    model = adapted("qwen2", target_modules="all-linear")
    expected = merged(model)
    model.add_adapter("ref", peft.LoraConfig(r=2, init_lora_weights=False))
    trained = [
        m for name, m in model.named_modules() if name.endswith(".default") and m._parameters
    ]
    units = {*trained, *model.base_model.model.model.layers}
    policy = CustomPolicy(units.__contains__)
    flat = FullyShardedDataParallel(model, device_id=torch.device("cpu"), auto_wrap_policy=policy)
    layout = reshard.layout_of(flat)
    receive(model, layout, flat, expected)
    model.base_model.set_adapter("ref")
    message = str(refusal(receive, model, layout, flat, expected))
    assert "the plan adds these adapters" in message and "the forward adds" in message


def changing_state():
    import peft

    model = adapted("llama")
    base = real_models.checkpoint_of(real_models.build("llama"))
    for name, alpha in (("ref", 5), ("strong", 10)):
        model.add_adapter(name, peft.LoraConfig(r=3, lora_alpha=alpha, init_lora_weights=False))
    expected, result = merged(model), real_models.blank_like(base)
    preset = "hf:replicas=2,lora=3,lora_alpha=5,lora_targets=q_proj+v_proj"
    for layout in (preset, reshard.layout_of(model)):
        plan = reshard.compile(model, layout, "hf:replicas=2")
        with reshard.Executor(plan, train=model, rollout=result) as executor:

            def refused(cause, plan=plan, executor=executor):
                oracle.poison(result)
                for error in (
                    refusal(executor.run),
                    refusal(reshard.Executor, plan, train=model, rollout=result),
                ):
                    assert str(error).count(cause) == 1, error
                assert all(tensor.isnan().all() for tensor in result.values())

            model.merge_adapter()
            refused("unmerge_adapter()")
            receive(model, reshard.layout_of(model), model, expected)
            receive(model, "hf:replicas=2", model, expected)
            model.unmerge_adapter()
            with model.disable_adapter():
                refused("disabled")
                receive(model, reshard.layout_of(model), model, base)
            model.set_adapter("strong")
            refused("scale is 3.33333, but the plan's is 1.66667")
            model.base_model.set_adapter(["default", "ref"])
            refused("sum of default and ref")
            for name in ("ref", "default"):
                model.set_adapter(name)
                executor.run()
                torch.testing.assert_close(result, merged(model), rtol=0, atol=1e-6)
    assert "the plan does not" in str(refusal(receive, model, "hf:replicas=2", model, base))

    model = adapted("llama", use_rslora=True)
    assert "scale is 2.88675" in str(refusal(receive, model, preset, model, base))
    assert "pass the model" in str(refusal(reshard.layout_of, model.state_dict()))
    tied = adapted("qwen2", target_modules=["lm_head"])
    assert "tied" in str(refusal(reshard.layout_of, tied))

    ia3 = peft.get_peft_model(real_models.build("llama"), peft.IA3Config(init_ia3_weights=False))
    for model, cause in (
        (adapted("llama", use_dora=True), "lora_magnitude_vector"),
        (adapted("llama", lora_bias=True), "lora_bias"),
        (adapted("llama", trainable_token_indices=[1, 2]), "TrainableTokensLayer"),
        (ia3, "ia3"),
    ):
        assert cause in str(refusal(reshard.layout_of, model))
        expected = merged(model)
        model.merge_adapter()
        receive(model, reshard.layout_of(model), model, expected)


def compare(rank):
    changing_state()
    under_fsdp()
    in_units_of_their_own()


def test_the_engine_gets_what_the_forward_computes():
    run_ranks(compare, 2, timeout=280)
