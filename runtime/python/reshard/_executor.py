"""Runs a plan on this process's tensors."""

import contextlib
import numbers
import operator
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist

from reshard._errors import Error
from reshard._groups import MeshGroups, named_group
from reshard._job import Job, Rehearse, Replay, as_refusal
from reshard._native import _C
from reshard._pending import Latest, Pending
from reshard._plan import Plan
from reshard._tensors import Side
from reshard.engines._store import address_for
from reshard.memory._memory_log import timed, watch_device
from reshard.trainers._reading import Exclude

DEFAULT_TIMEOUT = 300.0
_LANES = ("pack", "wire", "unpack", "host")


@dataclass(frozen=True)
class Stats:
    """What one run did in this process. Bytes count only what crossed between ranks."""

    seconds: float
    bytes_sent: int
    bytes_received: int
    phases: dict[str, float]
    # Chrome trace events, if the run was asked for them.
    trace: list[dict[str, Any]] = field(default_factory=list, repr=False)
    # On a background plan's trainer: the ranks that were dead, silent or behind.
    missed: list[int] = field(default_factory=list)


class Executor:
    """Binds a plan to the tensors of this process. Every rank of the plan makes one.

    `train` and `rollout` take a module, a mapping from names to tensors, a list of those for
    virtual pipeline chunks, or None in a process without that side. Ranks are those of the
    default process group, unless `group`, or `store` and `rank`, say otherwise. `name` keeps
    executors on one store apart, and `timeout` bounds every wait, in seconds. `replicas` picks the
    engines to sync; `subset_plan` is then the one compiled for them. `optimizer` and the engine's
    `hooks` serve `enter_rollout`.
    `replay` and `rehearse` take the inboxes of a plan that has a replay. `device` is the rank's
    GPU in a process that has only train shards on the host. `exclude` has glob patterns for the
    tensors that are left out on purpose.
    """

    # Called during waits. It raises to end one that a subclass knows to be in vain.
    _watch: Callable[[], None] | None = None
    # The ranks that commit together, where a subclass knows better than the plan.
    _engine_ranks: Sequence[int] = ()

    def __init__(
        self,
        plan: Plan,
        *,
        train: Side = None,
        rollout: Side = None,
        optimizer: Any = None,
        hooks: Any = None,
        exclude: Exclude = None,
        group: dist.ProcessGroup | None = None,
        store: dist.Store | None = None,
        rank: int | None = None,
        name: str = "",
        replicas: Iterable[int] | None = None,
        transport: Literal["auto", "collective"] = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        replay: Replay | None = None,
        rehearse: Rehearse | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise Error(
                f"plan is a {type(plan).__name__}; pass what reshard.compile() or "
                "reshard.Plan.load() returns"
            )
        self._pid = os.getpid()
        self._store, self.rank, size = _meeting_point(group, store, rank)
        self.plan, layouts = plan, _C.Plan(plan.data, self.rank)
        serves_all = replicas is None and not layouts.replicas
        _require_ranks(layouts.world_size if serves_all else 0, size, self.rank)
        self._is_background = layouts.background
        self._pending, self._is_pending = Latest(), False
        self._job = job = Job(layouts, self.rank, train, rollout)
        self._meshes = {"train": layouts.train, "rollout": layouts.rollout}
        job.replay, job.rehearse, job.watch = replay, rehearse, self._watch
        seconds, engines, subset, gpu, refusal = DEFAULT_TIMEOUT, None, None, -1, None
        address = address_for(self._store) if layouts.background else ""
        # From here on a fault must reach the other ranks, which are waiting for this one.
        try:
            seconds = timeout_seconds(timeout)
            engines = _engines(replicas)
            subset = _subset_plan(plan, layouts, engines)
            if transport not in ("auto", "collective"):
                raise Error(f"transport is {transport!r}; expected 'auto' or 'collective'")
            if not job.sides and self.rank in layouts.train.ranks:
                raise Error(f"the plan trains on rank {self.rank}; pass train=", kind="binding")
            for keyword, given in (("replay", replay), ("rehearse", rehearse)):
                if given is not None and not callable(given):
                    raise Error(f"{keyword} is a {type(given).__name__}; expected a function")
            job.bind(optimizer, hooks, exclude)
            if layouts.replayed:
                job.find_replay()
            gpu = job.gpu() if device is None else _gpu_index(device)
        except Exception as error:
            refusal = as_refusal(error)
        entries = {side: [] if refusal else job.bound[side].entries() for side in job.sides}
        part = _C.Plan(subset.data, self.rank) if subset else None
        with _advising(), named_group(self._store) as store_group:
            self._native = _C.Executor(
                plan=layouts,
                checksum=_C.plan_checksum(plan.data),
                subset=part,
                subset_checksum=_C.plan_checksum(subset.data) if subset else 0,
                rank=self.rank,
                store_group=store_group,
                name=str(name),
                train=entries.get(_C.Side.train),
                rollout=entries.get(_C.Side.rollout),
                replicas=engines,
                pulls=transport == "auto",
                timeout=seconds,
                refusal=refusal,
                hooks=list(job.hooks),
                device_index=gpu,
                engine=list(self._engine_ranks),
                address=address,
                callbacks=job,
            )
        self.subset_plan = subset if self._native.runs_subset else None
        if part and self.subset_plan:
            job.offloaded = part.offloaded
        groups_store = dist.PrefixStore(f"{self._native.key_prefix}groups", self._store)
        self._groups = MeshGroups(groups_store, self.rank, self._native.device_index >= 0, seconds)
        watch_device(self._native.device_index)
        for warning in self._native.warnings:
            warnings.warn(warning, stacklevel=2)

    def run(self, version: int | None = None, verify: bool = False, trace: bool = False) -> Stats:
        """Moves the weights. Collective: on return no peer still reads this rank's tensors.

        All that give a `version` must give the same, which the others then take. `verify` compares
        digests of the trainer's replicas, and of every source and destination. `trace` fills
        `Stats.trace`.
        """
        number, refusal = _version_number(version)
        self._end_pending()
        with self._calling(), timed("run"):
            self._job.catch_up(self._native.in_rollout)
            return self._stats(
                self._native.run(self._job, number, bool(verify), bool(trace), refusal)
            )

    def start(self, version: int | None = None, verify: bool = False) -> Pending:
        """The first half of `run`, for a plan with `background` or `delta`.

        On the trainer it is collective, and returns once the shards are copied out. An engine
        returns at once. It asks for `version`, or without one for the next.
        """
        number, refusal = _version_number(version)
        if refusal and self._is_engine():
            raise refusal
        self._end_pending()
        with self._calling(), timed("start"):
            self._job.catch_up(self._native.in_rollout)
            self._native.start(self._job, number, bool(verify), refusal)
        pending = Pending(self._native.ready, self._commit)
        self._pending.remember(pending)
        self._is_pending = True
        return pending

    def _commit(self) -> Stats:
        self._is_pending = False
        with self._calling(), timed("commit"):
            return self._stats(self._native.commit(self._job))

    def _is_engine(self) -> bool:
        return self._is_background and self._native.holds(_C.Side.rollout)

    def _end_pending(self) -> None:
        """Before another call. An engine gives its wish up, and a trainer finishes sending."""
        if self._is_pending:
            self._pending.end(None if self._is_engine() else self._commit())
            self._is_pending = False

    def audit(self) -> None:
        """Raises a `mismatch` that names each engine tensor that a run would change. Collective.

        It writes nothing. After both sides have loaded one checkpoint, each with its own loader,
        it tests the layouts themselves.
        """
        self._end_pending()
        with self._calling(), timed("audit"):
            self._job.catch_up(self._native.in_rollout)
            self._native.audit(self._job)

    def enter_rollout(self, version: int | None = None, verify: bool = False) -> Stats:
        """Offloads, moves the weights and wakes the engine, in the plan's order. Collective.

        If it fails, it goes back to training before it raises.
        """
        number, refusal = _version_number(version)
        was_training = not self._native.in_rollout
        self._end_pending()
        try:
            with self._switching():
                self._job.catch_up(self._native.in_rollout)
                stats = self._native.enter_rollout(self._job, number, bool(verify), refusal)
            return self._stats(stats)
        except BaseException as error:
            # The runtime turns back by itself, but Ctrl-C can come after it has returned.
            if was_training and not isinstance(error, Exception):
                self._turn_back(error)
            raise

    def exit_rollout(self) -> None:
        """Puts the engine to sleep and reloads the trainer. It may be called again."""
        if os.getpid() == self._pid:
            with self._switching():
                self._native.exit_rollout(self._job)

    @contextlib.contextmanager
    def rollout(self, version: int | None = None, verify: bool = False) -> Iterator[Stats]:
        """Calls `enter_rollout`, and `exit_rollout` however the block ends."""
        was_training, in_block = not self._native.in_rollout, False
        try:
            stats, in_block = self.enter_rollout(version, verify), True
            yield stats
            in_block = False
            self.exit_rollout()
        except BaseException as error:
            if in_block or (was_training and not isinstance(error, Exception)):
                self._turn_back(error)
            raise

    @property
    def phase(self) -> str:
        """`rollout` from `enter_rollout` until `exit_rollout` has succeeded, and else `train`."""
        return "rollout" if self._native.in_rollout else "train"

    def process_group(self, axis: str) -> dist.ProcessGroup:
        """This rank's group along an axis of the trainer's or the rollout's mesh, such as `tp`.

        The first call for a group is collective over its members.
        """
        mesh = self._meshes[self.phase]
        axes = sorted({"tp", "pp", "dp", *(name for name, _ in mesh.axes)})
        if axis not in axes:
            raise Error(f"{mesh.label} has no axis {axis!r}; choose among {', '.join(axes)}")
        if not self._native.holds(_C.Side.__members__[self.phase]):
            raise Error(f"this process has no part in the {self.phase} side, {mesh.label}")
        return self._groups.get(f"{self.phase}/{axis}", mesh.ranks_along(axis, self.rank))

    @property
    def version(self) -> int | None:
        """The version of the last complete sync, or None after a partial write."""
        return self._native.version

    def close(self) -> None:
        """Frees staging and connections. It waits for no peer, and may be called again."""
        if os.getpid() != self._pid:
            return  # A forked child leaves the parent's blocks on its way out.
        self._native.close()
        self._job.close()
        self._groups.close()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _turn_back(self, error: BaseException) -> None:
        if os.getpid() == self._pid:
            with self._switching():
                cause = as_refusal(error) if isinstance(error, Exception) else None
                self._native.turn_back(self._job, cause)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Gives the runtime's error the exception of a hook as its cause."""
        if os.getpid() != self._pid:
            raise Error("this executor belongs to the process that this one was forked from")
        watch_device(self._native.device_index)
        try:
            yield
        except Error as error:
            error.__cause__ = self._job.cause
            raise
        finally:
            self._job.cause = None

    @contextlib.contextmanager
    def _switching(self) -> Iterator[None]:
        try:
            with self._calling():
                yield
        finally:
            self._job.settle_guards(self._native.in_rollout)

    def _stats(self, stats: _C.RunStats) -> Stats:
        events = [
            {
                "name": f"round {index}",
                "ph": "X",
                "pid": f"rank {self.rank}",
                "tid": _LANES[lane],
                "ts": start * 1e6,
                "dur": (end - start) * 1e6,
                "args": {"phase": phase},
            }
            for lane, phase, index, start, end in stats.spans
        ]
        counts = stats.seconds, stats.bytes_sent, stats.bytes_received
        return Stats(*counts, dict(stats.phases), events, stats.missed)


@contextlib.contextmanager
def _advising() -> Iterator[None]:
    """Adds the remedy that the runtime, which also serves C++, does not know."""
    try:
        yield
    except Error as error:
        if "tensors that the plan does not know" in str(error):
            advice = "Read the layouts from these models, or leave such tensors out with exclude="
            error.args = (f"{error}\n{advice}",)
        raise


def _version_number(version: Any) -> tuple[int | None, Error | None]:
    """The number, or else why all ranks must refuse."""
    try:
        return None if version is None else _integer("version", version, 63), None
    except Error as error:
        return None, as_refusal(error)


def _integer(name: str, value: Any, bits: int) -> int:
    with contextlib.suppress(TypeError):
        if abs(number := operator.index(value)) < 2**bits:
            return number
    raise Error(f"{name} is {value!r}; expected an integer of up to {bits} bits")


def timeout_seconds(timeout: Any) -> float:
    if not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise Error(f"timeout is {timeout!r}; expected a number of seconds above 0")
    return float(timeout)


def _gpu_index(device: Any) -> int:
    """-1 stands for the CPU."""
    with contextlib.suppress(RuntimeError, TypeError):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type == "cpu":
            return -1
        if device.type == "cuda" and (device.index or 0) < torch.cuda.device_count():
            return torch.cuda.current_device() if device.index is None else int(device.index)
    raise Error(f"device is {device!r}; expected 'cpu' or one of this process's GPUs")


def _engines(replicas: Any) -> list[int] | None:
    if replicas is None:
        return None
    if not isinstance(replicas, Iterable):
        raise Error(f"replicas is {replicas!r}; expected a list of engine numbers, such as [0, 2]")
    return [_integer("a replica", replica, 31) for replica in replicas]


def _subset_plan(plan: Plan, layouts: _C.Plan, engines: list[int] | None) -> Plan | None:
    """The runtime refuses engines that the plan does not serve, and warns if there is no subset."""
    every = set(range(dict(layouts.rollout.axes).get("replicas", 1)))
    if engines and set(engines) < every and not (layouts.replicas or layouts.background):
        with contextlib.suppress(Error):
            return plan.for_replicas(engines)
    return None


def _meeting_point(
    group: dist.ProcessGroup | None, store: dist.Store | None, rank: int | None
) -> tuple[dist.Store, int, int | None]:
    """The store that the ranks share, this process's rank, and the size of its group.

    The size is None with a store, and 0 in a process that is alone.
    """
    if store is not None:
        if not isinstance(store, dist.Store):
            raise Error(f"store is a {type(store).__name__}; expected a torch.distributed.Store")
        if group is not None or rank is None:
            raise Error("store= goes with rank=, and without group=")
        return store, _integer("rank", rank, 31), None
    if not dist.is_initialized():
        return dist.HashStore(), _integer("rank", rank or 0, 31), 0
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise Error(f"group is {group!r}; expected a process group that has this process")
    own = group.rank() if rank is None else _integer("rank", rank, 31)
    return group.get_group_store(), own, group.size()


def _require_ranks(needed: int, size: int | None, rank: int) -> None:
    if size == 0 and (needed != 1 or rank):
        raise Error(
            "there is no process group; call torch.distributed.init_process_group(), "
            "or pass store= and rank="
        )
    if size and size < needed:
        raise Error(f"the plan has {needed} ranks, but the process group has {size}")
