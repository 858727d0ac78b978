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
    warnings: list[str]
    def __init__(
        self,
        plan: bytes,
        rank: int,
        store: Store,
        name: str,
        train: list[tuple[str, Tensor, int, bool]] | None,
        rollout: list[tuple[str, Tensor, int, bool]] | None,
        replicas: list[int] | None,
        pulls: bool,
        timeout: float,
        refusal: Error | None,
    ) -> None: ...
    def replace_tensors(self, side: str, tensors: list[Tensor]) -> None: ...
    def run(
        self, version: int | None, verify: bool, trace: bool, refusal: Error | None
    ) -> RunStats: ...
