"""Times a sync from two FSDP2 ranks into vLLM at tp=2, against gathering, on Qwen2.5-0.5B's shape.

usage: bench_servers.py [REPEATS]
"""

import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "python"))

import real_models
import reshard
import serving
import torch
import torch.distributed as dist
import transformers
from launcher import run_ranks
from reshard.commands._measure import ExtraMemory
from reshard.engines._store import host_store

SHAPE = json.loads((Path(__file__).parents[1] / "models/Qwen2.5-0.5B.json").read_text())
CPU = torch.device("cpu")


class Stock:
    """A worker extension that does over Gloo what vLLM's `nccl` back end does over NCCL."""

    def join_trainer(self, port):
        store = dist.TCPStore("127.0.0.1", int(port))
        self.trainer = dist.ProcessGroupGloo(store, 1 + self.rank, 3)

    def receive(self, shapes):
        def arriving():
            for name, shape in json.loads(shapes).items():
                tensor = torch.empty(shape, dtype=torch.bfloat16)
                self.trainer.broadcast(tensor, 0).wait()
                yield name, tensor

        load(self, arriving())

    def watch_memory(self):
        self.memory = ExtraMemory(CPU)

    def peak_memory(self):
        return [self.memory.peak()]


def load(worker, weights):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    with set_current_vllm_config(worker.vllm_config), torch.no_grad():
        start_reload(model := worker.get_model())
        model.load_weights(weights)
        finish_reload(model, worker.model_config, worker.device)


def trainer():
    with torch.device("meta"):
        config = transformers.Qwen2Config.from_dict(SHAPE)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = real_models.shard(model).to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.detach().to_local().fill_(0.01)
    return model


def gathered(model):
    return (
        (name, parameter.detach().full_tensor()) for name, parameter in model.named_parameters()
    )


def compare(makers, engine, repeats):
    """A maker returns a sync, which returns the seconds for which the engine was paused."""
    methods, rows = {}, {}
    for name, make in makers.items():
        own = ExtraMemory(CPU)
        engine("watch_memory")
        methods[name] = make()
        methods[name]()
        peaks = [None] * 2
        dist.all_gather_object(peaks, own.peak())
        peaks_there = [each[0] for each in engine("peak_memory") or []]
        rows[name] = {"seconds": [], "pause": [], "trainer": max(peaks), "engine": peaks_there}
    for _ in range(repeats):
        for name, method in methods.items():
            dist.barrier()
            start = time.perf_counter()
            rows[name]["pause"].append(method())
            dist.barrier()
            rows[name]["seconds"].append(time.perf_counter() - start)
    return rows


def with_reshard(model, engine):
    executor = reshard.connect(model, engine)

    def sync():
        stats = executor.run()
        return stats.seconds - stats.phases["check"]

    return sync


def in_process(rank, folder, repeats):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", VLLM_RELOAD_MODE="direct")
    import vllm_generation

    settings = {"dtype": "bfloat16", "distributed_executor_backend": "external_launcher"}
    llm = vllm_generation.start(folder, tensor_parallel_size=2, seed=0, **settings)
    model, worker = trainer(), llm.llm_engine.model_executor.driver_worker.worker

    def stock():
        start = time.perf_counter()
        load(worker, gathered(model))
        llm.reset_prefix_cache()
        return time.perf_counter() - start

    makers = {"gather and load_weights": lambda: stock, "reshard": lambda: with_reshard(model, llm)}
    return compare(makers, lambda _: None, repeats)


def with_server(rank, url, repeats):
    model, pool = trainer(), ThreadPoolExecutor()

    def post(path, body=None):
        return serving.call(url, path, body or {}) if rank == 0 else None

    def rpc(method, *arguments):
        reply = post("/collective_rpc", {"method": method, "args": arguments})
        return reply and reply["results"]

    def make_stock():
        shapes = json.dumps({name: list(p.shape) for name, p in model.named_parameters()})
        if rank == 0:
            store = host_store("127.0.0.1", 300)
            joining = pool.submit(rpc, "join_trainer", store.port)
            workers = dist.ProcessGroupGloo(store, 0, 3)
            joining.result()

        def sync():
            start = time.perf_counter()
            post("/pause")
            receiving = pool.submit(rpc, "receive", shapes)
            for _, tensor in gathered(model):
                if rank == 0:
                    workers.broadcast(tensor, 0).wait()
            receiving.result()
            post("/resume")
            return time.perf_counter() - start

        return sync

    makers = {"gather and broadcast": make_stock, "reshard": lambda: with_reshard(model, url)}
    return compare(makers, rpc, repeats)


def report(title, rows):
    def spread(values, unit):
        low, middle, high = min(values), statistics.median(values), max(values)
        return f"{middle:.2f}{unit} ({low:.2f} to {high:.2f})"

    stock, ours = (row["seconds"] for row in rows.values())
    print(f"{title}: {spread([a / b for a, b in zip(stock, ours, strict=True)], 'x')} as fast")
    for name, row in rows.items():
        engine = f", engine +{max(row['engine']) / 2**20:.0f} MiB" if row["engine"] else ""
        print(
            f"  {name}: {spread(row['seconds'], ' s')}, paused {spread(row['pause'], ' s')}, "
            f"trainer +{row['trainer'] / 2**20:.0f} MiB{engine}"
        )


def main(repeats=7):
    # Unquantised weights are not packed on a GPU either.
    os.environ["STAND_IN_PLAIN_LINEAR"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPE))
        report("vllm.LLM in each rank", run_ranks(in_process, 2, folder, repeats, timeout=900)[0])
        flags = ["--load-format", "dummy", "--dtype", "bfloat16", "--skip-tokenizer-init"]
        flags += ["-tp", 2, "--worker-extension-cls", "bench_servers.Stock", *serving.BACKEND]
        with serving.vllm_serve(folder, *flags) as (url, _):
            report("vllm serve", run_ranks(with_server, 2, url, repeats, timeout=900)[0])


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
