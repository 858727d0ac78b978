"""Times a sync from two FSDP2 ranks into SGLang at tp=2, against its own, on Qwen2.5-0.5B's shape.

usage: bench_sglang.py [REPEATS]
"""

import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bench_servers
import psutil
import reshard
import torch.distributed as dist
from launcher import run_ranks
from reshard.engines._store import host_store
from sglang_serving import KEY, call, serve

BUCKET_BYTES = 256 << 20
GROUP = "stock"


def buckets(model):
    bucket = {}
    for name, tensor in bench_servers.gathered(model):
        bucket[name] = tensor
        if sum(each.nbytes for each in bucket.values()) >= BUCKET_BYTES:
            yield bucket
            bucket = {}
    yield bucket


def stock(rank, model, url):
    """`/update_weights_from_distributed`, over Gloo in place of NCCL."""
    pool = ThreadPoolExecutor()

    def post(route, **body):
        return call(url, route, body) if rank == 0 else None

    if rank == 0:
        store = host_store("127.0.0.1", 300)
        address = {"master_address": "127.0.0.1", "master_port": store.port, "backend": "gloo"}
        place = {"rank_offset": 1, "world_size": 3, "group_name": GROUP}
        joining = pool.submit(post, "/init_weights_update_group", **address, **place)
        # The prefixes are SGLang's and torch's.
        workers = dist.ProcessGroupGloo(dist.PrefixStore(f"{GROUP}/{GROUP}//cpu/", store), 0, 3)
        joining.result()

    def send(bucket):
        receiving = pool.submit(
            post,
            "/update_weights_from_distributed",
            names=list(bucket),
            dtypes=["bfloat16"] * len(bucket),
            shapes=[list(tensor.shape) for tensor in bucket.values()],
            group_name=GROUP,
            flush_cache=False,
        )
        for work in [workers.broadcast(tensor, 0) for tensor in bucket.values()]:
            work.wait()
        receiving.result()

    def sync():
        start = time.perf_counter()
        post("/pause_generation", mode="retract")
        post("/flush_cache")
        post("/begin_weight_update")
        for bucket in buckets(model):
            if rank == 0:
                send(bucket)
            bucket.clear()
        post("/end_weight_update")
        post("/continue_generation")
        return time.perf_counter() - start

    return sync


class Schedulers:
    """Watches the resident memory of the server's workers, from outside."""

    def __init__(self, pid):
        children = psutil.Process(pid).children(recursive=True)
        self._folders = [Path(f"/proc/{p.pid}") for p in children if "schedul" in p.name()]

    def __call__(self, request):
        if request == "peak_memory":
            return [[now - then] for now, then in zip(self._peaks(), self._start, strict=True)]
        dist.barrier()
        for folder in self._folders:
            (folder / "clear_refs").write_text("5")
        dist.barrier()
        self._start = self._peaks()

    def _peaks(self):
        texts = ((folder / "status").read_text() for folder in self._folders)
        return [int(text.partition("VmHWM:")[2].split()[0]) << 10 for text in texts]


def with_server(rank, url, pid, repeats):
    model = bench_servers.trainer()

    def with_reshard():
        executor = reshard.connect(model, url, api_key=KEY)

        def sync():
            stats = executor.run()
            return stats.seconds - stats.phases["check"]

        return sync

    # reshard goes first, so that heap which the other has freed cannot hide its memory.
    makers = {"reshard": with_reshard, "gather and broadcast": lambda: stock(rank, model, url)}
    return dict(reversed(bench_servers.compare(makers, Schedulers(pid), repeats).items()))


def main(repeats=7):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(bench_servers.SHAPE))
        with serve(folder, "--tp 2 --load-format dummy --dtype bfloat16") as (url, process):
            rows = run_ranks(with_server, 2, url, process.pid, repeats, timeout=900)[0]
    bench_servers.report("sglang serve", rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
