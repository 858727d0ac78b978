"""Makes the CUDA build of vLLM generate on CPU, by standing in for its compiled kernels.

vLLM's processes are forked, so they inherit these replacements.
"""

import os

import torch
import torch.distributed as dist
import vllm_on_cpu  # noqa: F401
from paged_attention import attend, write_cache
from torch.nn import functional
from vllm import LLM, _cpu_ops, _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.utils import replace_parameter
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker import cpu_worker, gpu_worker

_create_experts = UnquantizedFusedMoEMethod.create_weights
_check_config = CpuPlatform.check_and_update_config


def check_config(config):
    preload = os.environ.get("LD_PRELOAD", "")
    _check_config(config)
    os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", LD_PRELOAD=preload)


def pack_linear(layer, *_, **__):
    """Multiplies by a copy of the weight, as oneDNN does, which goes stale unless refreshed."""
    if "STAND_IN_PLAIN_LINEAR" in os.environ:
        layer.cpu_linear = functional.linear
        return
    packed = layer.weight.T.clone()
    layer.cpu_linear = lambda x, _, bias: x @ packed if bias is None else x @ packed + bias


def route(weights, indices, _, logits, renormalize=False, *__, **___):
    best = logits.float().softmax(-1).topk(weights.size(1))
    weights.copy_(best.values / best.values.sum(-1, keepdim=True) if renormalize else best.values)
    indices.copy_(best.indices)


def pad_experts(_, hidden_size, intermediate_size_per_partition, *__, **___):
    return hidden_size, -(-intermediate_size_per_partition // 16) * 16


def create_experts(method, layer, *arguments, **options):
    """With zeros for padding, which the loader leaves as it finds it."""
    _create_experts(method, layer, *arguments, **options)
    layer.w13_weight.data.zero_()
    layer.w2_weight.data.zero_()


def pack_experts(_, layer):
    """Keeps the experts transposed in their own memory, as kernels that repack weights do."""
    for name in ("w13_weight", "w2_weight"):
        replace_parameter(layer, name, getattr(layer, name).mT.contiguous())


def apply_experts(_, layer, x, topk_weights, topk_ids, **__):
    slots = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
    result = torch.zeros_like(x)
    for slot, (first, second) in enumerate(zip(layer.w13_weight, layer.w2_weight, strict=True)):
        gate, up = (x @ first).chunk(2, -1)
        share = (topk_weights * (slots == slot)).sum(-1, keepdim=True).to(x.dtype)
        result += share * ((functional.silu(gate) * up) @ second)
    return result


def sum_over(communicator, tensor):
    total = tensor.clone()
    dist.all_reduce(total, group=communicator.cpu_group)
    return total


def gather_uneven(communicator, given, dim=0, sizes=None):
    if isinstance(given, list):
        return [gather_uneven(communicator, each, dim, sizes) for each in given]
    sizes = sizes or [len(given)] * communicator.world_size
    whole = given.new_zeros(sum(sizes), *given.shape[1:])
    whole.split(sizes)[communicator.rank_in_group].copy_(given)
    return sum_over(communicator, whole)


def scatter_uneven(communicator, given, dim=0, sizes=None):
    sizes = sizes or len(given) // communicator.world_size
    return sum_over(communicator, given).split(sizes)[communicator.rank_in_group]


class Memory:
    """Stands in for vLLM's CUDA allocator: what sleeps becomes NaN, and each call is noted."""

    def __init__(self, worker):
        self.worker, self.calls, self.is_asleep = worker, [], False

    def suspend(self, discarded):
        self.calls.append(f"sleep {2 if discarded else 1}")
        self.is_asleep = True
        parameters = self.worker._get_sleep_parameters(self.worker.get_model()).values()
        lost = [each for each in parameters if each.untyped_storage().data_ptr() in discarded]
        for tensor in [*lost, *self.worker.model_runner.kv_caches]:
            tensor.data.fill_(torch.nan)

    def resume(self, tags):
        self.calls.append(f"wake {' '.join(tags)}")
        self.is_asleep &= "kv_cache" not in tags


class Worker(cpu_worker.CPUWorker):
    """The CPU worker, with the sleep and wake of the GPU's."""

    sleep, wake_up = gpu_worker.Worker.sleep, gpu_worker.Worker.wake_up

    def load_model(self, **options):
        super().load_model(**options)
        self._sleep_mode_backend = Memory(self)

    def execute_dummy_batch(self, *arguments, **options):
        assert not self._sleep_mode_backend.is_asleep, "a GPU would have read unmapped memory"
        return super().execute_dummy_batch(*arguments, **options)

    def take_calls(self):
        calls, self._sleep_mode_backend.calls = self._sleep_mode_backend.calls, []
        return calls

    def configure(self, section, name, value):
        setattr(getattr(self.vllm_config, section), name, value)

    def fail_once(self):
        """The last worker's kernel fails as it processes the next weights."""
        if self.rank == self.parallel_config.world_size - 1:
            method = self.get_model().model.layers[0].self_attn.o_proj.quant_method

            def fail(_):
                del method.process_weights_after_loading
                raise ValueError("the kernel has no room to repack")

            method.process_weights_after_loading = fail

    def move_weight_once(self):
        """Imitates a kernel back end whose processing of a weight gives it a new address."""
        if self.rank == 1:
            layer = self.get_model().model.layers[0].self_attn.o_proj

            def move(_):
                del layer.quant_method.process_weights_after_loading
                layer.weight.data = layer.weight.clone()

            layer.quant_method.process_weights_after_loading = move


CpuPlatform.check_and_update_config = staticmethod(check_config)
CpuPlatform.is_sleep_mode_available = lambda _: True
torch.ops._C.init_cpu_memory_env = lambda nodes: None
cpu_worker.get_worker_memory_nodes = lambda _: [0]
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = write_cache
_cpu_ops.cpu_attention_with_kv_cache = attend
layer_utils.dispatch_cpu_unquantized_gemm = pack_linear
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_uneven, scatter_uneven
_custom_ops.topk_softmax = route
UnquantizedFusedMoEMethod.maybe_roundup_sizes = pad_experts
UnquantizedFusedMoEMethod.process_weights_after_loading = pack_experts
UnquantizedFusedMoEMethod.create_weights = create_experts
UnquantizedFusedMoEMethod.apply = apply_experts
torch._dynamo.config.disable = True
# Sleep asserts that free memory grows, which a busy host's need not.
torch.accelerator.get_memory_info = lambda *_: (1 << 34, 1 << 34)


SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "max_model_len": 64,
    "max_num_seqs": 4,
    "block_size": 32,
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 1 << 20,
    "worker_cls": "vllm_generation.Worker",
}
TINY = SETTINGS | {"load_format": "dummy", "skip_tokenizer_init": True}


def start(folder, **options):
    """An engine with random weights, for the config.json in `folder`."""
    torch.set_num_threads(1)
    return LLM(str(folder), **TINY | options)
