"""Each encoding leaves in vLLM what it loads from a checkpoint that its own quantiser made."""

import copy
from importlib import import_module

import oracle
import pytest
import real_models
import reshard
import torch
from launcher import run_ranks

SKIPPED = ["lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": SKIPPED}


def compressed(form, weights, inputs):
    common = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {"targets": ["Linear"], "weights": common | weights}
    group["input_activations"] = common | inputs | {"dynamic": True}
    head = {"quant_method": "compressed-tensors", "format": form, "ignore": SKIPPED}
    return head | {"config_groups": {"group_0": group}}


def cases():
    """A quantization_config, `quant=` values that it goes with, the scales' name, a quantiser."""
    from vllm.model_executor.layers.quantization.online import fp8 as online
    from vllm.model_executor.layers.quantization.utils import mxfp8_utils
    from vllm.utils.deep_gemm import per_block_cast_to_fp8

    def per_block(block, **options):
        return lambda weight: per_block_cast_to_fp8(weight, block, **options)

    def per_channel(weight):
        scales = online._fp8_channel_scale(online.weight_amax(weight, dim=-1, keepdim=True))
        return online._fp8_quant_per_channel(weight, scales), scales

    ue8m0 = FP8 | {"weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    yield ue8m0, ["fp8", "fp8_ue8m0"], "_scale_inv", per_block([128, 128], use_ue8m0=True)
    yield FP8 | {"weight_block_size": [64, 64]}, ["auto"], "_scale_inv", per_block([64, 64])
    channel = compressed("float-quantized", {"strategy": "channel"}, {"strategy": "token"})
    yield channel, ["auto", "fp8_per_channel"], "_scale", per_channel
    groups = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    microscaled = compressed("mxfp8-quantized", groups, groups)
    yield microscaled, ["fp8", "mxfp8"], "_scale", mxfp8_utils._mxfp8_e4m3_quantize_torch


def select_no_kernels():
    """Quantised layers pick a kernel as they are built, and a CPU has none."""
    from vllm.model_executor.layers.quantization import fp8

    root = f"{fp8.__package__}.compressed_tensors"
    for kind in ("fp8", "mxfp8"):
        linear = import_module(f"{root}.schemes.compressed_tensors_w8a8_{kind}")
        experts = import_module(f"{root}.compressed_tensors_moe.compressed_tensors_moe_w8a8_{kind}")
        setattr(linear, f"init_{kind}_linear_kernel", fp8.init_fp8_linear_kernel)
        setattr(experts, f"select_{kind}_moe_backend", fp8.select_fp8_moe_backend)


def weights_of(engine):
    """Attention's scales are for the KV cache."""
    return {name: p.detach() for name, p in engine.named_parameters() if ".attn." not in name}


def scribble(weights):
    for tensor in weights.values():
        tensor.view(torch.uint8).fill_(1)


def compare(rank, connects):
    import vllm_on_cpu

    select_no_kernels()
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    model = real_models.build(
        "qwen3_moe", num_hidden_layers=2, head_dim=128, mlp_only_layers=[0], **sizes
    )
    with torch.no_grad():
        edges = model.model.layers[0].self_attn.q_proj.weight
        edges[:128, :128] = edges[200] = 0
        edges[201] *= 1e-4
        # Where a rounded logarithm and an exact one disagree.
        edges[256:272, ::32] = 7 * (1 + torch.arange(16)[:, None] * 2.0**-23)
    plain = real_models.checkpoint_of(model)
    real_models.shard(model)
    for stated, keys, suffix, quantise in cases():
        checkpoint = dict(plain)
        for name, tensor in plain.items():
            if name.endswith("_proj.weight"):
                checkpoint[name], checkpoint[name + suffix] = quantise(tensor)
        config = copy.deepcopy(model.config)
        config.quantization_config = stated
        for ep, key in enumerate(keys, 1):
            with real_models.naming(stated, key), vllm_on_cpu.engine(config, tp=2, ep=ep) as engine:
                engine.load_weights(iter(checkpoint.items()))
                weights = weights_of(engine)
                expected = {name: tensor.clone() for name, tensor in weights.items()}
                scribble(weights)
                layout = f"vllm:dtype=bf16,tp=2,ep={ep},quant={key}"
                real_models.sync(config, "fsdp2:dp=2", model, layout, weights, "256KiB")
                oracle.assert_same(weights, expected)
                if connects:
                    with reshard.connect(model, engine, timeout=60) as executor:
                        executor.audit()
                        scribble(weights)
                        executor.run(verify=True)
                        report = executor.plan.explain()
                    assert not report["replayed"]["tensors"] and not report["by_loader"]["tensors"]
                    oracle.assert_same(weights_of(engine), expected)


@pytest.mark.quick
def test_every_encoding_equals_the_engines_quantiser():
    run_ranks(compare, 2, False, timeout=280)


def test_connect_finds_every_encoding_in_the_engine():
    run_ranks(compare, 2, True, timeout=400)
