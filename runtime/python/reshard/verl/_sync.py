"""An actor's connection to verl's replicas, which verl itself pauses, puts to sleep and wakes."""

from collections.abc import Mapping
from typing import Any

import ray
from omegaconf import OmegaConf

from reshard._connect import connect
from reshard._errors import Error
from reshard._executor import Executor, Stats
from reshard.engines._server import InFlight, Server
from reshard.verl._shards import Shards

# The name of the checkpoint engine, and of the options for `connect` in its `engine_kwargs`.
BACKEND = "reshard"


class _ReplicaServer(Server):
    counts_workers = False

    def __init__(self, replica: int) -> None:
        self.name = f"vllm_server_{replica}_0"

    def send(self, command: dict[str, Any]) -> None:
        self._call("collective_rpc", "reshard_handle", args=(command,))

    def pause(self, in_flight: InFlight) -> None:
        self._call("clear_kv_cache")

    def resume(self) -> None:
        pass

    def set_version(self, version: int | None) -> None:
        self._call("set_global_steps", version)

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> None:
        # By name each time, since a replica that was restarted is another actor.
        ray.get(getattr(ray.get_actor(self.name), method).remote(*arguments, **keywords))


class Sync:
    """Connects at its first run, and again whenever the replicas are others."""

    def __init__(self, options: Mapping[str, Any], placement: str) -> None:
        given: Any = OmegaConf.to_container(OmegaConf.create(options), resolve=True)
        host = ray.util.get_node_ip_address().strip("[]")
        self._options = {"placement": placement, "store_host": host, **given}
        self._executor: Executor | None = None
        self._replicas: list[int] = []

    def run(self, weights: Any, replicas: list[int], step: int | None) -> Stats:
        """Collective over the actors."""
        if not isinstance(weights, Shards):
            raise Error(
                "verl gives reshard no shards; set model.external_lib=reshard.verl, and "
                "actor.strategy=fsdp2 or fsdp"
            )
        with weights.readable() as module:
            if self._executor is not None and replicas != self._replicas:
                self._executor.close()
                self._executor = None
            if self._executor is None:
                servers = [_ReplicaServer(replica) for replica in replicas]
                self._executor = connect(module, servers, **self._options)
                self._replicas = replicas
            return self._executor.run(version=step)
