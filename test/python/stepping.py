"""Background switches whose versions differ as a trainer's do, and a way to keep ranks in step."""

import torch
from launcher import connect_store
from oracle import assert_same, assign, make_checkpoint, tiny_config
from switching import Switch

# Some streams have several parts, and rows are long enough to be patched.
WIDE = tiny_config(hidden_size=256, intermediate_size=1024, head_dim=64, vocab_size=1000)
CHANGED = 0.005


class Stepping(Switch):
    """Each version has a few weights of the first a little larger."""

    def __init__(self, config, train, rollout, route="pulls", **options):
        defaults = {"placement": "separate", "delta": True}
        super().__init__(config, train, rollout, route, **defaults | options)

    def checkpoint(self, version):
        draw = torch.Generator().manual_seed(version)
        return {
            name: tensor * (1 + (torch.rand(tensor.shape, generator=draw) < CHANGED) / 128)
            for name, tensor in make_checkpoint(self.config, 0).items()
        }


class Process:
    """One rank's tensors and executor."""

    def __init__(self, rank, switch, **options):
        self.rank, self.switch, self.options = rank, switch, options
        self.train, self.rollout = switch.tensors(rank)
        self.store, self._meetings = options.get("store") or connect_store(), 0
        self.bind()

    def bind(self):
        self.executor = self.switch.bind(self.rank, self.train, self.rollout, **self.options)

    def start(self, version, **options):
        if self.train:
            assign(self.train, self.switch.source(self.rank, version))
        return self.executor.start(version, **options)

    def sync(self, version, **options):
        stats = self.start(version, **options).commit()
        self.assert_holds(version)
        return stats

    def assert_holds(self, version):
        assert self.executor.version == version
        if self.rollout:
            assert_same(self.rollout, self.switch.expected(self.rank, version))

    def meet(self, ranks=None):
        self._meetings += 1
        self.store.set(f"meeting {self._meetings}/{self.rank}", "")
        others = range(self.switch.ranks) if ranks is None else ranks
        self.store.wait([f"meeting {self._meetings}/{rank}" for rank in others])
