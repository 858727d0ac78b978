"""Releases and resumes one worker's memory."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components import weight_updater

from reshard._errors import Error
from reshard.engines._worker import CACHE, WEIGHTS

_TAGS = {WEIGHTS: ["weights"], CACHE: ["kv_cache", "cuda_graph"]}


class Sleep:
    def __init__(self, manager: Any, settings: Any) -> None:
        self._manager = manager
        self.is_possible = bool(settings.enable_memory_saver)
        self._has_backup = bool(settings.enable_weights_cpu_backup)
        # Tensors that no sync brings, with their values, while the weights are released.
        self._saved: list[tuple[torch.Tensor, torch.Tensor]] | None = None
        # Whether another client has released the weights, and no sync has come since.
        self.has_lost_weights = False

    def released(self) -> set[str]:
        """Other clients may release and resume memory too."""
        tags = self._manager.offload_tags if self.is_possible else set()
        parts = {part for part, own in _TAGS.items() if tags.intersection(own)}
        if WEIGHTS not in parts:
            self._put_back()
        elif self._saved is None and not self._has_backup:
            self.has_lost_weights = True
        return parts

    def release(self, unsent: Iterable[torch.Tensor]) -> None:
        if WEIGHTS not in self.released() and not self._has_backup:
            self._saved = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in unsent]
        with _alone():
            request = io_struct.ReleaseMemoryOccupationReqInput()
            reply = self._manager.release_memory_occupation(request)
        if not reply.success:
            raise Error(f"SGLang cannot sleep: {reply.message}", "memory")

    def resume(self, part: str) -> None:
        with _alone():
            request = io_struct.ResumeMemoryOccupationReqInput(tags=_TAGS[part])
            self._manager.resume_memory_occupation(request)
        if part == WEIGHTS:
            self._put_back()

    def _put_back(self) -> None:
        saved, self._saved = self._saved or [], None
        with torch.inference_mode():
            for tensor, values in saved:
                tensor.copy_(values)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """Without SGLang's barriers, in which a worker would wait for another whose sync has failed."""
    barrier = weight_updater.control_request_barrier
    gather = weight_updater.control_request_all_gather_object
    weight_updater.control_request_barrier = lambda: None
    weight_updater.control_request_all_gather_object = lambda own: [own]
    try:
        yield
    finally:
        weight_updater.control_request_barrier = barrier
        weight_updater.control_request_all_gather_object = gather
