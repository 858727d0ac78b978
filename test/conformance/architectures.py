"""Small configs for any architecture of transformers, made by shrinking its default one."""

import copy
import dataclasses

import torch
import transformers

# Each goes to every config that has such a field. No two sizes are equal where that can be
# helped, so that a transposition shows.
SMALL = {
    "vocab_size": 328,
    "vocab_size_per_layer_input": 328,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 128,
    "original_max_position_embeddings": 128,
    "sliding_window": 16,
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "hidden_size_per_layer_input": 8,
    "intermediate_size": 80,
    "ffn_dim": 80,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    # Experts.
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "moe_num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "moe_intermediate_size": 24,
    "intermediate_size_mlp": 72,
    "shared_intermediate_size": 56,
    "shared_expert_intermediate_size": 56,
    "moe_shared_expert_intermediate_size": 56,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    # Latent and sparse attention.
    "q_lora_rank": 40,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 28,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "index_n_heads": 2,
    "index_topk": 16,
    # Linear attention and Mamba.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "mamba_num_heads": 8,
    "mamba_n_heads": 8,
    "mamba_head_dim": 32,
    "mamba_d_head": 32,
    "mamba_d_ssm": 256,
    "mamba_d_state": 12,
    "ssm_state_size": 12,
    "n_groups": 2,
    # Other spellings.
    "n_layer": 2,
    "n_embd": 128,
    "n_head": 4,
    "n_positions": 128,
    "word_embed_proj_dim": 128,
    "rotary_dim": 16,
}
TOWER = {
    "num_hidden_layers": 2,
    "depth": 2,
    "hidden_size": 32,
    "embed_dim": 32,
    "intermediate_size": 44,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_heads": 2,
    "head_dim": 16,
    "out_hidden_size": 128,
    "image_size": 16,
    "patch_size": 4,
    "num_position_embeddings": 16,
    "position_embedding_size": 20,
    "pos_emb_height": 4,
    "pos_emb_width": 4,
    "deepstack_visual_indexes": [1],
    "fullatt_block_indexes": [1],
}


def rotary(sections, **more):
    return {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": sections,
            **more,
        }
    }


BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
LATENT = BIASED_ROUTER | {"num_key_value_heads": 4}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}
QWEN3_5 = {
    "text_config": HYBRID | rotary([2, 1, 1], partial_rotary_factor=0.25, mrope_interleaved=True),
    "vision_config": {"deepstack_visual_indexes": []},
}
QWEN3_VL = {"text_config": rotary([6, 5, 5]) | {"tie_word_embeddings": False}}
GEMMA4 = WINDOWED | {"per_layer_config": {}}

# By class, what an architecture needs beyond that. A word after a space names a variant.
CHANGES = {
    "AfmoeForCausalLM": {
        "score_func": "sigmoid",
        "route_norm": True,
        "n_group": 1,
        "topk_group": 1,
    },
    "DeepseekV2ForCausalLM": {"num_key_value_heads": 4},
    "DeepseekV3ForCausalLM": LATENT,
    "DeepseekV32ForCausalLM": LATENT,
    "DeepseekV4ForCausalLM": {
        "topk_method": "noaux_tc",
        "num_key_value_heads": 1,
        "head_dim": 512,
        "o_groups": 2,
        "o_lora_rank": 12,
        "mlp_layer_types": ["hash_moe", "moe"],
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    },
    "Gemma3ForCausalLM": WINDOWED,
    "Gemma3ForConditionalGeneration": {
        "text_config": WINDOWED,
        "vision_config": {"vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "Gemma4ForConditionalGeneration": {
        "text_config": GEMMA4 | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
        "vision_config": {},
    },
    "Gemma4ForConditionalGeneration sharing": {
        "text_config": GEMMA4
        | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "vision_config": {"use_clipped_linears": True, "standardize": True},
    },
    "Glm4MoeForCausalLM": BIASED_ROUTER
    | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "Glm4MoeLiteForCausalLM": LATENT | {"first_k_dense_replace": 1},
    "Glm4vForConditionalGeneration": {"text_config": {"attention_bias": True}},
    "Glm4vMoeForConditionalGeneration": {"text_config": {"head_dim": 32, "use_qk_norm": False}},
    "GlmMoeDsaForCausalLM": LATENT,
    # vLLM takes the merger's width from here, and transformers from the tower.
    "GlmOcrForConditionalGeneration": {"text_config": {"intermediate_size": 384}},
    "GptOssForCausalLM": WINDOWED,
    "HYV3ForCausalLM": {
        "first_k_dense_replace": 1,
        "expert_hidden_dim": 24,
        "qk_norm": True,
        "route_norm": True,
    },
    "HunYuanDenseV1ForCausalLM": {"head_dim": 32},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 32},
    "Kimi_K25ForConditionalGeneration": {
        "text_config": LATENT,
        "projection_hidden_size": 32,
        "tie_word_embeddings": False,
    },
    "Lfm2ForCausalLM": {
        "block_dim": 128,
        "conv_dim": 128,
        "layer_types": ["conv", "full_attention"],
    },
    "Lfm2MoeForCausalLM": {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "LongcatFlashForCausalLM": {
        "num_layers": 1,
        "ffn_hidden_size": 80,
        "expert_ffn_hidden_size": 24,
        "num_key_value_heads": 4,
        "moe_topk": 2,
        "zero_expert_num": 2,
        "zero_expert_type": "identity",
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
    },
    "Mamba2ForCausalLM": {"num_heads": 8},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True},
    "NemotronForCausalLM": {"num_key_value_heads": 2},
    "NemotronHForCausalLM": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]
    },
    "Olmo3ForCausalLM": WINDOWED,
    "Qwen2ForCausalLM": {"tie_word_embeddings": True},
    "Qwen2VLForConditionalGeneration": {
        "text_config": rotary([6, 5, 5]),
        "vision_config": {"hidden_size": 128},
    },
    "Qwen2_5_VLForConditionalGeneration": {"text_config": rotary([6, 5, 5])},
    "Qwen3NextForCausalLM": HYBRID,
    "Qwen3VLForConditionalGeneration": QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": QWEN3_VL,
    "Qwen3_5ForConditionalGeneration": QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": QWEN3_5,
}

