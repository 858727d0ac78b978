"""GRPO with the trainer and the engines as Ray actors, which meet only through a store.

Midway, one engine is killed. The others go on being updated, and its replacement joins them.
"""

import argparse
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import ray
import reshard
import torch
import torch.distributed as dist
from engine import Batch, Engine
from local_ray import start_local_ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError
from task import load_config, parse_options
from trainer import Outcome, Trainer, share_of

Address = tuple[str, int]
# How many steps a replacement has to start in, before the loop waits for it.
RESTART_STEPS = 2


class Worker:
    """One rank of the plan. Its process group has only the trainer, or only its own engine."""

    def __init__(self, device: str, address: Address, team: str, index: int, size: int) -> None:
        self.store, self.device = dist.TCPStore(*address), torch.device(device)
        self.executor: reshard.Executor | None = None
        self.side: dict[str, Any] = {}
        backend = dist.get_default_backend_for_device(self.device)
        store = dist.PrefixStore(team, self.store)
        dist.init_process_group(backend, store=store, rank=index, world_size=size)

    def bind(self, plan: reshard.Plan, rank: int, replicas: list[int]) -> None:
        if self.executor:
            self.executor.close()
        self.executor = reshard.Executor(
            plan, **self.side, store=self.store, rank=rank, replicas=replicas
        )

    def sync(self, version: int) -> None:
        assert self.executor
        self.executor.run(version)


class TrainerWorker(Worker):
    def load(self, options: argparse.Namespace) -> None:
        self.trainer = Trainer(options, self.device)
        self.side = {"train": self.trainer.policy}

    def learn(self, batch: Batch) -> Outcome:
        return self.trainer.learn(share_of(batch, dist.get_rank(), dist.get_world_size()))


class EngineWorker(Worker):
    def load(self, options: argparse.Namespace, replica: int) -> None:
        self.engine = Engine(options, replica, self.device)
        self.side = {"rollout": self.engine.weights}

    def roll_out(self, step: int) -> Batch:
        return self.engine.roll_out(step, dist.group.WORLD)

    def crash(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


class Job:
    """The actors, and which of the engines take part."""

    def __init__(self, options: argparse.Namespace, address: Address) -> None:
        self.options, self.address, self.teams = options, address, 0
        self.plan = reshard.compile(
            load_config(options.model),
            train=f"fsdp2:dp={options.trainers},dtype=fp32",
            rollout=f"vllm:tp={options.tp},replicas={options.engines},dtype=fp32",
            placement="separate",
        )
        self.trainers, loading = self._start(TrainerWorker, options.trainers)
        self.engines: dict[int, list[ActorHandle]] = {}
        # Engines that are starting: the step at which each joins, its actors, and their loading.
        self.joining = {
            replica: self._start_engine(replica, 0) for replica in range(options.engines)
        }
        ray.get(loading)

    def step(self, step: int) -> Outcome:
        self._admit(step)
        while True:
            try:
                batch = self._roll_out(step)
                return ray.get([trainer.learn.remote(batch) for trainer in self.trainers])[0]
            except RayError as error:
                if not self._replace_dead(step):
                    raise
                print(f"step {step:2}  failed: {getattr(error, 'cause', None) or error}")
                self._bind()

    def _roll_out(self, step: int) -> Batch:
        self._on_all(lambda worker, _: worker.sync.remote(step))
        calls = [[each.roll_out.remote(step) for each in team] for team in self.engines.values()]
        batches = [ray.get(team)[0] for team in calls]
        return {name: torch.cat([each[name] for each in batches]) for name in batches[0]}

    def _start(self, kind: type, size: int, *args: int) -> tuple[list[ActorHandle], list[Any]]:
        self.teams += 1
        device, team = self.options.device, f"team {self.teams}"
        actor = ray.remote(num_cpus=0, num_gpus=int(device == "cuda"))(kind)
        workers = [actor.remote(device, self.address, team, index, size) for index in range(size)]
        return workers, [worker.load.remote(self.options, *args) for worker in workers]

    def _start_engine(self, replica: int, due: int) -> tuple[int, list[ActorHandle], list[Any]]:
        return due, *self._start(EngineWorker, self.options.tp, replica)

    def _admit(self, step: int) -> None:
        ready = [replica for replica, (due, *_) in self.joining.items() if due == step]
        for replica in ready:
            _, self.engines[replica], loading = self.joining.pop(replica)
            ray.get(loading)
        if ready:
            self._bind()

    def _replace_dead(self, step: int) -> bool:
        before = len(self.engines)
        for replica, team in list(self.engines.items()):
            try:
                ray.get([worker.__ray_ready__.remote() for worker in team])
            except RayActorError:
                for worker in self.engines.pop(replica):
                    ray.kill(worker)
                self.joining[replica] = self._start_engine(replica, step + RESTART_STEPS)
        return len(self.engines) < before

    def _bind(self) -> None:
        replicas = sorted(self.engines)
        self._on_all(lambda worker, rank: worker.bind.remote(self.plan, rank, replicas))

    def _on_all(self, call: Callable[[ActorHandle, int], ray.ObjectRef]) -> None:
        """Makes a collective call, given each actor and its rank, and waits until all are out."""
        calls = [call(trainer, rank) for rank, trainer in enumerate(self.trainers)]
        for replica, team in self.engines.items():
            first = len(self.trainers) + replica * len(team)
            calls += [call(worker, rank) for rank, worker in enumerate(team, first)]
        ray.wait(calls, num_returns=len(calls))
        for result in calls:
            ray.get(result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--engines", type=int, default=3, help="at least 2")
    parser.add_argument("--tp", type=int, default=1, help="ranks in an engine")
    options = parse_options(parser)
    if options.engines < 2:
        parser.error("--engines must be at least 2, since one is killed")

    start_local_ray()
    listener = socket.create_server(("127.0.0.1", 0))
    address = listener.getsockname()
    store = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
    job = Job(options, (store.host, store.port))
    for step in range(options.steps):
        if step == max(1, (options.steps - RESTART_STEPS) // 2):
            ray.wait([job.engines[1][0].crash.remote()])
        outcome = job.step(step)
        print(f"step {step:2}  {outcome}  engines {sorted(job.engines)}", flush=True)
        outcome.check()


if __name__ == "__main__":
    main()
