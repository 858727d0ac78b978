"""After a run, SGLang's model holds what its own load_weights gives from the whole checkpoint."""

import copy
from types import SimpleNamespace

import oracle
import pytest
import real_models
import reshard
import torch
from launcher import run_ranks

RANKS = 4
OPTIONS = {
    "tp": "tp_size",
    "pp": "pp_size",
    "dp": "attn_dp_size",
    "ep": "ep_size",
    "dense_tp": "moe_dense_tp_size",
}
TP, PP, DP = {"tp": 4}, {"tp": 2, "pp": 2}, {"tp": 4, "dp": 2}
EP = [{"tp": 4, "ep": 4}, {"tp": 4, "ep": 2}]
# Without an all-to-all back end, shared experts are still cut.
WHOLE = {"dense_tp": 1, "shared_tp": 4}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
LATENT = {"moe_layer_freq": 1, "rope_parameters": YARN | {"rope_theta": 1e4}}
CASES = {
    "dense": [
        ("llama", {"mlp_bias": False}, [TP, PP]),
        ("mistral", {}, [TP, PP]),
        ("qwen2", {}, [TP, PP]),
        ("qwen3", {}, [TP, PP, DP, {"pp": 4}]),
        ("qwen3", {"num_hidden_layers": 6, "tie_word_embeddings": True}, [TP, {"pp": 4}]),
        ("gpt2", {}, [TP]),
        # Its vision tower's MLP has a width of 12, which SGLang pads.
        ("qwen2_5_vl", {}, [TP, PP]),
    ],
    "experts": [
        ("qwen3_moe", {}, [TP, PP, DP, *EP, DP | EP[0]]),
        ("qwen3_moe", {"tie_word_embeddings": True}, [TP]),
        ("mixtral", {}, [TP, PP, *EP]),
        ("deepseek_v3", LATENT, [TP, PP, DP, *EP, DP | EP[0] | WHOLE]),
        ("deepseek_v3", LATENT | {"q_lora_rank": None}, [TP]),
    ],
}
IN_BLOCKS = {
    "qwen3_moe": {"head_dim": 128},
    "deepseek_v3": LATENT
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "v_head_dim": 64}
    | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64},
}


def layout_text(sizes):
    return "sglang:dtype=bf16," + ",".join(f"{key}={size}" for key, size in sizes.items())


def engine_for(model, sizes):
    import sglang_on_cpu

    options = {option: sizes[key] for key, option in OPTIONS.items() if key in sizes}
    return sglang_on_cpu.engine(model.config, **options)


def weights_of(engine):
    return {name: p.detach() for name, p in engine.named_parameters()}


def derived_of(engine):
    """What the loader makes of latent attention's kv_b_proj."""
    modules = [(name, m) for name, m in engine.named_modules() if hasattr(m, "w_kc")]
    return {f"{name}.{key}": getattr(m, key) for name, m in modules for key in ("w_kc", "w_vc")}


def copied(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def compare_with_loader(rank, cases):
    for family, changes, meshes in cases:
        model = real_models.build(family, **changes)
        checkpoint = real_models.checkpoint_of(model)
        if family == "qwen3_moe":  # SGLang never ties this head, and would leave it unwritten.
            checkpoint.setdefault("lm_head.weight", checkpoint["model.embed_tokens.weight"])
        real_models.shard(model)
        for sizes in meshes:
            with real_models.naming(family, changes, sizes), engine_for(model, sizes) as engine:
                engine.load_weights(iter(checkpoint.items()))
                weights, derived = copied(weights_of(engine)), copied(derived_of(engine))
                assert bool(derived) == (family == "deepseek_v3")
                with reshard.connect(model, engine, timeout=60) as executor:
                    executor.audit()
                    oracle.poison(weights_of(engine) | derived_of(engine))
                    executor.run()
                oracle.assert_same(weights_of(engine) | derived_of(engine), weights | derived)
                oracle.poison(weights_of(engine))
                real_models.sync(model, f"fsdp2:dp={RANKS}", model, layout_text(sizes), engine)
                oracle.assert_same(weights_of(engine), weights)


@pytest.mark.parametrize("kind", CASES)
def test_preset_and_connect_equal_the_loader(kind):
    run_ranks(compare_with_loader, RANKS, CASES[kind], timeout=280)


def sync_biases(rank):
    model = real_models.shard(real_models.build("llama", mlp_bias=True))
    with engine_for(model, {"tp": 2}) as engine:
        for tensor in weights_of(engine).values():
            tensor.normal_()
        before = copied(weights_of(engine))
        with pytest.raises(reshard.Error, match=r"mlp\.\w+\.bias"):
            real_models.sync(model, "fsdp2:dp=2", model, layout_text({"tp": 2}), engine)
        with pytest.raises(reshard.Error, match=r"mlp\.\w+\.bias"):
            reshard.connect(model, engine, timeout=60)
        oracle.assert_same(weights_of(engine), before)


def test_the_mlp_biases_that_sglangs_llama_lacks_are_refused():
    run_ranks(sync_biases, 2, timeout=200)


def compare_fp8_with_loader(rank, family, changes):
    import sglang_on_cpu
    from reshard.engines.sglang._packing import Packing
    from sglang.srt.layers.quantization.fp8_utils import per_block_cast_to_fp8

    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    model = real_models.build(family, num_hidden_layers=2, **sizes, **changes)
    checkpoint = real_models.checkpoint_of(model)
    for name, tensor in list(checkpoint.items()):
        if "_proj" in name:
            checkpoint[name], checkpoint[f"{name}_scale_inv"] = per_block_cast_to_fp8(tensor)
    real_models.shard(model)
    config = copy.deepcopy(model.config)
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "scale_fmt": "ue8m0",
    }
    with sglang_on_cpu.engine(config, tp_size=2) as engine:
        engine.load_weights(iter(checkpoint.items()))
        written = {name: t for name, t in weights_of(engine).items() if not name.endswith("_scale")}
        expected, derived = copied(written), copied(derived_of(engine))
        assert torch.float8_e4m3fn in {tensor.dtype for tensor in expected.values()}
        oracle.poison(written)
        layout = layout_text({"tp": 2}) + ",quant=fp8"
        real_models.sync(config, "fsdp2:dp=2", model, layout, written, "256KiB")
        oracle.assert_same(written, expected)
        oracle.poison(written | derived_of(engine))
        with reshard.connect(model, engine, timeout=60) as executor:
            executor.run()
        oracle.assert_same(written | derived_of(engine), expected | derived)

        packing = Packing(SimpleNamespace(model=engine))
        packing.check()
        weight = engine.model.layers[0].self_attn.o_proj.weight
        for data, text in ((weight.data.T, "anew"), (weight.data.view(torch.int8), "integer")):
            weight.data = data
            with pytest.raises(reshard.Error, match=f"o_proj.weight .*{text}"):
                packing.check()


@pytest.mark.parametrize("family", IN_BLOCKS)
def test_fp8_equals_the_loader_on_a_quantised_checkpoint(family):
    run_ranks(compare_fp8_with_loader, 2, family, IN_BLOCKS[family], timeout=200)


def check_settings(rank):
    import sglang_on_cpu  # noqa: F401
    from reshard.engines.sglang import _settings
    from sglang.srt.server_args import ServerArgs

    _settings.check_settings(ServerArgs(model_path="dummy"))
    for name in _settings._REFUSED:
        with pytest.raises(reshard.Error, match=name.replace("_", "-")):
            _settings.check_settings(ServerArgs(model_path="dummy", **{name: 2}))


def test_each_refused_setting_is_one_of_sglangs():
    run_ranks(check_settings, 1, timeout=200)
