"""After a run, vLLM's model holds what its own load_weights gives from the whole checkpoint."""

import oracle
import pytest
import real_models
import reshard
import torch
from launcher import run_ranks

RANKS = 4
DENSE = [{"tp": 4}, {"tp": 2, "pp": 2}, {"pp": 2, "dp": 2}]
SPARSE = [*DENSE, {"tp": 4, "ep": 4}, {"tp": 2, "dp": 2, "ep": 4}, {"tp": 2, "pp": 2, "ep": 2}]
UNEVEN = [{"pp": 4}, {"dp": 4, "ep": 4}]
CASES = {
    "dense": [(f, {}, DENSE) for f in ("llama", "mistral", "qwen2", "qwen3", "gpt2", "qwen2_5_vl")],
    "experts": [
        ("qwen3_moe", {"mlp_only_layers": [1]}, SPARSE),
        ("mixtral", {}, SPARSE),
        ("qwen3_moe", {"num_hidden_layers": 6, "num_experts": 6}, UNEVEN),
    ],
    "latent": [("deepseek_v3", {}, SPARSE), ("deepseek_v3", {"q_lora_rank": None}, DENSE[:1])],
}


def layout_text(sizes):
    return "vllm:dtype=bf16," + ",".join(f"{key}={size}" for key, size in sizes.items())


def weights_of(engine):
    # FP8 attention has scales for the KV cache, which vLLM drops once loading ends.
    return {
        name: p.detach() for name, p in engine.named_parameters() if not name.endswith("_scale")
    }


def loaded(engine, checkpoint):
    engine.load_weights(iter(checkpoint.items()))
    return {name: tensor.clone() for name, tensor in weights_of(engine).items()}


def compare_with_loader(rank, cases):
    import vllm_on_cpu

    for family, changes, meshes in cases:
        model = real_models.build(family, **changes)
        checkpoint = real_models.checkpoint_of(model)
        real_models.shard(model)
        for sizes in meshes:
            with (
                real_models.naming(family, sizes),
                vllm_on_cpu.engine(model.config, **sizes) as engine,
            ):
                expected = loaded(engine, checkpoint)
                traced = reshard.trace_layout(engine, checkpoint)
                oracle.assert_same(weights_of(engine), expected)
                plans = []
                for layout in (layout_text(sizes), traced):
                    oracle.poison(weights_of(engine))
                    plans.append(
                        real_models.sync(model, f"fsdp2:dp={RANKS}", model, layout, engine)
                    )
                    oracle.assert_same(weights_of(engine), expected)
                real_models.assert_same_pieces(*plans, "rollout", rank)


@pytest.mark.parametrize("kind", CASES)
def test_preset_and_trace_equal_the_loader(kind):
    run_ranks(compare_with_loader, RANKS, CASES[kind], timeout=280)


def quantised(checkpoint):
    """An FP8 checkpoint, by vLLM's own block cast."""
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    result = dict(checkpoint)
    for name, tensor in checkpoint.items():
        if "_proj" in name and name.endswith(".weight"):
            result[name], result[f"{name}_scale_inv"] = per_block_cast_to_fp8(tensor, [128, 128])
    return result


def compare_fp8_with_loader(rank):
    import vllm_on_cpu

    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64}
    for family, changes in (
        ("qwen3_moe", {"head_dim": 128, "mlp_only_layers": [0]}),
        ("deepseek_v3", latent | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64}),
    ):
        model = real_models.build(family, num_hidden_layers=2, **sizes, **changes)
        checkpoint = quantised(real_models.checkpoint_of(model))
        real_models.shard(model)
        for mesh in ({"tp": 2}, {"tp": 2, "ep": 2}):
            with vllm_on_cpu.engine(model.config, fp8=True, **mesh) as engine:
                expected = loaded(engine, checkpoint)
                assert torch.float8_e4m3fn in {tensor.dtype for tensor in expected.values()}
                oracle.poison(weights_of(engine))
                layout = layout_text(mesh) + ",quant=fp8"
                real_models.sync(model, "fsdp2:dp=2", model, layout, weights_of(engine), "256KiB")
                oracle.assert_same(weights_of(engine), expected)


def test_fp8_equals_the_loader_on_a_quantised_checkpoint():
    run_ranks(compare_fp8_with_loader, 2)
