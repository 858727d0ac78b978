"""The sync to replicas that share the actors' GPUs."""

from typing import Any

from verl.workers.rollout.vllm_rollout import ServerAdapter

from reshard.verl._settings import check_settings
from reshard.verl._sync import BACKEND, Sync


class Adapter(ServerAdapter):
    """verl has one in each actor, and one beside each worker of a separate replica."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        check_settings(self.config, self.model_config)
        options = self.config.checkpoint_engine.engine_kwargs.get(BACKEND, {})
        self._sync = Sync(options, "colocated")

    async def update_weights(
        self,
        weights: Any,
        global_steps: int | None = None,
        wire_format: str | None = None,
        **keywords: Any,
    ) -> None:
        if wire_format is None:  # Only an actor gives none.
            self._sync.run(weights, list(range(self.device_mesh["dp"].size())), global_steps)
        elif wire_format != BACKEND:  # With reshard's, the actors drive the workers themselves.
            await super().update_weights(weights, global_steps, wire_format, **keywords)
