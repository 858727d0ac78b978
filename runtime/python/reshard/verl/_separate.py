"""The sync to replicas on GPUs of their own."""

from typing import Any

import ray
from verl.checkpoint_engine import CheckpointEngine

from reshard.verl._sync import BACKEND, Sync

Arguments = dict[str, list[Any]]


class SeparateSync(CheckpointEngine):
    """verl has one in each actor. The one beside each worker of a replica only names that replica.

    verl prepares and finalises it around every sync. The connection outlasts that.
    """

    wire_format = BACKEND

    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        self._sync = Sync(options, "separate")
        self._replicas: list[int] = []

    def prepare(self) -> dict[str, Any]:
        return {"worker": ray.get_runtime_context().current_actor}

    @classmethod
    def build_topology(
        cls, actors: int, workers: int, metadata: list[dict[str, Any]]
    ) -> tuple[Arguments, Arguments]:
        ranks = ray.get([each["worker"].get_replica_rank.remote() for each in metadata[actors:]])
        replicas = sorted(set(ranks))
        return {"replicas": [replicas] * actors}, {"replicas": [replicas] * workers}

    def init_process_group(self, replicas: list[int]) -> None:
        self._replicas = replicas

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> dict[str, float]:
        stats = self._sync.run(weights, self._replicas, global_steps)
        return {f"reshard/{phase}_seconds": seconds for phase, seconds in stats.phases.items()}

    def receive_weights(self, global_steps: int | None = None) -> None:
        pass

    def finalize(self) -> None:
        pass
