"""One scheduler process of SGLang, as the core sees it."""

import contextlib
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_parallel, get_server_args

from reshard._errors import Error
from reshard._native import _C
from reshard.engines._receiver import Receiver
from reshard.engines._worker import CACHE, WEIGHTS, Facts, Request, Worker
from reshard.engines.sglang import HANDLER
from reshard.engines.sglang._packing import Packing
from reshard.engines.sglang._settings import check_settings
from reshard.engines.sglang._sleep import Sleep
from reshard.layouts._trace import record_live
from reshard.layouts.recording._record import Recording
from reshard.trainers._modules import listed

_DRAFTS = "drafts."


def obey(manager: Any, command: Any) -> dict[str, Any]:
    """Carries out a command, if there is one. `manager` is the scheduler's for weight updates."""
    if HANDLER not in manager._plugin_state:
        manager._plugin_state[HANDLER] = Receiver(SglangWorker(manager))
    receiver = manager._plugin_state[HANDLER]
    try:
        receiver.worker.look()
        if command is not None:
            manager.scheduler.wait_for_launched_forward()
            receiver.handle(command)
    finally:
        dist.barrier(manager.tp_cpu_group)  # Only the first worker answers the request.
    is_stopped = manager.scheduler.pause_state.paused or CACHE in receiver.worker.asleep
    return {"generates": not is_stopped}


class _WithDrafts(torch.nn.Module):
    """A model, and the drafts that load from its checkpoint."""

    def __init__(self, model: Any, drafts: list[Any]) -> None:
        super().__init__()
        # Names pass over `module.`, so the model's stay as they are.
        self.module, self.drafts = model, torch.nn.ModuleList(drafts)
        self.config = getattr(model, "config", None)


