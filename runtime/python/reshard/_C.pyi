from enum import Enum

from torch import Tensor
from torch.distributed import Store

from reshard._errors import Error

torch_version: str

class Mesh:
    label: str
    ranks: list[int]
    # Names and sizes, fastest first.
    axes: list[tuple[str, int]]

class LogicalTensor:
    name: str
    shape: list[int]
    # `weight`, `scale` or `lora`. The last two belong to the weight named `base`.
    role: str
    base: str
    train_dtype: str | None

# A checkpoint tensor, the bounds of its rows and columns, an offset and strides.
_Piece = tuple[str, list[int], int, list[int]]

class Plan:
    model: str
    world_size: int
    staging_bytes: int
    train: Mesh
    rollout: Mesh
    def __init__(self, data: bytes) -> None: ...
    def tensors(self) -> list[LogicalTensor]: ...
    def local_tensors(
        self, side: str, rank: int
    ) -> list[tuple[int, str, str, list[int], list[_Piece]]]: ...
    def shard_corners(
        self, side: str, rank: int
    ) -> list[tuple[list[int], list[int], list[int]]]: ...

class RunStats:
    seconds: float
    bytes_sent: int
    bytes_received: int
    phases: list[tuple[str, float]]
    # Lane, phase, round, start and end.
    spans: list[tuple[int, int, int, float, float]]

class Executor:
    version: int | None
    pulls: bool
    key_prefix: str
    warnings: list[str]
    def __init__(
        self,
        plan: bytes,
        rank: int,
        store: Store,
        name: str,
        train: list[tuple[str, Tensor, int, bool, bool]] | None,
        rollout: list[tuple[str, Tensor, int, bool, bool]] | None,
        replicas: list[int] | None,
        pulls: bool,
        timeout: float,
        refusal: Error | None,
    ) -> None: ...
    def replace_tensors(self, side: str, tensors: list[Tensor]) -> None: ...
    def run(
        self, version: int | None, verify: bool, trace: bool, refusal: Error | None
    ) -> RunStats: ...

class Residency(Enum):
    RESIDENT = 0
    OFFLOADED = 1
    FROZEN = 2
    RELEASED = 3
    VACANT = 4

# A tensor, where its storage is to go, and a count of the writes to it.
_Request = tuple[Tensor, Residency, int]

# Returns a description of each storage that had to stay.
def offload(requests: list[_Request], non_blocking: bool, /) -> list[str]: ...
def reserve(requests: list[_Request], /) -> None: ...
def reload(tensors: list[Tensor], non_blocking: bool, /) -> None: ...
def residency(tensor: Tensor, /) -> Residency: ...
def wait_for_offload() -> None: ...
def trim_host_memory() -> None: ...
def host_usage() -> dict[str, int | None]: ...
def heap_usage() -> tuple[int, int]: ...

class MemoryPlan:
    managed: bool
    # Actions, each with the kind of state that it moves.
    enter: list[tuple[str, str]]
    exit: list[tuple[str, str]]
    def __init__(self, plan: Plan, /) -> None: ...

def transfer(
    executor: Executor, version: int | None, verify: bool, refusal: Error | None, offloads: bool, /
) -> RunStats: ...
def agree(executor: Executor, refusal: Error | None, /) -> None: ...
def device_bytes(executor: Executor, /) -> int: ...
def holds(executor: Executor, side: str, /) -> bool: ...
def storages(executor: Executor, side: str, /) -> list[int]: ...
def reach(executor: Executor, milestone: int, /) -> None: ...
def await_partner(executor: Executor, milestone: int, /) -> None: ...
