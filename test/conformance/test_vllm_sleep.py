"""vLLM's own allocator, sleep and wake, on an emulated GPU that a trainer shares.

No kernel runs there, so the worker has a real model and a cache, but no model runner.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import emulator
import reshard
import serving
import torch
import torch.distributed as dist
from toy_servers import launch

MIB = 2**20
CACHE_BYTES = 256 * MIB
DEFAULT_DIRECTION = 4
SIZES = {"hidden_size": 512, "intermediate_size": 4096}
# The trainer lacks it, so it must outlast each sleep.
UNSENT = "model.layers.0.mlp.down_proj.weight"


def checkpoint(version):
    model = serving.build("dense", **SIZES).bfloat16()
    return {
        name: tensor + (0 if name == UNSENT else version)
        for name, tensor in model.state_dict().items()
    }, model.config


def make_worker(*_):
    gpu = torch.device("cuda", torch.cuda.current_device())
    import vllm_on_cpu
    from reshard.engines.vllm._worker import VllmWorker
    from vllm import device_allocator
    from vllm.config import get_current_vllm_config
    from vllm.device_allocator import cumem
    from vllm.device_allocator.cumem import CuMemAllocator
    from vllm.model_executor.layers import utils as layer_utils
    from vllm.model_executor.model_loader.utils import process_weights_after_loading
    from vllm.v1.worker.gpu_worker import Worker

    os.environ["VLLM_RELOAD_MODE"] = "direct"
    device_allocator.get_mem_allocator_instance = CuMemAllocator.get_instance
    # vLLM opens NVIDIA's runtime by its path, which passes the emulator by.
    copy = ctypes.CDLL(None).cudaMemcpy
    cumem.libcudart = SimpleNamespace(
        cudaMemcpy=lambda *places: copy(*map(ctypes.c_size_t, places), DEFAULT_DIRECTION)
    )
    layer_utils.dispatch_cpu_unquantized_gemm = lambda *_, **__: None
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    first, config = checkpoint(0)
    allocator, making = CuMemAllocator.get_instance(), vllm_on_cpu.engine(config)
    model = making.__enter__()
    model.load_weights(iter(first.items()))
    with allocator.use_memory_pool(tag="weights"):
        model.to(gpu)
    with allocator.use_memory_pool(tag="kv_cache"):
        cache = torch.empty(CACHE_BYTES, dtype=torch.uint8, device=gpu)

    worker = object.__new__(Worker)
    worker.vllm_config = settings = get_current_vllm_config()
    worker.model_config, worker.parallel_config = settings.model_config, settings.parallel_config
    worker.model_config.enable_sleep_mode = True
    worker.rank, worker.device, worker._sleep_mode_backend, worker.making = 0, gpu, None, making
    worker.model_runner = SimpleNamespace(
        model=model, kv_caches=[cache], get_model=lambda: model, get_draft_model=lambda: None
    )
    process_weights_after_loading(model, worker.model_config, gpu)

    def holds(version):
        held = {name: each.cpu() for name, each in model.named_parameters()}
        model.load_weights(iter(checkpoint(version)[0].items()))
        return all(torch.equal(held[name], each.cpu()) for name, each in model.named_parameters())

    adapted = VllmWorker(worker)
    adapted.holds = holds
    return adapted


def trainer(rank, server):
    gpu = torch.cuda.current_device()
    weights = {name: tensor.cuda() for name, tensor in checkpoint(0)[0].items() if name != UNSENT}
    model = {} if rank else weights
    options = {"exclude": UNSENT, "offload": "weights", "staging": "4MiB", "timeout": 100}
    with reshard.connect(model or None, server, **options) as executor:
        executor.audit()
        awake = emulator.bytes_in_use(gpu)
        executor.exit_rollout()
        for version in (1, 2):
            assert rank or emulator.bytes_in_use(gpu) < awake - CACHE_BYTES - 10 * MIB
            for name, tensor in checkpoint(version)[0].items():
                if name in model:
                    model[name].copy_(tensor)
            with executor.rollout(version, verify=True):
                assert rank or CACHE_BYTES < emulator.bytes_in_use(gpu) < awake - 10 * MIB
                assert rank or server.serves(version)
            if version == 1:  # It records again, while it sleeps with its weights discarded.
                executor.add(server)


def test_sleep_and_wake_on_an_emulated_gpu():
    dev = Path(__file__).parents[2] / "tools/dev"
    environment = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "RESHARD_TEST_DEVICE": "cuda"}
    command = [dev, "emulate", "--gpus", "2", sys.executable, __file__]
    subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    launch(trainer, {"vllm": 1}, gpus=[0, 1, 0], make=make_worker, timeout=280)
