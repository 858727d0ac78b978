"""vLLM's direct reload, by which kernels that repack their weights take new ones in place."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

_DIRECT = "vllm.model_executor.model_loader.reload.direct"
# vLLM's words for a setting that rules direct reload out, and what to change.
_REMEDIES = {
    "weight offloading": "leave out --cpu-offload-gb and the other offload flags",
    "torchao": "serve an FP8 or unquantised checkpoint",
    "draft_lm_head_quantization": "leave it out of --speculative-config",
    "online quantization": "leave out --quantization, and serve a checkpoint whose config says FP8",
    "humming": "choose another quantisation back end",
    "pre-processed weights": "load them with an ordinary --load-format",
}


def reloads_directly(model: torch.nn.Module) -> bool:
    """False for a release that has no direct reload."""
    return _DIRECT in sys.modules and bool(sys.modules[_DIRECT].reloads_directly(model))


def why_layerwise(model: torch.nn.Module, config: Any) -> str:
    """The setting that has forced layerwise reload, and what to change."""
    from vllm import envs

    if _DIRECT not in sys.modules:
        return "this release has no other; upgrade vLLM"
    direct = sys.modules[_DIRECT]
    if envs.VLLM_RELOAD_MODE == "layerwise":
        return "VLLM_RELOAD_MODE=layerwise forces that; unset it"
    if config.lora_config is not None and envs.VLLM_RELOAD_MODE == "auto":
        return (
            "--enable-lora forces that; leave it out, or load an adapter with --lora-modules and "
            "connect a PEFT model, whose factors then go alone"
        )
    reason = direct.direct_reload_refusal(config) or direct._module_refusal(model)
    if not reason and config.weight_transfer_config is None:
        return "it has no weight_transfer_config; give it one, or set VLLM_RELOAD_MODE=direct"
    reason = reason or "pre-processed weights"
    remedy = next((text for key, text in _REMEDIES.items() if key in reason), "turn it off")
    return f"{reason} forces that; {remedy}"


class Reload:
    """For one model that reloads directly.

    vLLM's own start erases some weights, and cannot be undone. So the tensors are only viewed as
    they were loaded while reshard records, binds or writes them, and vLLM starts afterwards.
    """

    def __init__(self, model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
        self._direct: Any = sys.modules[_DIRECT]
        self._model, self._model_config, self._device = model, model_config, device
        # What `as_loaded` has to put back: each tensor, with its data and its loader's settings.
        self._packed: list[tuple[torch.Tensor, torch.Tensor | None, dict[str, Any]]] = []

    @contextlib.contextmanager
    def as_loaded(self) -> Iterator[None]:
        direct = self._direct
        direct._check_params_kept(self._model)
        views = {id(tensor): view for tensor, view in direct._checkpoint_views(self._model)}
        try:
            for tensor in self._owned():
                view = views.get(id(tensor))
                data = None if view is None else tensor.data
                self._packed.append((tensor, data, self._swap(tensor, view, tensor._ckpt[2])))
            yield
        finally:
            while self._packed:
                self._swap(*self._packed.pop())

    def repacked(self) -> list[torch.Tensor]:
        """Inside `as_loaded`, the tensors whose kernel keeps them in another shape."""
        return [tensor for tensor, data, _ in self._packed if data is not None]

    def padded(self) -> list[torch.Tensor]:
        """The tensors whose padding has to be zeroed for each load."""
        return [tensor for tensor in self._owned() if getattr(tensor, "fill_on_reload", False)]

    def finish(self) -> None:
        """Inside `as_loaded`, once the weights are in place, padding and all."""
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        self._packed.clear()
        padded: list[Any] = self.padded()
        try:
            for tensor in padded:
                tensor.fill_on_reload = False
            start_reload(self._model)
        finally:
            for tensor in padded:
                tensor.fill_on_reload = True
        for name, _ in self._model.named_parameters(remove_duplicate=False):
            self._direct.mark_loaded(self._model, name)
        for name in getattr(self._model, "_required_params", None) or ():
            self._direct.mark_loaded(self._model, name)
        finish_reload(self._model, self._model_config, self._device)

    def _owned(self) -> list[Any]:
        tensors = self._direct.loadable_tensors(self._model)
        return [tensor for _, tensor in tensors if self._direct._owned(self._model, tensor)]

    def _swap(
        self, tensor: torch.Tensor, data: torch.Tensor | None, settings: dict[str, Any]
    ) -> dict[str, Any]:
        own = vars(tensor)
        before = {key: own.pop(key) for key in self._direct._LOADER_ATTRS if key in own}
        own.update(settings)
        if data is not None:
            tensor.data = data
        return before
