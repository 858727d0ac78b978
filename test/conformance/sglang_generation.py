"""`sglang serve` on CPU. Its processes are forked, so they inherit these stand-ins.

With `--pack` first, weights are packed after each load, as some of SGLang's GPU kernels have it.
"""

import copy
import multiprocessing
import os
import sys
from unittest import mock

import sglang_on_cpu  # noqa: F401

# isort: split
import sglang.srt.models.registry  # noqa: F401
import torch
from sglang import launch_server
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.quantization.unquant import (
    UnquantizedFusedMoEMethod,
    UnquantizedLinearMethod,
)
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.models.deepseek_v2 import AttnForwardMethod, DeepseekV2AttentionMLA
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.utils import torch_memory_saver_adapter
from torch.nn import functional

RUNNERS = []


class Memory(torch_memory_saver_adapter._TorchMemorySaverAdapterNoop):
    """Stands in for torch_memory_saver: what is released becomes NaN."""

    enabled = True

    def pause(self, tag):
        for runner in RUNNERS:
            pool, model = runner.token_to_kv_pool, runner.model
            if tag == "weights":
                derived = [
                    t for m in model.modules() if hasattr(m, "w_kc") for t in (m.w_kc, m.w_vc)
                ]
                self._lose([*model.parameters(), *model.buffers(), *derived])
            elif tag == "kv_cache":
                self._lose(getattr(pool, "kv_buffer", None) or [*pool.k_buffer, *pool.v_buffer])

    def _lose(self, tensors):
        with torch.inference_mode():
            for tensor in tensors:
                tensor.fill_(torch.nan if tensor.is_floating_point() else -1)


def note_runner(runner, *arguments, load=ModelRunner.load_model, **options):
    RUNNERS.append(runner)
    return load(runner, *arguments, **options)


def pack_linear(_, layer):
    """Keeps the shape and is never undone, as with AITER, so a second packing spoils a weight.

    Tests provoke its faults: it fails on an infinite weight, and moves one that is all zeros.
    """
    if layer.weight.isinf().any():
        raise ValueError("cannot pack an infinite weight")
    layer.weight.data.neg_()
    if not layer.weight.any():
        layer.weight.data = layer.weight.clone()


def capture_graphs(runner, *arguments, capture=ModelRunner.init_cuda_graphs, **options):
    """It only seems to have a graph."""
    capture(runner, *arguments, **options)
    runner.prefill_cuda_graph_runner = copy.copy(runner.eager_runner)


def packed_linear(_, layer, x, bias=None):
    return functional.linear(x, -layer.weight, bias)


def pack_experts(_, layer):
    """Changes the shape in place and can be undone, as with FlashInfer's TRT-LLM kernels."""
    layer.w2_weight.data = layer.w2_weight.data.neg_().unsqueeze(1)


def unpack_experts(_, layer):
    if layer.w2_weight.dim() == 4:
        layer.w2_weight.data = layer.w2_weight.data.neg_().squeeze(1)


def packed_experts(_, layer, dispatch_output, forward=UnquantizedFusedMoEMethod.forward_cpu):
    packed = layer.w2_weight.data
    assert packed.dim() == 4
    layer.w2_weight.data = -packed.squeeze(1)
    output = forward(_, layer, dispatch_output)
    layer.w2_weight.data = packed
    return output


def serve(arguments):
    if arguments[0] == "--pack":
        del arguments[0]
        ModelRunner.init_cuda_graphs = capture_graphs
        UnquantizedLinearMethod.process_weights_after_loading = pack_linear
        UnquantizedLinearMethod.apply = packed_linear
        UnquantizedFusedMoEMethod.process_weights_after_loading = pack_experts
        UnquantizedFusedMoEMethod.restore_weights_before_loading = unpack_experts
        UnquantizedFusedMoEMethod.apply = packed_experts
    # torch's own store would listen on every address.
    bootstrap._resolve_dist_init_method = lambda dist_port: (
        f"file://{os.environ['TMPDIR']}/{dist_port}"
    )
    ModelRunner.load_model = note_runner
    torch_memory_saver_adapter.import_error = None
    torch_memory_saver_adapter._TorchMemorySaverAdapterReal = Memory
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1
    # The one form of latent attention that runs here. It reads the derived tensors.
    DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: AttnForwardMethod.MLA
    # A draft has no attention kernel here, so a server with one loads weights but cannot generate.
    DraftBackendFactory._create_backend = lambda *_, **__: None
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    torch.cuda.synchronize = mock.Mock()
    set_start_method = multiprocessing.set_start_method
    multiprocessing.set_start_method = lambda *_, **__: set_start_method("fork", force=True)
    torch.set_num_threads(1)
    launch_server.load_plugins()
    launch_server.run_server(launch_server.prepare_server_args(arguments))


if __name__ == "__main__":
    serve(sys.argv[1:])
