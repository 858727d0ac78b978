"""What differs between training and rollout in one process: random state and process groups."""

import hashlib
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from reshard._errors import Error
from reshard._native import _C


def ranks_along(mesh: _C.Mesh, axis: str, rank: int) -> list[int]:
    """The ranks that differ from `rank` only in their place on `axis`, in that order."""
    ranks, stride = mesh.ranks, 1
    position = ranks.index(rank)
    for name, size in mesh.axes:
        if name == axis:
            first = position - position // stride % size * stride
            return ranks[first : first + size * stride : stride]
        stride *= size
    return [rank]


class RandomStates:
    """Swaps the states of torch's CPU generator and its current CUDA one."""

    def __init__(self, *seed_parts: int) -> None:
        digest = hashlib.blake2b(repr(seed_parts).encode(), digest_size=8).digest()
        self._seed = int.from_bytes(digest, "little") >> 1
        self._rollout: dict[torch.Generator, torch.Generator] = {}
        self._train: dict[torch.Generator, torch.Generator] = {}

    def use_rollout(self) -> None:
        if self._train:
            return
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        for generator in generators:
            self._train[generator] = generator.clone_state()
            if generator in self._rollout:
                generator.set_state(self._rollout[generator].get_state())
            else:
                generator.manual_seed(self._seed)

    def use_train(self) -> None:
        while self._train:
            generator, state = self._train.popitem()
            self._rollout[generator] = generator.clone_state()
            generator.set_state(state.get_state())


def make_group(
    store: dist.Store, ranks: list[int], rank: int, cuda: bool, timeout: float
) -> dist.ProcessGroup:
    """A group that only its members create, and that needs no default process group."""
    index, size, limit = ranks.index(rank), len(ranks), timedelta(seconds=timeout)
    kinds = dist.ProcessGroup.BackendType
    group = dist.ProcessGroup(store, index, size)
    try:
        gloo = dist.ProcessGroupGloo(dist.PrefixStore("cpu", store), index, size, limit)
        group._register_backend(torch.device("cpu"), kinds.GLOO, gloo)
        group._set_default_backend(kinds.GLOO)
        _register(group)
    except RuntimeError as error:
        raise Error(f"ranks {ranks} did not all ask for their group: {error}", "timeout") from None
    if cuda:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = limit
        nccl = dist.ProcessGroupNCCL(dist.PrefixStore("cuda", store), index, size, options)
        group._register_backend(torch.device("cuda"), kinds.NCCL, nccl)
        group._set_default_backend(kinds.NCCL)
    return group


def _register(group: dist.ProcessGroup) -> None:
    """If all members are in one default group, lets `dist.get_rank` and `src=` work with it."""
    ranks = torch.zeros(group.size(), dtype=torch.int64)
    ranks[group.rank()] = dist.get_rank() if dist.is_initialized() else -1
    group.allreduce([ranks]).wait()
    places = {rank: place for place, rank in enumerate(ranks.tolist()) if rank >= 0}
    if len(places) == group.size():
        _world.pg_group_ranks[group] = places


def forget_group(group: dist.ProcessGroup) -> None:
    _world.pg_group_ranks.pop(group, None)
