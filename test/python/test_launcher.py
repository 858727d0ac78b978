"""The launcher fails loudly and leaves nothing behind."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from launcher import RankFailure, run_ranks


def add_ranks(rank):
    total = torch.tensor(rank)
    dist.all_reduce(total)
    return total


def misbehave(rank, how):
    if rank == 1 and how == "raise":
        raise ValueError("the first fault")
    if rank == 1 and how == "exit":
        os._exit(7)
    time.sleep(60)


def test_results_come_back():
    assert run_ranks(add_ranks, 3) == [3, 3, 3]


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raise", 30, r"(?s)rank 1 failed.*ValueError: the first fault"),
        ("exit", 30, "rank 1 died with exit code 7"),
        ("hang", 0.3, r"ranks \[0, 1\] still ran"),
    ],
)
def test_a_failure_ends_every_rank(how, timeout, message):
    with pytest.raises(RankFailure, match=message):
        run_ranks(misbehave, 2, how, timeout=timeout, group=False)
    assert not multiprocessing.active_children()
