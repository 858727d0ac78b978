"""One worker of vLLM, as the core sees it."""

import contextlib
import warnings
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from reshard._errors import Error
from reshard._native import _C
from reshard.engines._receiver import Receiver
from reshard.engines._worker import CACHE, WEIGHTS, Facts, Request, Worker
from reshard.engines.vllm._lora import Adapter, Adapters
from reshard.engines.vllm._reload import Reload, reloads_directly, why_layerwise
from reshard.engines.vllm._sleep import Sleep
from reshard.layouts._trace import record_live
from reshard.layouts._walks import Region
from reshard.layouts.recording._evaluate import view_of
from reshard.layouts.recording._record import Recording
from reshard.trainers._modules import listed


def receiver_of(
    worker: Any, asleep: Iterable[str] = (), needs_direct_reload: bool = False
) -> Receiver:
    """The one receiver of a worker of vLLM's. `asleep` is what slept before there was one."""
    if "_reshard" not in vars(worker):
        worker._reshard = Receiver(VllmWorker(worker, needs_direct_reload))
        worker._reshard.worker.asleep = {WEIGHTS, CACHE}.intersection(asleep)
    receiver: Receiver = worker._reshard
    return receiver


class _WithDraft(torch.nn.Module):
    """A model and its multi-token-prediction layers, which load from one checkpoint."""

    def __init__(self, model: Any, draft: Any) -> None:
        super().__init__()
        # Names pass over `module.`, so the model's stay as they are.
        self.module, self.draft = model, draft
        self.config = getattr(model, "config", None)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str] | None:
        given = list(weights)
        own, drafted = self.module.load_weights(iter(given)), self.draft.load_weights(iter(given))
        return None if None in (own, drafted) else {*own, *(f"draft.{name}" for name in drafted)}


