"""Times TRL's own sync against reshard's, in colocate mode on two CPU ranks."""

# ruff: noqa: E402

import json
import sys
import tempfile
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1] / "python")]

import tiny_policy
import torch
from launcher import run_ranks
from reshard.commands._measure import ExtraMemory, from_all_ranks, mib, time_in_turn
from torch.distributed.fsdp import fully_shard

CPU = torch.device("cpu")
REPEATS = 5


def plain_linear(layer, *_, **__):
    """As on a GPU, where nothing is packed."""
    layer.cpu_linear = torch.nn.functional.linear


def measure(rank, checkpoint):
    import trl_on_cpu
    from reshard.trl import GRPOTrainer
    from trl.generation.vllm_generation import VLLMGeneration

    trl_on_cpu.stand_ins.layer_utils.dispatch_cpu_unquantized_gemm = plain_linear
    trl_on_cpu.stand_ins.SETTINGS["dtype"] = "bfloat16"
    settings = {"vllm_tensor_parallel_size": 2, "model_init_kwargs": {"dtype": "float32"}}
    trainer = trl_on_cpu.make_trainer(GRPOTrainer, checkpoint, checkpoint, **settings)
    generation = trainer.vllm_generation
    methods = {
        "TRL": lambda: VLLMGeneration.sync_weights(generation),
        "reshard": generation.sync_weights,
    }

    def compare():
        peaks = {}
        for name, method in methods.items():  # reshard's first sync connects too.
            for parameter in trainer.model.parameters():  # So that the audit can fail.
                parameter.detach().mul_(0.5)
            memory = ExtraMemory(CPU)
            method()
            peaks[name] = mib(max(from_all_ranks(memory.peak())))
        generation._executor.audit()
        times = time_in_turn(methods, REPEATS, CPU)
        generation.disconnect()
        return {name: times[name] | {"extra_memory": peaks[name]} for name in methods}

    results = {"DDP": compare()}
    # accelerate would do this only on a GPU.
    for module in [*trainer.model.model.layers, trainer.model]:
        fully_shard(module)
    generation._dist.fsdp_version = 2
    return results | {"FSDP2": compare()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tiny_policy.save_checkpoint(folder, "Qwen2.5-0.5B")
        print(json.dumps(run_ranks(measure, 2, folder, timeout=1500)[0], indent=2))
