"""Stands in for the compiled kernels and the allocator of vLLM 0.24."""

import os

import torch
from paged_attention import attend, write_cache
from torch.nn import functional
from vllm import _custom_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import MoEActivation, cpu_fused_moe
from vllm.v1.worker import cpu_worker


def find_slots(starts, positions, block_table, slots, block_size):
    requests = torch.repeat_interleave(starts.diff())
    used = positions[: len(requests)]
    slots[: len(used)] = block_table[requests, used // block_size] * block_size + used % block_size


def pack_linear(layer, *_, **__):
    """Multiplies by a copy of the weight, as oneDNN does, which goes stale unless refreshed."""
    packed = layer.weight.T.clone()
    layer.cpu_linear = lambda x, _, bias: x @ packed if bias is None else x @ packed + bias


def plain_linear(layer, *_, **__):
    """For timing: on a GPU nothing is packed."""
    layer.cpu_linear = functional.linear


class Worker(cpu_worker.CPUWorker):
    def sleep(self, level=1):
        """What a GPU's allocator would discard becomes NaN."""
        weights = self.get_model().parameters() if level == 2 else []
        for tensor in [*weights, *self.model_runner.kv_caches]:
            tensor.data.fill_(torch.nan)

    def wake_up(self, tags=None):
        pass


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = find_slots
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_custom_ops.cpu_attn_reshape_and_cache = write_cache
_custom_ops.cpu_attention_with_kv_cache = attend
# vLLM's experts in plain torch would make this layer during a forward, which it forbids.
cpu_fused_moe._CPU_MOE_ACT_FN[MoEActivation.SILU] = SiluAndMul.forward_native
layer_utils.dispatch_cpu_unquantized_gemm = (
    plain_linear if os.getenv("PLAIN_LINEAR") else pack_linear
)
