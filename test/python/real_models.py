"""Tiny models of every family, built and saved by transformers itself."""

import contextlib
import copy
import tempfile
from pathlib import Path

import reshard
import torch
import torch.distributed as dist
from reshard._native import _C
from reshard.commands._pieces import local_tensors
from safetensors.torch import load
from torch.distributed.fsdp import fully_shard

_DECODER = {
    "vocab_size": 70,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_LATENT = _DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_VISION = {"depth": 3, "hidden_size": 32, "intermediate_size": 12, "num_heads": 4}
_MROPE = {"rope_type": "default", "mrope_section": [1, 1, 0], "rope_theta": 1e4}

# The class of each family, and its sizes.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _DECODER | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("MistralForCausalLM", _DECODER),
    "qwen2": ("Qwen2ForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _DECODER | {"head_dim": 8}),
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "mixtral": ("MixtralForCausalLM", _DECODER | {"num_local_experts": 4}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _LATENT),
    "gpt2": (
        "GPT2LMHeadModel",
        {"vocab_size": 70, "n_embd": 16, "n_layer": 4, "n_head": 4, "n_positions": 64}
        | {"bos_token_id": 0, "eos_token_id": 1},
    ),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        {
            "text_config": _DECODER | {"rope_parameters": _MROPE},
            "vision_config": _VISION | {"out_hidden_size": 16, "patch_size": 2},
        },
    ),
    "critic": ("Qwen2ForTokenClassification", _DECODER | {"num_labels": 1}),
    "reward": ("LlamaForSequenceClassification", _DECODER | {"num_labels": 1}),
}
# Architectures that have no preset.
OTHERS = {
    "olmo2": ("Olmo2ForCausalLM", _DECODER),
    "glm4_moe": (
        "Glm4MoeForCausalLM",
        _DECODER
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True},
    ),
}


def build(family, seed=0, **changes):
    """An fp32 model in which every weight, bias and norm is random."""
    import transformers

    transformers.logging.disable_progress_bar()
    name, sizes = (FAMILIES | OTHERS)[family]
    cls = getattr(transformers, name)
    config = cls.config_class(
        architectures=[name], dtype="float32", **copy.deepcopy(sizes | changes)
    )
    model = cls(config).eval()
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3, generator=generator)
    return model


def checkpoint_of(model):
    """What save_pretrained writes. Collective, as only rank 0 saves."""
    saved = [None]
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        if dist.get_rank() == 0:
            saved[0] = load(Path(folder, "model.safetensors").read_bytes())
    dist.broadcast_object_list(saved)
    return saved[0]


def shard(model, mesh=None):
    """Wraps each layer in FSDP2, and then the whole."""
    for module in list(model.modules()):
        if isinstance(module, torch.nn.ModuleList):
            for layer in module:
                fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def sync(model, train, trainer, rollout, engine, staging=4096):
    """Compiles the switch and runs it once, on every rank. Returns the plan."""
    plan = reshard.compile(model, train=train, rollout=rollout, staging=staging)
    with reshard.Executor(plan, train=trainer, rollout=engine, timeout=60) as executor:
        executor.run()
    return plan


def blank_like(checkpoint):
    return {name: torch.full_like(tensor, torch.nan) for name, tensor in checkpoint.items()}


def assert_same_pieces(first, second, side, rank):
    """Two plans give the rank the same local tensors, made of the same pieces."""

    def plain(piece):
        sizes = (len(piece.rows), len(piece.cols))
        strides = tuple(s if n > 1 else 0 for s, n in zip(piece.strides, sizes, strict=True))
        return piece._replace(strides=strides)

    a, b = (
        {
            (t.chunk, t.name, t.dtype, t.shape, frozenset(map(plain, t.pieces)))
            for t in local_tensors(_C.Plan(plan.data), side, rank)
        }
        for plan in (first, second)
    )
    assert a == b, f"only in the first: {list(a - b)[:1]}; only in the second: {list(b - a)[:1]}"


@contextlib.contextmanager
def naming(*case):
    """Says which of a loop's cases failed."""
    try:
        yield
    except Exception as error:
        raise AssertionError(f"in the case {case}") from error