def _load(runners: list[Any], weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
    if len(runners) == 1:
        with runners[0].weight_update_scope():
            return runners[0].model.load_weights(weights)
    given = list(weights)
    for runner in runners:
        _load([runner], iter(given))
    return None


class SglangWorker(Worker):
    def __init__(self, manager: Any) -> None:
        settings = resolving_view(get_server_args())
        check_settings(settings)
        parallel = get_parallel()
        # Data-parallel attention only divides the tensor group.
        replica = parallel.dp_rank if parallel.dp_size > 1 else 0
        # The model's runner comes first.
        self._runners = [runner for _, runner in manager._select_runners()]
        device = next(self._runners[0].model.parameters()).device
        index = replica * parallel.tp_size + parallel.tp_rank
        super().__init__(index, parallel.dp_size * parallel.tp_size, device)
        self._manager, self._sleep = manager, Sleep(manager, settings)
        self._packings = [Packing(runner) for runner in self._runners]
        # The parameters that a sync writes in full.
        self._sent: set[str] = set()
        self.side = self._runners[0].model
        # Those that CUDA graphs read, by where they lie.
        self._captured = _captured_addresses(self._runners)

    def look(self) -> None:
        """Notes what other clients have done."""
        self.asleep = self._sleep.released()
        self.whole &= not self._sleep.has_lost_weights

    def facts(self) -> Facts:
        target = self._runners[0]
        weights = (p.untyped_storage() for r in self._runners for p in r.model.parameters())
        pools = {id(r.token_to_kv_pool): r.token_to_kv_pool for r in self._runners}.values()
        return Facts(
            model=target.model_config.model_path,
            config=target.model_config.hf_config.to_dict(),
            can_sleep=self._sleep.is_possible,
            weight_bytes=sum({each.data_ptr(): each.nbytes() for each in weights}.values()),
            cache_bytes=int(sum(getattr(pool, "mem_usage", 0) for pool in pools) * 2**30),
        )

    def record(self, request: Request) -> Recording:
        if request.adapter is not None:
            raise Error("SGLang takes only merged weights from reshard; leave adapter out")
        target, *drafts = self._runners
        # Any other draft has a checkpoint of its own, whose names may be the model's.
        own = [d for d in drafts if d.model_config.model_path == target.model_config.model_path]
        recording = self._record_with_drafts(own, request) if own else None
        if len(drafts) > (len(own) if recording else 0):
            warnings.warn(
                "no sync will change SGLang's draft model, which does not load from the trainer's "
                "weights",
                stacklevel=2,
            )
        recording = recording or self._record([target], request)
        self._note_unsent(recording)
        return recording

    def check(self, audits: bool) -> None:
        if self._manager._session is not None:
            raise Error("another weight update is open in SGLang; post /end_weight_update first")
        for packing in self._packings:
            if rejection := packing.runner.weight_updater.load_rejection("reshard"):
                raise Error(f"SGLang refuses new weights: {rejection}")

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        """Weights are unpacked before they sleep, and stay so until a sync is complete."""
        self.check(audits=False)
        try:
            self._unpack()
            yield
        finally:
            if self.whole and WEIGHTS not in self.asleep:
                for packing in self._packings:
                    packing.pack_unchanged()

    def after_update(self) -> None:
        """The replay has derived what `load_weights` would, which leaves the packing."""
        for packing in self._packings:
            packing.pack_written()
        now = _captured_addresses(self._runners)
        if moved := [name for name, address in self._captured.items() if now.get(name) != address]:
            raise Error(
                f"SGLang moved {listed(moved)} as it packed the new weights, and its CUDA graphs "
                "would read the old place; choose another kernel back end, or turn graphs off",
                kind="binding",
            )
        self._sleep.has_lost_weights = False
        # After a failed update of SGLang's own, this would stop each step.
        self._runners[0].model._weights_invalid_error = None

    def wake(self, part: str) -> None:
        self._sleep.resume(part)
        self.asleep.discard(part)

    def sleep(self) -> None:
        self._unpack()
        try:
            self._sleep.release(self._unsent())
        finally:
            self.look()

    def _unsent(self) -> Iterable[torch.Tensor]:
        """What a sync does not bring back. SGLang itself saves the model's buffers."""
        target, *drafts = (runner.model for runner in self._runners)
        sent = {number for name, number in self._ids().items() if name in self._sent}
        tensors = [buffer for draft in drafts for buffer in draft.buffers()]
        for model in (target, *drafts):
            for name, parameter in model.named_parameters():
                if id(parameter) in sent:
                    continue
                # Its layer, or the one above, may have derived a tensor from it.
                path = name.split(".")
                owners = [".".join(path[:-up]) for up in (1, 2) if len(path) > up]
                values = (v for own in owners for v in vars(model.get_submodule(own)).values())
                tensors += [parameter, *(v for v in values if isinstance(v, torch.Tensor))]
        return {id(t): t for t in tensors if t.device == self.device and id(t) not in sent}.values()

    def _ids(self) -> dict[str, int]:
        """Of the parameters that are bound, by their names in the plan."""
        assert isinstance(self.side, torch.nn.Module)
        named = self.side.named_parameters(remove_duplicate=False)
        return {_C.unwrap_name(name): id(tensor) for name, tensor in named}

    def _unpack(self) -> None:
        if WEIGHTS not in self.asleep:
            for packing in self._packings:
                packing.unpack()

    def _record_with_drafts(self, drafts: list[Any], request: Request) -> Recording | None:
        """If the trainer has only some of their weights, the compiler will name those."""

        def is_excluded(name: str) -> bool:
            return name.startswith(_DRAFTS) or request.is_excluded(name)

        recording = self._record(
            [self._runners[0], *drafts], request._replace(is_excluded=is_excluded)
        )
        return None if any(name.startswith(_DRAFTS) for name in recording.unloaded) else recording

    def _record(self, runners: list[Any], request: Request) -> Recording:
        for packing in self._packings:
            if is_synced := packing.runner in runners:
                packing.check()
            packing.choose(is_synced)
        model, *drafts = (runner.model for runner in runners)
        self.side = _WithDrafts(model, drafts) if drafts else model
        self.load = functools.partial(_load, runners)
        with self.as_loaded():
            return record_live(self.side, self.load, request.forms(), request.is_excluded)

    def _note_unsent(self, recording: Recording) -> None:
        ids = self._ids()
        buffers = [buffer for buffer in recording.buffers if buffer.name in ids]
        kept = [buffer.name for buffer in buffers if buffer.kept and not buffer.use]
        has_lost_all = self._sleep.has_lost_weights
        if lost := [n for n in kept if has_lost_all or (n in self._sent and not self.whole)]:
            raise Error(
                f"SGLang has lost the values of {listed(lost)}, and no sync would bring them; give "
                "the trainer those weights, or restart it and connect before it sleeps"
            )
        unwritten, partly = (
            {ids[name] for name in names if name in ids}
            for names in (recording.unloaded, recording.partly_loaded)
        )
        for packing in self._packings:
            packing.leave_alone(unwritten, partly)
        self._sent = {buffer.name for buffer in buffers} - set(kept)


def _captured_addresses(runners: list[Any]) -> dict[str, int]:
    return {
        f"{_DRAFTS}{number - 1}.{name}" if number else name: parameter.data_ptr()
        for number, runner in enumerate(runners)
        if _has_graphs(runners[0])
        for name, parameter in runner.model.named_parameters()
    }


def _has_graphs(runner: Any) -> bool:
    graphs = (runner.decode_cuda_graph_runner, runner.prefill_cuda_graph_runner)
    return any(each not in (None, runner.eager_runner) for each in graphs)
