"""A PEFT model whose factors are sent as they are, for an engine that serves LoRA."""

import re
from collections.abc import Callable
from typing import Any

import torch

from reshard._errors import Error
from reshard._native import _C
from reshard.trainers import _peft
from reshard.trainers._modules import is_a, listed, walk

_FACTOR = re.compile(r"\.lora_(embedding_)?([AB])\.[^.]+(\.weight)?$")
_PLAIN = re.compile(r"\.factor_(embedding_)?([AB])$")


def plain_name(name: str) -> str:
    """A name under which a layout takes a factor for a weight, and does not merge it."""
    return _FACTOR.sub(r".factor_\1\2", name)


def as_adapter_file(tensors: dict[str, Any]) -> dict[str, Any]:
    """From plain names to those under which PEFT saves the factors."""

    def saved(found: re.Match[str]) -> str:
        return f".lora_embedding_{found[2]}" if found[1] else f".lora_{found[2]}.weight"

    return {f"base_model.model.{_PLAIN.sub(saved, name)}": t for name, t in tensors.items()}


def has_factors(model: Any) -> bool:
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    return any(is_a(module, "peft.LoraLayer") for module in modules)


class FactorsOf(torch.nn.Module):
    """Stands for `module` wherever a trainer is taken. All else of it is left out."""

    def __init__(self, module: Any, excludes: Callable[[str], bool]) -> None:
        super().__init__()
        if not has_factors(module):
            raise Error("adapter= needs a model with PEFT's LoRA layers; leave it out")
        self.module, self._excludes = module, excludes
        self.scales = self._read_scales()

    def check(self) -> None:
        """The engine has recorded the scales, so they must not change."""
        if self._read_scales() != self.scales:
            raise Error("the adapter's modules or scales have changed; connect again", "binding")

    def _read_scales(self) -> dict[str, float]:
        trained = (name for name, p in self.module.named_parameters() if p.requires_grad)
        if others := [n for n in trained if ".lora_" not in n and not self._excludes(n)]:
            raise Error(
                f"the trainer trains {listed(map(_C.unwrap_name, others))}, which an adapter of "
                "the engine cannot hold; freeze them, name them in exclude=, or serve without LoRA"
            )
        layers = [(_C.unwrap_name(p), m) for p, m in walk(self.module) if _peft.is_layer(m)]
        adapters = _peft.Adapters(layers, self._excludes)
        if not adapters.factors:
            raise Error(f"the model has no adapter to send, since {adapters.idle}")
        return {factor.module: factor.scale for factor in adapters.factors.values()}
