"""Has verl start its vLLM servers with reshard's worker extension."""

from typing import Any

from verl.utils.import_utils import load_class_from_fqn
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMReplica

from reshard._errors import Error
from reshard.engines.verl import WorkerExtension

_EXTENSION = f"{WorkerExtension.__module__}.{WorkerExtension.__name__}"


class Replica(vLLMReplica):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.is_reward_model or self.is_teacher_model:
            return
        options = self.config.engine_kwargs.get("vllm") or {}
        name = options.get("worker_extension_cls") or _EXTENSION
        if not issubclass(load_class_from_fqn(name), WorkerExtension):
            raise Error(f"worker_extension_cls is {name}; derive that class from {_EXTENSION}")
        self.config.engine_kwargs["vllm"] = {**options, "worker_extension_cls": name}
