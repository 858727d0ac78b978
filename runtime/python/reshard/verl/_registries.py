"""Puts reshard's classes where verl looks for its own."""

from typing import Any

from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_vendor
from verl.workers.engine import EngineRegistry
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

from reshard.verl._separate import SeparateSync
from reshard.verl._shards import ShardedEngine
from reshard.verl._sync import BACKEND


def register() -> None:
    """What imports vLLM is only named, so that a process which needs none imports none."""
    # An entry that has a vendor goes before verl's own, which has none.
    devices = list(dict.fromkeys(["cuda", get_device_name()]))
    add_engine = EngineRegistry.register("language_model", ["fsdp", "fsdp2"], devices, get_vendor())
    add_engine(ShardedEngine)
    CheckpointEngineRegistry.register(BACKEND)(SeparateSync)
    _ROLLOUT_REGISTRY["vllm", "async"] = "reshard.verl._shared.Adapter"
    RolloutReplicaRegistry.register("vllm", _replica_class)


def _replica_class() -> Any:
    from reshard.verl._replica import Replica

    return Replica
