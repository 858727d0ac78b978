"""The two halves of vLLM's weight-transfer back end `reshard`."""

import inspect
from dataclasses import dataclass, field
from typing import Any, ClassVar

from reshard._connect import connect
from reshard._errors import Error
from reshard._executor import Executor
from reshard.engines._releases import require
from reshard.engines.vllm import BACKEND, TESTED
from reshard.engines.vllm._servers import ClientServer
from reshard.engines.vllm._worker import receiver_of
from reshard.trainers._modules import is_a

require(
    "vllm",
    TESTED,
    "vllm.distributed.weight_transfer.base:TrainerWeightTransferEngine",
    "vllm.model_executor.model_loader.reload.direct:_checkpoint_views",
)

from vllm.distributed.weight_transfer import base  # noqa: E402


class WorkerHalf(base.WeightTransferEngine):
    """Takes commands by either of vLLM's routes that carry a payload.

    A sync opens vLLM's reload by itself, and only once the weights have arrived, so that one which
    is refused costs nothing. That leaves vLLM's calls to start and finish with no work.
    """

    supports_draft_weight_update = False  # The draft is part of every sync instead.

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.receiver = receiver_of(_calling_worker(), needs_direct_reload=True)

    def parse_init_info(self, command: Any) -> Any:
        return command

    def init_transfer_engine(self, command: Any) -> None:
        self.receiver.handle(command)

    def update_weights(self, command: Any) -> None:
        self.receiver.handle(command)

    receive_weights = update_weights

    def start_weight_update(self) -> None:
        pass

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        self.receiver.close()


def _calling_worker() -> Any:
    """vLLM gives a back end the model, but not the worker, which alone can sleep and wake."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_a(owner := frame.f_locals.get("self"), "vllm.WorkerBase"):
            return owner
        frame = frame.f_back
    raise Error(f"the back end must be made by a worker; it is tested with vLLM {TESTED}")


@dataclass
class InitInfo(base.TrainerInitInfo):
    """For `WeightTransferTrainerFactory.trainer_init`. `options` are those of `connect`."""

    backend: ClassVar[str] = BACKEND
    options: dict[str, Any] = field(default_factory=dict)


class TrainerHalf(base.TrainerWeightTransferEngine):
    """`connect`, for code that is written against vLLM's own trainer interface."""

    init_info_cls = InitInfo
    executor: Executor

    @classmethod
    def trainer_init(cls, init_info: InitInfo, *, client: Any, source: Any = None) -> "TrainerHalf":
        if not isinstance(source, base.ModuleSource):
            raise Error(
                f"source is a {type(source).__name__}; pass ModuleSource(model), since reshard "
                "reads the sharding from the modules"
            )
        self = cls(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        servers = ClientServer.behind(client) if init_info.is_sender else None
        self.executor = connect(source._module, servers, **init_info.options)
        return self

    def send_weights(self, version: int | None = None) -> None:
        self.executor.run(version)

    def shutdown(self) -> None:
        self.executor.close()
