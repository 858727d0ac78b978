"""Staggered loading and the frozen copy."""

import os
import time

import pytest
import reshard
import torch
import torch.distributed as dist
from launcher import connect_store, run_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh


def _load(rank):
    store, host, seen = connect_store(), f"host{rank // 3}", []
    torch.manual_seed(0)
    for turn, at_a_time in enumerate((1, 2)):
        with reshard.staggered(at_a_time, host=host):
            seen.append(store.add(f"inside/{host}", 1))
            # Ranks that may load together wait here for one another, which shows that they can.
            store.add(f"entered/{turn}", 1)
            while store.add(f"entered/{turn}", 0) <= at_a_time:
                time.sleep(0.01)
            time.sleep(0.1)
            store.add(f"inside/{host}", -1)
        assert store.add(f"entered/{turn}", 0) == 4
    return seen, torch.rand(1).item()


def test_ranks_of_a_host_load_a_few_at_a_time():
    seen, draws = zip(*run_ranks(_load, 4), strict=True)
    assert [max(turn) for turn in zip(*seen, strict=True)] == [1, 2]
    assert set(draws) == {torch.rand(1, generator=torch.Generator().manual_seed(0)).item()}


def _fail(rank, dies):
    meeting = {"store": connect_store(), "rank": rank, "world_size": 3}
    dist.barrier()
    try:
        with reshard.staggered(1, timeout=1 if dies else 60, **meeting):
            if rank == 1:
                if dies:
                    os._exit(1)
                raise OSError("no such checkpoint")
    except reshard.Error as error:
        return error.kind, error.peers, "no such checkpoint" in str(error)
    except OSError:
        return "own"


def test_one_failure_releases_the_rest():
    heard = ("peer", [1], True)
    assert run_ranks(_fail, 3, False) == [heard, "own", heard]


def test_a_dead_rank_is_named():
    heard = ("timeout", [1], False)
    assert run_ranks(_fail, 3, True, doomed=[1]) == [heard, None, heard]


def build_tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Dropout(), nn.Linear(4, 5, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.rand(3), persistent=False)
    return model


def check_copy(model, build):
    tokens = torch.arange(5)
    model(tokens).sum().backward()
    random_state = torch.get_rng_state()
    clone = reshard.frozen_copy(model, build)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert clone[2].weight is clone[0].weight and torch.equal(clone.cache, model.cache)
    assert clone[0].weight.grad is None and not clone[0].weight.requires_grad
    assert model.training and model[0].weight.requires_grad
    with torch.no_grad():
        expected = model.eval()(tokens)
        reshard.offload(model)
        assert torch.equal(clone(tokens), expected)


@pytest.mark.parametrize("build", [None, build_tied])
def test_frozen_copy(build):
    check_copy(build_tied(), build)


def _copy_fsdp2(_):
    mesh = init_device_mesh("cpu", (2,))

    def build():
        return fully_shard(build_tied(), mesh=mesh)

    with pytest.raises(reshard.Error, match="pass build="):
        reshard.frozen_copy(build())
    with pytest.raises(reshard.Error, match=r"0.weight is \[., 4\] in the model but \[5, 4\]"):
        reshard.frozen_copy(build(), build_tied)
    check_copy(build(), build)


def test_frozen_copy_of_fsdp2():
    run_ranks(_copy_fsdp2, 2)