# Where a released config.json, which vLLM reads, differs from a saved one. None takes a key out.
RELEASED = {
    "DeepseekV4ForCausalLM": {
        "compress_ratios": [128, 4],
        "num_hash_layers": 1,
        "expert_dtype": "bf16",
        "layer_types": None,
        "mlp_layer_types": None,
        "rope_parameters": None,
    },
    "Kimi_K25ForConditionalGeneration": {
        "architectures": ["KimiK25ForConditionalGeneration"],
        "vision_config": {"init_pos_emb_height": 4, "init_pos_emb_width": 4},
    },
    "Qwen3VLMoeForConditionalGeneration": {"text_config": {"norm_topk_prob": True}},
}


# Their released checkpoints have a prefix that a model made from a config does not save.
PREFIXED = {
    f"{name}ForConditionalGeneration"
    for name in [
        "Cohere2Vision",
        "Gemma3",
        "Llava",
        "LlavaNext",
        "LlavaNextVideo",
        "LlavaOnevision",
        "PaliGemma",
    ]
}


# Parts of vision towers that the model's forward does not reach, and that vLLM does not build.
LAST_LAYER = ["*vision_tower.encoder.layers.1.*", "*vision_tower.post_layernorm.*"]
HEAD = ["*vision_tower.head.*"]
UNUSED = {
    "Cohere2VisionForConditionalGeneration": HEAD,
    "LlavaForConditionalGeneration": LAST_LAYER,
    "LlavaNextForConditionalGeneration": LAST_LAYER,
    "LlavaNextVideoForConditionalGeneration": [*LAST_LAYER, "*image_newline"],
    "LlavaOnevisionForConditionalGeneration": [*HEAD, "*vision_tower.post_layernorm.*"],
    "PaliGemmaForConditionalGeneration": HEAD,
}


def _shrunk(default, sizes, changes):
    fields = {field.name for field in dataclasses.fields(default)}
    values = {}
    for key, value in sizes.items():
        field = key if key in fields else default.attribute_map.get(key)
        # A size that is unset by default switches something on, or is derived from the others.
        if field in fields and (vars(default).get(field) is not None or key == "n_routed_experts"):
            values[field] = value
    for key in default.sub_configs:
        inner = getattr(default, key)
        if inner is None and key in changes:
            inner = default.sub_configs[key]()
        if inner is not None:
            own = SMALL if key in ("text_config", "language_config") else TOWER
            values[key] = _shrunk(inner, own, changes.get(key, {})) | {
                "model_type": inner.model_type
            }
    return values | {key: value for key, value in changes.items() if key not in default.sub_configs}


def small_model(architecture):
    cls = getattr(transformers, architecture.split()[0])
    values = _shrunk(cls.config_class(), SMALL, CHANGES.get(architecture, {}))
    config = cls.config_class(dtype="float32", **values)
    with torch.device("meta"):
        if (count := cls(copy.deepcopy(config)).num_parameters()) > 40e6:
            raise ValueError(f"it still has {count} parameters")
    return cls(config).eval()
