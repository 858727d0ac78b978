"""TRL's GRPO trainer, with reshard as its weight sync. docs/trl.md shows its use."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from reshard._connect import connect
from reshard._errors import Error
from reshard._executor import Executor
from reshard.engines._releases import require
from reshard.trainers._modules import is_a

TESTED = "1.20.0"

require(
    "trl",
    TESTED,
    "trl.distributed:DistributedBackend.is_zero3",
    "trl.generation.vllm_client:VLLMClient.get_server_info",
    "trl.trainer.grpo_trainer:VLLMGeneration._init_vllm",
    "trl.trainer.grpo_trainer:VLLMGeneration.sync_weights",
)

from trl.generation import vllm_client, vllm_generation  # noqa: E402
from trl.trainer import grpo_trainer  # noqa: E402

__all__ = ["GRPOTrainer"]

_STOCK = "or use trl.GRPOTrainer"


class GRPOTrainer(grpo_trainer.GRPOTrainer):
    """Takes TRL's arguments, and as `connect_options` the keywords of `reshard.connect`."""

    def __init__(
        self, *arguments: Any, connect_options: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        with _generating_with(functools.partial(_Generation, self, connect_options or {})):
            super().__init__(*arguments, **keywords)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().train(*arguments, **keywords)
        finally:
            if self.use_vllm:
                self.vllm_generation.disconnect()


@contextlib.contextmanager
def _generating_with(factory: Any) -> Iterator[None]:
    """TRL has no setting for this class. Trainers that are made later get its own again."""
    stock, grpo_trainer.VLLMGeneration = grpo_trainer.VLLMGeneration, factory
    try:
        yield
    finally:
        grpo_trainer.VLLMGeneration = stock


class _Generation(vllm_generation.VLLMGeneration):
    def __init__(self, trainer: GRPOTrainer, options: Mapping[str, Any], **keywords: Any) -> None:
        self._trainer = trainer
        # TRL asks for the base model by name, and decides for itself what leaves the GPU.
        self._options = {"adapter": False, "offload": "none", **options}
        self._executor: Executor | None = None
        self._connected: Any = None
        super().__init__(**keywords)

    def _init_vllm(self) -> None:
        self._check_model()
        if self.mode != "server":
            # Lets kernels that repack their weights take new ones in place.
            os.environ.setdefault("VLLM_RELOAD_MODE", "direct")
            return super()._init_vllm()
        # TRL's own set-up would also open a NCCL group with the server.
        if self.accelerator.is_main_process:
            url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
            self.vllm_client = vllm_client.VLLMClient(url, connection_timeout=self.server_timeout)
        self.accelerator.wait_for_everyone()

    def _check_model(self) -> None:
        if self._dist.is_zero3:
            raise Error(
                f"reshard does not read ZeRO-3's shards; train with FSDP or ZeRO-2, {_STOCK}"
            )
        for name, parameter in self.model.named_parameters():
            for kind, bits in (("Params4bit", 4), ("Int8Params", 8)):
                if is_a(parameter, f"bitsandbytes.{kind}"):
                    raise Error(
                        f"{name} is a {bits}-bit weight of bitsandbytes, which reshard does not "
                        f"read; load the model without quantization_config, {_STOCK}"
                    )

    def sync_weights(self) -> None:
        if self.mode == "colocate" and self._llm_weights_sleeping:
            vllm_generation.empty_cache()
            self.llm.wake_up(tags=["weights"])
        # `self.model` is from before training began, and so lacks FSDP1's outermost unit.
        model = self._trainer.model
        if self._executor is None or self._connected is not model:
            self.disconnect()
            self._executor, self._connected = connect(model, self._engine(), **self._options), model
        self._executor.run(version=self._trainer.state.global_step)
        self._llm_weights_sleeping: bool = False

    def disconnect(self) -> None:
        """Frees the staging on both sides. The next sync connects again."""
        if self._executor is not None:
            self._executor.close()
        self._executor = self._connected = None

    def _engine(self) -> Any:
        if self.mode == "colocate":
            return self.llm
        return self.vllm_client.base_url if self.accelerator.is_main_process else None
