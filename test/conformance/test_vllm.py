"""After a run, vLLM's model holds what its own load_weights gives from the whole checkpoint."""

import oracle
import pytest
import real_models
import reshard
import torch
from launcher import run_ranks
from reshard._native import _C

RANKS = 4
DENSE = [{"tp": 4}, {"tp": 2, "pp": 2}, {"pp": 2, "dp": 2}]
SPARSE = [*DENSE, {"tp": 4, "ep": 4}, {"tp": 2, "dp": 2, "ep": 4}, {"tp": 2, "pp": 2, "ep": 2}]
UNEVEN = [{"pp": 4}, {"dp": 4, "ep": 4}]
CASES = {
    "dense": [(f, {}, DENSE) for f in ("llama", "mistral", "qwen2", "qwen3", "gpt2", "qwen2_5_vl")],
    "experts": [
        ("qwen3_moe", {"mlp_only_layers": [1]}, SPARSE),
        ("qwen3_moe", {"tie_word_embeddings": True}, UNEVEN[:1]),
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
                # By default the preset also has the ends that older releases built on every stage.
                presets = [layout_text(sizes)]
                if family in ("qwen3_moe", "qwen2_5_vl") and "pp" in sizes:
                    presets.append(f"{presets[0]},ends=used")
                plans = []
                for layout in (*presets, traced):
                    oracle.poison(weights_of(engine))
                    plans.append(
                        real_models.sync(model, f"fsdp2:dp={RANKS}", model, layout, engine)
                    )
                    oracle.assert_same(weights_of(engine), expected)
                real_models.assert_same_pieces(*plans[-2:], "rollout", rank)


@pytest.mark.parametrize("kind", CASES)
def test_preset_and_trace_equal_the_loader(kind):
    run_ranks(compare_with_loader, RANKS, CASES[kind], timeout=280)


def by_blocks(powers):
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    return lambda tensor: per_block_cast_to_fp8(tensor, [128, 128], use_ue8m0=powers)


def quantised(checkpoint, cast):
    result = dict(checkpoint)
    for name, tensor in checkpoint.items():
        if "_proj" in name and name.endswith(".weight"):
            result[name], result[f"{name}_scale_inv"] = cast(tensor)
    return result


def compare_fp8_with_loader(rank):
    import vllm_on_cpu

    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 256}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64}
    for family, powers, changes in (
        ("qwen3_moe", False, {"head_dim": 128, "mlp_only_layers": [0]}),
        ("deepseek_v3", True, latent | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64}),
    ):
        model = real_models.build(family, num_hidden_layers=2, **sizes, **changes)
        checkpoint = quantised(real_models.checkpoint_of(model), by_blocks(powers))
        real_models.shard(model)
        stated = vllm_on_cpu.BLOCK_FP8 | ({"scale_fmt": "ue8m0"} if powers else {})
        for mesh in ({"tp": 2}, {"tp": 2, "ep": 2}):
            with vllm_on_cpu.engine(model.config, fp8=stated, **mesh) as engine:
                expected = loaded(engine, checkpoint)
                assert torch.float8_e4m3fn in {tensor.dtype for tensor in expected.values()}
                oracle.poison(weights_of(engine))
                layout = layout_text(mesh) + ",quant=fp8"
                real_models.sync(engine, "fsdp2:dp=2", model, layout, weights_of(engine), "256KiB")
                oracle.assert_same(weights_of(engine), expected)
                oracle.poison(weights_of(engine))
                with reshard.connect(model, engine, timeout=60) as executor:
                    executor.run(verify=True)
                oracle.assert_same(weights_of(engine), expected)


def test_fp8_equals_the_loader_on_a_quantised_checkpoint():
    run_ranks(compare_fp8_with_loader, 2)


def connect_across_meshes(rank):
    import vllm_on_cpu

    model = real_models.build("qwen3_moe", num_hidden_layers=4)
    checkpoint = real_models.checkpoint_of(model)
    real_models.shard(model)
    robin = {"tp": 4, "ep": 4, "expert_placement_strategy": "round_robin"}
    for sizes, axes in (
        ({"tp": 2, "pp": 2}, [("tp", 2), ("pp", 2)]),
        ({"tp": 2, "dp": 2, "ep": 4}, [("tp", 4)]),
        (robin, [("tp", 4)]),
    ):
        with real_models.naming(sizes), vllm_on_cpu.engine(model.config, **sizes) as engine:
            expected = loaded(engine, checkpoint)
            with reshard.connect(model, engine, timeout=60) as executor:
                assert _C.Plan(executor.plan.data).rollout.axes == axes
                executor.audit()
                oracle.poison(weights_of(engine))
                executor.run()
            oracle.assert_same(weights_of(engine), expected)


def test_connect_finds_stages_and_expert_placements():
    run_ranks(connect_across_meshes, RANKS, timeout=200)
