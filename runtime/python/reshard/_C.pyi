from collections.abc import Mapping
from enum import Enum
from typing import Any

from torch import Tensor

from reshard._errors import Error

# Returns the version of torch that the layer was built against.
def load_layer(path: str, /) -> str: ...
def write_atomically(path: bytes, data: bytes, /) -> None: ...

# The version and path of the driver, the CUDA runtime and NCCL; empty for one that is not found.
def cuda_libraries() -> tuple[tuple[str, str], ...]: ...

class NameKind(Enum):
    WEIGHT = 0
    CACHE = 1
    EXTRA = 2
    DERIVED = 3

def refuse_sub_byte(name: str) -> None: ...
def classify_name(name: str, /) -> NameKind: ...
def unwrap_name(name: str, /) -> str: ...

# The keys and values of the mappings, to compare later by identity.
def snapshot(mappings: list[Mapping[str, Any]], /) -> list[Any]: ...
def matches_snapshot(mappings: list[Mapping[str, Any]], snapshot: list[Any], /) -> bool: ...

class Side(Enum):
    train = 0
    rollout = 1

class StateKind(Enum):
    grads = 0
    master = 1
    optimizer = 2
    weights = 3

class Mesh:
    label: str
    ranks: list[int]
    # Names and sizes, fastest first.
    axes: list[tuple[str, int]]
    def ranks_along(self, axis: str, rank: int, /) -> list[int]: ...
    def rank_at(self, coordinates: dict[str, int], /) -> int: ...

class Encoding:
    block: list[int]
    # `float32`, `power_of_two` or `e8m0`.
    scale: str
    floor: float
    divides: bool

class LogicalTensor:
    name: str
    shape: list[int]
    # `weight`, `scale` or `lora`. The last two belong to the weight named `base`.
    role: str
    base: str
    train_dtype: str | None
    # Set on scales.
    encoding: Encoding | None

# A checkpoint tensor, the bounds of its rows and columns, an offset and strides.
_Piece = tuple[str, list[int], int, list[int]]

# A family's name, shape, experts, LoRA role and scale; the layer; whether any engine takes it; and
# the spans of experts, rows and columns, with an offset and strides.
_Held = tuple[tuple[str, tuple[int, ...], int, str, float], int, bool, tuple[Any, int, Any]]

def plan_checksum(data: bytes) -> int: ...

class Plan:
    model: str
    world_size: int
    staging_bytes: int
    train: Mesh
    rollout: Mesh
    managed: bool
    replayed: bool
    background: bool
    offloaded: list[StateKind]
    # Empty if the plan serves all engines.
    replicas: list[int]
    # With a rank, it has only that rank's part of the phases.
    def __init__(self, data: bytes, rank: int = ..., /) -> None: ...
    # By the name of each family of weights that is quantised.
    def encodings(self) -> dict[str, Encoding]: ...
    def tensors(self) -> list[LogicalTensor]: ...
    def local_tensors(
        self, side: str, rank: int
    ) -> list[tuple[int, str, str, list[int], list[_Piece]]]: ...
    # The chunk, name, aliases and pieces of each buffer.
    def pieces_by_buffer(
        self, side: str, rank: int
    ) -> list[tuple[int, str, list[str], list[_Held]]]: ...

class RunStats:
    seconds: float
    bytes_sent: int
    bytes_received: int
    missed: list[int]
    phases: list[tuple[str, float]]
    # Lane, phase, round, start and end.
    spans: list[tuple[int, int, int, float, float]]

class Executor:
    version: int | None
    in_rollout: bool
    # -1 on a CPU.
    device_index: int
    device_bytes: int
    pulls: bool
    runs_subset: bool
    has_failed: bool
    disconnected: list[int]
    key_prefix: str
    warnings: list[str]
    def __init__(
        self,
        plan: Plan,
        checksum: int,
        subset: Plan | None,
        subset_checksum: int,
        rank: int,
        store_group: str,
        name: str,
        train: list[tuple[str, Tensor, int, bool, bool]] | None,
        rollout: list[tuple[str, Tensor, int, bool, bool]] | None,
        replicas: list[int] | None,
        pulls: bool,
        timeout: float,
        refusal: Error | None,
        hooks: list[str],
        device_index: int,
        engine: list[int],
        address: str,
        callbacks: object,
    ) -> None: ...
    def run(
        self,
        callbacks: object,
        version: int | None,
        verify: bool,
        trace: bool,
        refusal: Error | None,
        /,
    ) -> RunStats: ...
    def start(
        self, callbacks: object, version: int | None, verify: bool, refusal: Error | None, /
    ) -> None: ...
    def ready(self) -> bool: ...
    def commit(self, callbacks: object, /) -> RunStats: ...
    def enter_rollout(
        self, callbacks: object, version: int | None, verify: bool, refusal: Error | None, /
    ) -> RunStats: ...
    def audit(self, callbacks: object, /) -> None: ...
    def exit_rollout(self, callbacks: object, /) -> None: ...
    # No cause stands for an interruption.
    def turn_back(self, callbacks: object, cause: Error | None, /) -> None: ...
    def holds(self, side: Side, /) -> bool: ...
    def close(self) -> None: ...

class Residency(Enum):
    RESIDENT = 0
    OFFLOADED = 1
    FROZEN = 2
    RELEASED = 3
    VACANT = 4

class Storage:
    key: int
    kind: StateKind
    nbytes: int
    device_index: int
    residency: Residency
    # One that does not keep the memory alive, and is good only for holding on to its key.
    def weak(self) -> Storage: ...

# From one list of tensors for each kind of state.
def find_storages(tensors: list[list[Tensor]], /) -> list[Storage]: ...

# Each request has a count of the writes to its storage. Returns what kinds of memory had to stay.
def offload(requests: list[tuple[Storage, Residency, int]], non_blocking: bool, /) -> set[str]: ...
def reload(storages: list[Storage], non_blocking: bool, /) -> None: ...
def wait_for_offload() -> None: ...
def trim_host_memory() -> None: ...
def host_usage() -> dict[str, int | None]: ...
def heap_usage() -> tuple[int, int]: ...