class VllmWorker(Worker):
    """Without direct reload, it writes weights as they lie, and has vLLM process them again."""

    def __init__(self, worker: Any, needs_direct_reload: bool = False) -> None:
        parallel = worker.vllm_config.parallel_config
        count = parallel.world_size
        index = parallel.data_parallel_index * count + worker.rank
        if parallel.distributed_executor_backend == "external_launcher":
            index, count = 0, 1
        super().__init__(index, count, worker.device)
        self.vllm, self._needs_direct_reload = worker, needs_direct_reload
        self._sleep, self._adapters = Sleep(self, worker), Adapters(worker)
        self._adapter: Adapter | None = None
        # Each model that a sync writes, with its config and its reload, if that is direct.
        self._models: list[tuple[Any, Any, Reload | None]] = []
        # The parameters that no sync writes, until one has shown that processing leaves them alone.
        self._unsent: dict[str, torch.Tensor] = {}
        self._spoilt: list[str] = []
        self._padding: list[tuple[torch.Tensor, list[Region]]] = []

    def facts(self) -> Facts:
        config = self.vllm.model_config
        caches = getattr(self.vllm.model_runner, "kv_caches", ())
        return Facts(
            model=config.model,
            config=config.hf_config.to_dict(),
            can_sleep=config.enable_sleep_mode,
            weight_bytes=_storage_bytes(self.vllm.get_model().parameters()),
            cache_bytes=_storage_bytes(caches),
            adapters=list(self._adapters.by_name()),
        )

    def record(self, request: Request) -> Recording:
        if self.vllm.vllm_config.parallel_config.enable_eplb:
            raise Error(
                "vLLM moves its experts as it balances load; start it without --enable-eplb"
            )
        if request.adapter is not None:
            return self._record_adapter(request.adapter, request)
        model = self.vllm.get_model()
        is_needed = self._needs_direct_reload or self.vllm.model_config.quantization
        if is_needed and not reloads_directly(model):
            why = why_layerwise(model, self.vllm.vllm_config)
            raise Error(f"vLLM reloads layer by layer, which leaves no memory to write: {why}")
        recording = None
        if (draft := self._draft_of_checkpoint()) is not None:
            recording = self._record_with_draft(draft, request)
        return recording or self._record(None, request)

    def choose(self, draft: Any = None) -> None:
        """Makes the model, with or without its draft, what is synced."""
        model, config = self.vllm.get_model(), self.vllm.vllm_config
        models = [(model, config.model_config)]
        if draft is not None:
            models.append((draft, config.speculative_config.draft_model_config))
        self._models = [
            (each, own, Reload(each, own, self.device) if reloads_directly(each) else None)
            for each, own in models
        ]
        self.side = model if draft is None else _WithDraft(model, draft)
        self.load, self._adapter = self.side.load_weights, None
        self._unsent, self._padding = {}, []
        self._sleep.preserve([] if draft is not None else ["draft.*"])

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        from vllm.config import set_current_vllm_config

        with contextlib.ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(self.vllm.vllm_config))
            for reload in self._reloads():
                stack.enter_context(reload.as_loaded())
            yield

    def check(self, audits: bool) -> None:
        if self._spoilt:
            raise self._spoilt_error()
        if self._adapter is not None:
            self._adapter.check()
        with self.as_loaded():
            if audits and any(reload.repacked() for reload in self._reloads()):
                raise Error(
                    "vLLM's kernels have repacked weights, which an audit cannot compare with the "
                    "trainer's; use run(verify=True), or audit with another kernel back end"
                )

    def after_update(self) -> None:
        if self._adapter is not None:
            return
        with torch.inference_mode():  # A kernel's packing may have left weights there.
            for tensor, regions in self._padding:
                for region in regions:
                    view_of(tensor.detach(), region).zero_()
        before = {name: _checksum(tensor) for name, tensor in self._unsent.items()}
        for model, config, reload in self._models:
            self._process(model, config, reload)
        self._spoilt = [n for n, tensor in self._unsent.items() if _checksum(tensor) != before[n]]
        if self._spoilt:
            raise self._spoilt_error()
        self._unsent = {}
        # Drafts may derive weights from the model's.
        getattr(self.vllm.model_runner, "on_target_weights_replaced", lambda: None)()

    def wake(self, part: str) -> None:
        self.vllm.wake_up(tags=[part])

    def sleep(self) -> None:
        self._sleep.sleep(discards=not self.whole and self._adapter is None)

    def _reloads(self) -> list[Reload]:
        return [reload for _, _, reload in self._models if reload is not None]

    def _process(self, model: Any, config: Any, reload: Reload | None) -> None:
        """Repeats what vLLM does after it loads a checkpoint, such as packing for a kernel."""
        from vllm.model_executor.model_loader.utils import process_weights_after_loading

        before = _addresses(model)
        with torch.no_grad():
            if reload is not None:
                with self._room_to_pack(model):
                    reload.finish()
            else:
                process_weights_after_loading(model, config, self.device)
        moved = sorted({name for name, _ in before.items() ^ _addresses(model).items()})
        if moved and not self.vllm.model_config.enforce_eager:
            raise Error(
                f"vLLM moved {moved[0]} as it processed the new weights, and its CUDA graphs "
                "would read the old place; choose another kernel back end, or enforce_eager=True",
                kind="binding",
            )

    def _room_to_pack(self, model: Any) -> contextlib.AbstractContextManager[Any]:
        """A cache that has grown to fill the GPU gives some back, as for vLLM's own reloads."""
        cache = getattr(self.vllm.model_runner, "extensible_kv_cache", None)
        if cache is None or CACHE in self.asleep:
            return contextlib.nullcontext()
        from vllm.v1.worker.gpu_worker import kv_cache_lent_for_weight_update as lend

        return lend(cache, model, reclaimable=self.vllm._kv_cache_reclaimable, fail_if_short=False)

    def _draft_of_checkpoint(self) -> Any:
        """Any other draft has a checkpoint of its own, whose names may be the model's."""
        speculative = self.vllm.vllm_config.speculative_config
        if speculative is None or speculative.method != "mtp":
            return None
        is_own = speculative.draft_model_config.model == self.vllm.model_config.model
        return getattr(self.vllm, "get_draft_model", lambda: None)() if is_own else None

    def _record_with_draft(self, draft: Any, request: Request) -> Recording | None:
        """If the trainer has the draft's weights after all, the compiler will name them."""
        try:
            return self._record(draft, request)
        except Error as error:
            warnings.warn(
                f"no sync will change the draft model, which does not load from the trainer's "
                f"weights ({error!s:.200})",
                stacklevel=2,
            )
        return None

    def _record(self, draft: Any, request: Request) -> Recording:
        self.choose(draft)
        assert isinstance(self.side, torch.nn.Module)
        tensors = {_C.unwrap_name(name): t for name, t in self.side.named_parameters()}
        with self.as_loaded():
            repacked = {id(t) for reload in self._reloads() for t in reload.repacked()}
            zeroed = {id(t) for reload in self._reloads() for t in reload.padded()}
            padded = {name for name, tensor in tensors.items() if id(tensor) in zeroed}
            forms = request.forms()
            recording = record_live(self.side, self.load, forms, request.is_excluded, padded)
        self._unsent = {name: tensors[name] for name in recording.unloaded if name in tensors}
        if names := [name for name, tensor in self._unsent.items() if id(tensor) in repacked]:
            raise _repacked(names, "")
        self._sleep.preserve_unsent(list(self._unsent))
        self._padding = [(tensors[n], gaps) for n, gaps in recording.gaps.items() if n in padded]
        return recording

    def _record_adapter(self, name: str, request: Request) -> Recording:
        if self._sleep.has_discarded or self.vllm.vllm_config.load_config.load_format == "dummy":
            raise Error(
                "the factors go alone, but vLLM lacks the weights under them; start it from the "
                "checkpoint, and let it sleep only at level 1"
            )
        self._adapter = self._adapters.pinned(name, request.scales)
        self.side, self.load = self._adapter.slots, self._adapter.load
        self._models, self._unsent = [], {}
        self._sleep.preserve(["*"])
        return super().record(request)

    def _spoilt_error(self) -> Error:
        return _repacked(self._spoilt, "restart the server, and ")


def _repacked(names: list[str], first: str) -> Error:
    return Error(
        f"vLLM repacks {listed(names)} after every load, so each sync must bring them anew; "
        f"{first}give the trainer those weights",
        kind="binding",
    )


def _storage_bytes(tensors: Iterable[Any]) -> int:
    flat = [t for each in tensors for t in (each if isinstance(each, list | tuple) else [each])]
    storages = (t.untyped_storage() for t in flat if isinstance(t, torch.Tensor))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _addresses(model: torch.nn.Module) -> dict[str, int]:
    return {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def _checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
