"""verl's weight sync, by reshard. Importing this registers it; docs/verl.md has the settings."""

from reshard.engines._releases import require

TESTED = "0.9.1"

require(
    "verl",
    TESTED,
    "verl.checkpoint_engine:CheckpointEngineWorker.get_replica_rank",
    "verl.utils.device:get_vendor",
    "verl.workers.engine.fsdp:FSDPEngineWithLMHead.get_per_tensor_param",
    "verl.workers.rollout.base:_ROLLOUT_REGISTRY",
    "verl.workers.rollout.replica:RolloutReplicaRegistry.register",
)

from reshard.verl._registries import register  # noqa: E402

register()
