"""Has verl's FSDP engine hand over its shards, in place of gathered tensors."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from verl.utils.device import get_device_name, get_torch_device
from verl.utils.fsdp_utils import fsdp_version
from verl.workers.engine.fsdp import FSDPEngineWithLMHead


class Shards:
    """Stands where verl expects a generator of whole tensors."""

    def __init__(self, engine: Any, gather: Callable[[], Any]) -> None:
        self._engine, self._gather = engine, gather

    def __iter__(self) -> Iterator[Any]:
        warnings.warn(
            "verl gathers whole tensors for this sync, since reshard's needs rollout.name=vllm, "
            "and for separate GPUs checkpoint_engine.backend=reshard",
            stacklevel=2,
        )
        return iter(self._gather()[0])

    @contextlib.contextmanager
    def readable(self) -> Iterator[Any]:
        """The module. Offloaded shards of FSDP2 are read where they lie."""
        engine = self._engine
        reloads = engine.is_param_offload_enabled and fsdp_version(engine.module) == 1
        if reloads:
            engine.to(get_device_name(), model=True, optimizer=False, grad=False)
        get_torch_device().synchronize()  # verl offloads without waiting for the copies.
        try:
            yield engine.module
        finally:
            if reloads:
                engine.to("cpu", model=True, optimizer=False, grad=False)


class ShardedEngine(FSDPEngineWithLMHead):
    def get_per_tensor_param(self, *arguments: Any, **keywords: Any) -> Any:
        gather = functools.partial(super().get_per_tensor_param, *arguments, **keywords)
        is_adapter = hasattr(self.module, "peft_config") and not self.model_config.lora.get("merge")
        # These are not the module's weights. Only another kind of rollout gets this far with them.
        if is_adapter or self._qat_enabled:
            return gather()
        return Shards(self, gather), None
