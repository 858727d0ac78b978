"""A compiled switch beside the oracle's view of both its sides."""

import os
import warnings

import pytest
import reshard
from launcher import connect_store, run_ranks
from oracle import Layout, assert_same, assign, make_checkpoint, named, poison

# How the bytes travel: the `transport` option, and the ranks on each pretend host. On CUDA they
# all go through NCCL.
ROUTES = {
    "pulls": ("auto", None),
    "staged": ("collective", None),
    "hosts": ("auto", 2),
    "gloo": ("collective", 1),
}


class Switch:
    def __init__(self, config, train, rollout, route="pulls", **options):
        self.config, self.route = config, route
        self.plan = reshard.compile(config, train=train, rollout=rollout, **options)
        self.train = Layout(train, config)
        first = len(self.train.ranks) if options.get("placement") == "separate" else 0
        self.rollout = Layout(rollout, config, first)
        self.ranks = 1 + max(self.train.ranks + self.rollout.ranks)

    def launch(self, worker, *args, extra=0, **options):
        """Calls worker(rank, switch, *args) on the plan's ranks, and on `extra` more."""
        return run_ranks(worker, self.ranks + extra, self, *args, **{"group": False} | options)

    def checkpoint(self, version):
        return make_checkpoint(self.config, version)

    def source(self, rank, version):
        return self.train.shard(self.checkpoint(version), rank)

    def expected(self, rank, version):
        return self.rollout.shard(self.train.cast(self.checkpoint(version)), rank)

    def tensors(self, rank):
        """The train side at version 0, and a poisoned rollout side."""
        return self.source(rank, 0), poison(self.expected(rank, 0))

    def bind(self, rank, train, rollout, **options):
        transport, ranks_per_host = ROUTES[self.route]
        if ranks_per_host:
            host = os.environ["RESHARD_HOST"] = str(rank // ranks_per_host)
            os.environ.setdefault("NCCL_HOSTID", host)
        warnings.filterwarnings("ignore", "the plan was compiled for")
        defaults = {"rank": rank, "transport": transport, "timeout": 60}
        if "store" not in options:
            defaults["store"] = connect_store()
        return reshard.Executor(self.plan, train=train, rollout=rollout, **defaults | options)

    def sync(self, executor, train, rollout, version, **options):
        """Trains to `version`, runs into poisoned tensors, and checks both sides."""
        rank = executor.rank
        if train is not None:
            assign(train, self.source(rank, version))
        poison(rollout)
        stats = executor.run(version=version, **options)
        assert executor.version == version
        if train is not None:
            assert_same(train, self.source(rank, version))
        if rollout is not None:
            assert_same(rollout, self.expected(rank, version))
        return stats


def sync_twice(rank, switch):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 1)
        return switch.sync(executor, train, rollout, 2, verify=True)


def assert_untouched(rollout):
    assert all(tensor.cpu().isnan().all() for tensor in named(rollout).values())


def refusal(function, *args, **options):
    with pytest.raises(reshard.Error) as caught:
        function(*args, **options)
    return caught.value
