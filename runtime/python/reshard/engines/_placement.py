"""Gives each worker its rank in the plan, and finds the options that shared GPUs call for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from reshard._errors import Error
from reshard._tensors import Side
from reshard.engines._receiver import gpu_id
from reshard.engines._worker import CACHE, WEIGHTS, Facts
from reshard.memory._state import State

# What the two sides' configs must agree on, if both state it. Shapes alone may hide the heads.
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads")


class Seat(NamedTuple):
    """One worker of a server."""

    server: str
    number: int
    facts: Facts
    gpu: str | None
    asleep: list[str]
    # The trainer's rank in whose process it is.
    inside: int | None


class Device(NamedTuple):
    """One trainer rank's GPU."""

    gpu: str | None = None
    total_bytes: int = 0
    # In use by all but the trainer's own state.
    other_bytes: int = 0


class Place(NamedTuple):
    number: int
    rank: int
    sleeps: bool


def device_of(model: Side, optimizer: Any, seats: list[Seat]) -> Device:
    storages = State(model, optimizer).storages()
    indices = {storage.device_index for storage in storages if storage.device_index >= 0}
    # FSDP may keep all shards on the host, and still compute on a GPU.
    if not indices and not (torch.cuda.is_initialized() and any(seat.gpu for seat in seats)):
        return Device()
    device = torch.device("cuda", min(indices, default=torch.cuda.current_device()))
    if (gpu := gpu_id(device)) not in {seat.gpu for seat in seats}:
        return Device(gpu)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    resident = (s for s in storages if s.device_index >= 0 and s.residency.name == "RESIDENT")
    return Device(gpu, total, total - free - sum(storage.nbytes for storage in resident))


def check_model(seats: list[Seat], config: Mapping[str, Any]) -> None:
    own = config.get("text_config") or config
    for seat in seats:
        served = seat.facts.config.get("text_config") or seat.facts.config
        for key in _SIZES:
            if own.get(key) and served.get(key) and own[key] != served[key]:
                raise Error(
                    f"{seat.server} serves another model, {seat.facts.model}, with "
                    f"{key}={served[key]} where the trainer has {own[key]}; start it with the "
                    "trainer's model"
                )


def places_of(seats: list[Seat], devices: list[Device], options: Mapping[str, Any]) -> list[Place]:
    """A worker on a trainer's device takes its rank, and the others follow the trainer's."""
    shared = _shared_ranks(seats, devices, options.get("placement"))
    memory = options.get("rollout_memory")
    if memory == "managed":
        raise Error("managed rollout memory would move a server's weights; leave it out")
    if memory == "engine" and (awake := [s.server for s in seats if not s.facts.can_sleep]):
        raise Error(f"{awake[0]} cannot sleep; start it in sleep mode, or leave rollout_memory out")
    following = iter(range(len(devices), len(devices) + len(seats)))
    return [
        Place(
            seat.number,
            next(following) if rank is None else rank,
            seat.facts.can_sleep and (memory == "engine" if memory else rank is not None),
        )
        for seat, rank in zip(seats, shared, strict=True)
    ]


def _shared_ranks(seats: list[Seat], devices: list[Device], placement: Any) -> list[int | None]:
    if placement not in (None, "colocated", "separate"):
        raise Error(f"placement is {placement!r}; expected 'colocated' or 'separate'")
    by_gpu = {device.gpu: rank for rank, device in enumerate(devices) if device.gpu}
    ranks = [by_gpu.get(seat.gpu or "") if seat.inside is None else seat.inside for seat in seats]
    if placement == "colocated" and not any(seat.gpu for seat in seats):
        # Processes on a CPU have no device to be matched by, so they pair up in order.
        free = (rank for rank in range(len(devices)) if rank not in ranks)
        ranks = [next(free, None) if seat.inside is None else seat.inside for seat in seats]
    holders: dict[str, Seat] = {}
    for seat, rank in zip(seats, ranks, strict=True):
        if seat.gpu and (other := holders.setdefault(seat.gpu, seat)) is not seat:
            raise Error(
                f"{other.server} and {seat.server} both have a worker on GPU {seat.gpu}; give "
                "each server once, and each worker a GPU of its own"
            )
        if placement == "separate" and rank is not None:
            raise Error(f"{seat.server} shares the device of rank {rank}; leave placement out")
    if placement == "colocated" and ranks == [None] * len(ranks):
        raise Error("no worker is on a GPU of the trainer's; leave placement out")
    return ranks


def default_options(
    seats: list[Seat], places: list[Place], devices: list[Device], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of `compile` that follow from the job. The `given` ones override them."""
    options: dict[str, Any] = {"device": "cuda" if any(seat.gpu for seat in seats) else "cpu"}
    # Even if the user puts it to sleep, this has each sync restore what no sync writes.
    if any(seat.facts.can_sleep for seat in seats):
        options["rollout_memory"] = "engine"
    sleepers = [
        (seat, devices[place.rank])
        for seat, place in zip(seats, places, strict=True)
        if place.sleeps and place.rank < len(devices) and seat.gpu
    ]
    if sleepers and given.get("offload", "auto") == "auto":
        options |= {
            "offload": "auto",
            "device_memory": min(device.total_bytes for _, device in sleepers),
            "reserve": max(max(d.other_bytes - _awake_bytes(seat), 0) for seat, d in sleepers),
        }
    if sleepers:
        options["kv_cache"] = max(seat.facts.cache_bytes for seat, _ in sleepers)
    return options | {key: value for key, value in given.items() if key != "placement"}


def _awake_bytes(seat: Seat) -> int:
    sizes = {WEIGHTS: seat.facts.weight_bytes, CACHE: seat.facts.cache_bytes}
    return sum(size for part, size in sizes.items() if part not in seat.asleep)
