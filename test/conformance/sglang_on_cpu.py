"""Makes the CUDA build of SGLang importable on CPU, and builds its models on Gloo ranks."""

# ruff: noqa: E402

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import tempfile
import types
from pathlib import Path

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    # It would open NCCL even for a CPU.
    SGLANG_NCCL_SO_PATH="/nonexistent",
    HF_HUB_OFFLINE="1",
    GLOO_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    TORCHDYNAMO_DISABLE="1",
)


class Kernels(types.ModuleType):
    """Stands in for the package of compiled kernels. Each can be imported, and none called."""

    def __getattr__(self, name):
        if name.startswith("__") or name == "scalar_type":
            raise AttributeError(name)

        def kernel(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

        return kernel


sys.modules["sgl_kernel"] = Kernels("sgl_kernel")
sys.modules["sgl_kernel"].__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)

# SGLang would import each of its hundreds of model files, in every process.
MODELS = """deepseek_v2 glm4_moe glm4_moe_nextn gpt2 llama mistral mixtral olmo2 qwen2
    qwen2_5_vl qwen3 qwen3_moe"""
_files = Path(importlib.util.find_spec("sglang").origin).parent.glob("srt/models/*.py")
os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join({f.stem for f in _files} - {*MODELS.split()})

import torch
import torch.distributed as dist
from sglang.srt import runtime_context
from sglang.srt.configs import model_execution
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_loader import loader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import numa_utils

# It wants a memory node for each rank.
numa_utils.init_threads_binding = lambda **_: None


@contextlib.contextmanager
def engine(config, **options):
    """This rank's part of the model, without a CPU runner's padding. `options` are the server's."""
    target = model_execution.ModelRole.TARGET
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        arguments = ServerArgs(
            model_path=folder,
            device="cpu",
            dtype="bfloat16",
            attention_backend="torch_native",
            disable_custom_all_reduce=True,
            skip_tokenizer_init=True,
            **options,
        )
        arguments.resolve_once()
        ranks = runtime_context.SpawnRanks(world_rank=dist.get_rank(), gpu_id=dist.get_rank())
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)
        model_config = ModelConfig.from_server_args(arguments)
    initialize_moe_config()
    bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
    try:
        bootstrap.init_layer_runtime(model_config=model_config)
        configs = model_execution.resolve_model_execution_configs({target: model_config})
        runtime_context.install_model_execution_configs(configs)
        with model_execution.model_role_scope(target):
            with set_default_torch_dtype(torch.bfloat16):
                quantization = loader._get_quantization_config(model_config, LoadConfig())
                built = loader._initialize_model(model_config, LoadConfig(), quantization)
            yield built
    finally:
        parallel_state.destroy_model_parallel()
        bootstrap.reset_parallel_initialised()
        runtime_context.reset_context()
