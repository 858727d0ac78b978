"""Single tensors at the edges of staging, alignment and 32-bit indices."""

import math

import pytest
import reshard
import torch
from launcher import connect_store, run_ranks
from oracle import assert_same, poison


def send_whole(tensors, staging):
    """A plan that moves tensors, given as {name: (shape, dtype)}, from rank 0 to rank 1."""

    def buffer(index, name, shape, dtype):
        cols = math.prod(shape[1:])
        box = {"rows": [0, shape[0]], "cols": [0, cols]}
        piece = {"tensor": index, "offset": 0, "strides": [0, cols, 1], **box}
        return {"name": name, "dtype": str(dtype), "shape": shape, "ranks": [0], "pieces": [piece]}

    layout = reshard.Layout(
        {
            "format": "reshard-layout",
            "version": 1,
            "label": "whole",
            "ranks": [0],
            "axes": [],
            "tensors": [{"name": name, "shape": shape} for name, (shape, _) in tensors.items()],
            "buffers": [buffer(i, name, *tensors[name]) for i, name in enumerate(tensors)],
        }
    )
    return reshard.compile(train=layout, rollout=layout, placement="separate", staging=staging)


def bind(rank, plan, tensors, transport):
    side = {"rollout" if rank else "train": tensors}
    return reshard.Executor(plan, **side, store=connect_store(), rank=rank, transport=transport)


def move_small(rank, plan, kinds, transport):
    tensors = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in kinds.items()}
    with bind(rank, plan, tensors, transport) as executor:
        for version in (1, 2):
            torch.manual_seed(version)
            values = {name: torch.randn_like(tensor) for name, tensor in tensors.items()}
            for name, tensor in poison(tensors).items() if rank == 0 else ():
                tensor.copy_(values[name])
            executor.run(version)
            assert_same(tensors, values)


@pytest.mark.parametrize("transport", ["auto", "collective"])
@pytest.mark.parametrize(
    "kinds",
    [
        {"above_the_bucket": ([264], torch.float32)},
        {"odd": ([3], torch.bfloat16), "wider": ([1], torch.float32)},
    ],
)
def test_small_tensors(kinds, transport):
    plan = send_whole(kinds, staging=1024)
    assert plan.explain()["peak_staging_bytes"] <= 1024
    run_ranks(move_small, 2, plan, kinds, transport, group=False)


def move_huge(rank, plan, shape):
    # Only the pages that are written take memory.
    tensor = torch.empty(shape, dtype=torch.uint8)
    places = torch.tensor([0, 2**31 - 1, 2**31, tensor.numel() - 1])
    for version, transport in enumerate(["auto", "collective"]):
        markers = torch.arange(4, dtype=torch.uint8) + 10 * version + 1
        if rank == 0:
            tensor.view(-1)[places] = markers
        with bind(rank, plan, {"huge": tensor}, transport) as executor:
            executor.run()
        assert torch.equal(tensor.view(-1)[places], markers)


def test_past_two_billion_elements():
    shape = [65537, 32768]
    plan = send_whole({"huge": (shape, torch.uint8)}, staging="64MiB")
    run_ranks(move_huge, 2, plan, shape, group=False)
