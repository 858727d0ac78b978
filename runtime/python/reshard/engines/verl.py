"""The worker extension for the vLLM that verl pins.

It is apart from `reshard.verl`, which would import verl's trainers into vLLM's workers.
"""

from typing import Any

from reshard.engines._receiver import Receiver
from reshard.engines._releases import require
from reshard.engines._worker import Facts
from reshard.engines.vllm._worker import VllmWorker

TESTED_VERL, TESTED_VLLM = "0.9.1", "0.24.0"

require("vllm", TESTED_VLLM, "vllm.model_executor.model_loader.utils:process_weights_after_loading")
require(
    "verl",
    TESTED_VERL,
    "verl.workers.rollout.vllm_rollout.utils:vLLMColocateWorkerExtension.monkey_patch_model",
)

from verl.workers.rollout.vllm_rollout.utils import vLLMColocateWorkerExtension  # noqa: E402


class _Worker(VllmWorker):
    def facts(self) -> Facts:
        # verl puts it to sleep and offloads the trainer, so the plan must do neither.
        return super().facts()._replace(can_sleep=False)


class WorkerExtension(vLLMColocateWorkerExtension):
    def monkey_patch_model(self, *arguments: Any, **keywords: Any) -> None:
        """verl calls this once the model is loaded, so the receiver sees even the first sleep."""
        super().monkey_patch_model(*arguments, **keywords)
        self._reshard = Receiver(_Worker(self))

    def reshard_handle(self, command: dict[str, Any]) -> None:
        self._reshard.handle(command)
