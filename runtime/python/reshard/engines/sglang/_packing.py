"""Undoes and repeats what SGLang does to one model's weights for its kernels."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_loader.loader import DefaultModelLoader

from reshard._errors import Error
from reshard.trainers._modules import listed


class Packing:
    """SGLang would pack a packed weight again, so only what was unpacked or written is packed."""

    def __init__(self, runner: Any) -> None:
        self.runner = runner
        self._names = {
            layer: name
            for name, layer in runner.model.named_modules()
            # An adapter's wrapper shows the method of the layer inside it.
            if getattr(layer, "quant_method", None) is not None and not hasattr(layer, "base_layer")
        }
        # The layers that are in the plan, those that a sync writes, and those that are unpacked.
        self._bound: list[torch.nn.Module] = []
        self._written: list[torch.nn.Module] = []
        self._unpacked: list[torch.nn.Module] = []

    def check(self) -> None:
        """Refuses the kinds of weight that SGLang cannot unpack, or only by losing their values."""
        for layer in self._names:
            for name, weight in self._matrices(layer).items():
                if not weight.is_floating_point():
                    raise Error(
                        f"SGLang keeps {name} as {weight.dtype}, and integer and 4-bit weights "
                        "cannot be synced; serve a checkpoint in bfloat16 or FP8"
                    )
                is_remade = not hasattr(weight, "weight_loader") or weight.stride(-1) != 1
                if weight.element_size() == 1 and is_remade:
                    raise Error(
                        f"SGLang has made {name} anew for an FP8 kernel, and cannot load it again; "
                        "serve a checkpoint in bfloat16, or in FP8 by blocks"
                    )

    def choose(self, is_synced: bool) -> None:
        self._bound = list(self._names) if is_synced else []

    def leave_alone(self, unwritten: set[int], partly_written: set[int]) -> None:
        """Takes the ids of the parameters that no sync writes, and of those with such a part."""
        self._written = []
        for layer in self._bound:
            matrices = self._matrices(layer)
            stale = [
                n for n, m in matrices.items() if id(m) in unwritten or id(m) in partly_written
            ]
            if not stale:
                self._written.append(layer)
            elif not all(id(matrix) in unwritten for matrix in matrices.values()):
                raise Error(
                    f"no sync would write all of {listed(stale)}, but SGLang packs that layer as a "
                    "whole; give the trainer all of its weights, or exclude all"
                )

    def unpack(self) -> None:
        before = [_forms(layer) for layer in self._bound]
        self._apply(DefaultModelLoader.restore_weights_before_loading, self._bound)
        for layer, forms in zip(self._bound, before, strict=True):
            if forms != _forms(layer) and layer not in self._unpacked:
                self._unpacked.append(layer)

    def pack_unchanged(self) -> None:
        """Ends an `unpack` after which nothing was written."""
        layers, self._unpacked = self._unpacked, []
        self._apply(DefaultModelLoader.postprocess_weights, layers)

    def pack_written(self) -> None:
        self._unpacked = list(dict.fromkeys(self._written + self._unpacked))
        self.pack_unchanged()

    def _apply(self, step: Callable[..., None], layers: list[torch.nn.Module]) -> None:
        if layers:
            is_all = len(layers) == len(self._names)
            part = self.runner.model if is_all else torch.nn.ModuleList(layers)
            with self.runner.weight_update_scope():
                step(part, torch.device(self.runner.device))

    def _matrices(self, layer: torch.nn.Module) -> dict[str, torch.Tensor]:
        parameters = layer.named_parameters(self._names[layer], recurse=False)
        return {
            name: tensor
            for name, tensor in parameters
            if tensor.dim() > 1 and "scale" not in name.rpartition(".")[2]
        }


def _forms(layer: torch.nn.Module) -> list[tuple[Any, ...]]:
    return [(p.shape, p.dtype, p.data_ptr()) for p in layer.parameters(recurse=False)]
