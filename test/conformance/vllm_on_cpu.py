"""Builds vLLM's own model classes on Gloo ranks."""

# ruff: noqa: E402

import contextlib
import copy
import os
import tempfile

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOGGING_LEVEL="ERROR",
)

import torch
import torch.distributed as dist
import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

# The wheel is built for CUDA, and would find no platform by itself.
vllm.platforms._current_platform = CpuPlatform()

# Modules look these kernels up as they are built, but only a forward pass would call them.
for kernel in ("silu_and_mul", "gelu_new"):
    torch.library.define(f"_C::{kernel}", "(Tensor(a!) out, Tensor x) -> ()")

from vllm import ModelRegistry, distributed
from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import mla
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
from vllm.model_executor.layers.quantization import fp8 as fp8_layers
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models.utils import _model_to_pp_missing_layer_names
from vllm.utils.torch_utils import set_default_torch_dtype

# The latent attention kernel has no CPU back end. It has no weights of its own either.
mla.MLAAttention = torch.nn.Identity
# FP8 layers pick a kernel as they are built, and most CPUs have none.
fp8_layers.init_fp8_linear_kernel = lambda **_: None
fp8_layers.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, None)


@contextlib.contextmanager
def engine(config, tp=1, pp=1, dp=1, ep=1, fp8=False):
    """This rank's part of the model. The sizes multiply to the number of ranks."""
    rank, world = dist.get_rank(), dist.get_world_size()
    distributed.init_distributed_environment(world, rank, local_rank=rank, backend="gloo")
    # vLLM inspects a class that is not yet imported in a child process, which has no platform.
    (name,) = config.architectures
    ModelRegistry.register_model(name, ModelRegistry._try_load_model_cls(name))
    if fp8:
        config = copy.deepcopy(config)
        config.quantization_config = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [
                f"model.layers.{layer}.mlp.gate" for layer in range(config.num_hidden_layers)
            ],
        }
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model_config = ModelConfig(
            folder, skip_tokenizer_init=True, enforce_eager=True, dtype="bfloat16"
        )
    parallel_config = ParallelConfig(
        tensor_parallel_size=tp,
        pipeline_parallel_size=pp,
        data_parallel_size=dp,
        data_parallel_rank=rank // (tp * pp),
        enable_expert_parallel=ep > 1,
        distributed_executor_backend="mp",
    )
    vllm_config = VllmConfig(model_config=model_config, parallel_config=parallel_config)
    with set_current_vllm_config(vllm_config):
        distributed.initialize_model_parallel(tp, pp, backend="gloo")
        try:
            with set_default_torch_dtype(torch.bfloat16):
                model = initialize_model(vllm_config)
            yield model
        finally:
            distributed.destroy_model_parallel()
            # Keyed by id(), which a later model may get again.
            _model_to_pp_missing_layer_names.clear()
