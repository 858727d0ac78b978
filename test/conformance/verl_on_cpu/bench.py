"""Times verl's own sync against reshard's, for shared devices, in one job on two CPU ranks.

usage: bench.py FOLDER OVERRIDES...
"""

import os
import re
import statistics
import sys
import time
from pathlib import Path

import job
import psutil
import ray
import tiny_policy
from verl.trainer import main_ppo

REPEATS = 5


def choose_sync(worker, name):
    """Gives an actor verl's own methods, or takes them away again."""
    from verl.workers.engine.fsdp import FSDPEngine
    from verl.workers.rollout.vllm_rollout import ServerAdapter

    (actor,) = worker.worker_dict.values()
    for owner, stock in (
        (actor.actor.engine, FSDPEngine.get_per_tensor_param),
        (actor.rollout, ServerAdapter.update_weights),
    ):
        vars(owner).pop(stock.__name__, None)
        if name == "verl":
            setattr(owner, stock.__name__, stock.__get__(owner))


def mebibytes(pid, field):
    return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) >> 10


def timed_sync(manager, name):
    job.on_actors(manager, choose_sync, name)
    manager.sleep_replicas()
    start = time.perf_counter()
    manager.update_weights(0)
    return time.perf_counter() - start


def extra_memory(manager, name):
    """The highest rise in any process of each side."""
    server = ray.get(manager.replicas[0].server_handle.__ray_call__.remote(lambda _: os.getpid()))
    sides = {
        "actor": job.on_actors(manager, lambda _: os.getpid()),
        "engine": [child.pid for child in psutil.Process(server).children(recursive=True)],
    }
    before = {}
    for pid in sides["actor"] + sides["engine"]:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
        before[pid] = mebibytes(pid, "VmRSS")
    timed_sync(manager, name)
    return {
        f"{side}_mib": max(mebibytes(pid, "VmHWM") - before[pid] for pid in pids)
        for side, pids in sides.items()
    }


@ray.remote
class TaskRunner:
    def run(self, config):
        from verl.trainer.ppo.v1 import get_trainer_cls

        trainer = get_trainer_cls("sync")(config=config)
        trainer._setup()
        manager, results = trainer.checkpoint_manager, {}
        for name in ("verl", "reshard"):  # reshard's first sync connects too.
            results[name] = extra_memory(manager, name)
            # Sleep leaves NaN, and the engine computes in bfloat16.
            found = job.compare(manager, manager.replicas[0])
            assert found["gap"] < 0.25, (name, found)
        turns = [{name: timed_sync(manager, name) for name in results} for _ in range(REPEATS)]
        for name, result in results.items():
            seconds = [turn[name] for turn in turns]
            result["seconds"] = [min(seconds), statistics.median(seconds), max(seconds)]
        job.note(config.actor_rollout_ref.model.path, results)


def main(folder, *overrides):
    os.environ["PLAIN_LINEAR"] = "1"
    tiny_policy.save_checkpoint(folder, "Qwen2.5-0.5B")
    job.prepare(folder)
    main_ppo.run_ppo(job.configure(folder, overrides), TaskRunner)


if __name__ == "__main__":
    main(*sys.argv[1:])
