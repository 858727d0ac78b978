"""What the layers of PEFT and Megatron-Bridge add to a model, and which of it the forward uses."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.nn import Identity

from reshard._errors import Error
from reshard.layouts._families import Whole
from reshard.trainers._modules import is_a, listed

_PLAIN_LAYERS = ("peft.Linear", "peft.Embedding", "peft.LoraParallelLinear")


class Factor(NamedTuple):
    """One of the two tensors of the adapter that is merged into `module`'s weight."""

    module: str
    # lora_a for [rank, columns], lora_b for [rows, rank].
    role: str
    rank: int
    scale: float
    # The weight is [in, out], so the factors are kept transposed, and under each other's names.
    transposed: bool

    def whole(self, base: Whole, shape: tuple[int, ...]) -> Whole:
        name = f"{base.name.removesuffix('.weight')}.lora_{self.role[-1].upper()}.weight"
        return Whole(name, shape, role=self.role, base=base.source[:2], scale=self.scale)


def _is_bridged(module: Any) -> bool:
    return "to_wrap" in module._modules and "adapter" in module._modules


def _state(layer: Any) -> Any:
    if _is_bridged(layer):
        return getattr(layer, "_adapter_enabled", True), getattr(layer.adapter, "alpha", None)
    scaling = getattr(layer, "scaling", None)
    return (
        layer._disable_adapters,
        *layer.active_adapters,
        tuple(layer.merged_adapters),
        *(scaling.values() if isinstance(scaling, dict) else ()),
    )


def is_layer(module: Any) -> bool:
    is_peft = is_a(module, "peft.BaseTunerLayer") or is_a(module, "peft.ModulesToSaveWrapper")
    return is_peft or _is_bridged(module)


class Adapters:
    """The PEFT layers of one chunk, by the prefixes of their names without wrappers."""

    def __init__(self, layers: list[tuple[str, Any]], excludes: Callable[[str], bool]) -> None:
        self.factors: dict[str, Factor] = {}
        # Why the forward leaves out an adapter, as the rest of a sentence.
        self.idle: str | None = None
        self._layers = [layer for _, layer in layers]
        self._states = list(map(_state, self._layers))
        # What replaces each prefix. None drops the tensors under it.
        self._prefixes: dict[str, str | None] = {}
        faults: dict[str, list[str]] = {}
        for prefix, layer in layers:
            if is_a(layer, "peft.ModulesToSaveWrapper"):
                self._add_copies(prefix, layer)
                continue
            add = self._add_bridged if _is_bridged(layer) else self._add_tuner
            if (fault := add(prefix, layer)) and not excludes(f"{prefix}weight"):
                faults.setdefault(fault, []).append(prefix[:-1])
        if faults:
            raise Error(
                "\n  ".join(
                    f"cannot merge the adapter of {listed(n)}: {f}" for f, n in faults.items()
                )
            )

    def is_current(self) -> bool:
        return list(map(_state, self._layers)) == self._states

    def resolve(self, name: str) -> str | None:
        """A tensor's name in the plain model, or None if the forward does not use it."""
        if not self._prefixes or name in self.factors:
            return name
        end = len(name)
        while (end := name.rfind(".", 0, end)) > 0:
            if (prefix := name[: end + 1]) in self._prefixes:
                plain = self._prefixes[prefix]
                return None if plain is None else plain + name[end + 1 :]
        return name

    def _add_copies(self, prefix: str, wrapper: Any) -> None:
        active = [] if wrapper.disable_adapters else wrapper.active_adapters
        used = "original_module."
        if active and all(adapter in wrapper.modules_to_save for adapter in active):
            used = f"modules_to_save.{active[0]}."
        self._prefixes |= dict.fromkeys([f"{prefix}original_module.", f"{prefix}modules_to_save."])
        self._prefixes[prefix + used] = prefix

    # These two return why a layer cannot be sent as its forward computes it, if it cannot.

    def _add_bridged(self, prefix: str, layer: Any) -> str | None:
        self._prefixes[f"{prefix}adapter."] = None
        if not getattr(layer, "_adapter_enabled", True):
            self.idle = "they are disabled; enable them"
            return None
        adapter = layer.adapter
        roles = {"linear_in.weight": "lora_a", "linear_out.weight": "lora_b"}
        is_linear = isinstance(getattr(adapter, "activation", None), Identity | None)
        if dict(adapter.named_parameters()).keys() != roles.keys() or not is_linear:
            return (
                f"this {type(adapter).__name__} is no plain LoRA; merge it into the weights first"
            )
        for leaf, role in roles.items():
            self.factors[f"{prefix}adapter.{leaf}"] = Factor(
                prefix[:-1], role, adapter.dim, adapter.alpha / adapter.dim, False
            )
        return None

    def _add_tuner(self, prefix: str, layer: Any) -> str | None:
        parts = (*layer.adapter_layer_names, *layer.other_param_names, "lora_magnitude_vector")
        self._prefixes |= dict.fromkeys(f"{prefix}{part}." for part in parts)
        if prefix.endswith(".token_adapter."):  # It stands in for the embedding that holds it.
            self._prefixes[prefix] = prefix.removesuffix("token_adapter.")
        if layer.disable_adapters and layer.merged:
            return "it is disabled but still merged; call unmerge_adapter()"
        if layer.merged:
            self.idle = "they are merged into the weights; call unmerge_adapter()"
            return None
        if layer.disable_adapters:
            self.idle = "they are disabled; enable them"
            return None
        present = {name for part in layer.adapter_layer_names for name in getattr(layer, part, ())}
        active = [adapter for adapter in layer.active_adapters if adapter in present]
        if not active:
            self.idle = f"the active one is {' and '.join(layer.active_adapters) or 'none'}; "
            self.idle += "call set_adapter()"
            return None
        if kind := _other_kind(layer, active):
            return f"{kind}, not one plain LoRA; call merge_adapter() first, and before each run"
        adapter, is_table = active[0], is_a(layer, "peft.Embedding")
        transposed = is_table or bool(layer.fan_in_fan_out)
        for letter, role in zip("AB", "ba" if transposed else "ab", strict=True):
            leaf = f"lora_embedding_{letter}.{adapter}"
            leaf = leaf if is_table else f"lora_{letter}.{adapter}.weight"
            self.factors[prefix + leaf] = Factor(
                prefix[:-1],
                f"lora_{role}",
                layer.r[adapter],
                float(layer.scaling[adapter]),
                transposed,
            )
        return None


def _other_kind(layer: Any, active: list[str]) -> str | None:
    if not is_a(layer, "peft.LoraLayer") or not any(is_a(layer, name) for name in _PLAIN_LAYERS):
        return f"it is a {type(layer).__module__}.{type(layer).__name__}"
    if len(active) > 1:
        return f"it is the sum of {' and '.join(active)}"
    if getattr(layer, "use_dora", {}).get(active[0]):
        return "it is DoRA, with a lora_magnitude_vector"
    if variant := getattr(layer, "lora_variant", {}).get(active[0]):
        return f"it is a {type(variant).__name__}"
    if getattr(layer, "lora_bias", {}).get(active[0]):
        return "it has a lora_bias"
    return None
