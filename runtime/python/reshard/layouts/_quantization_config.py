"""What a model's own config says of its quantisation."""

from collections.abc import Mapping
from typing import Any


def _field(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)


def quantization_config(model: Any) -> Mapping[str, Any]:
    """Empty if there is none. Each level may be a mapping or an object."""
    config = getattr(model, "config", None)
    for holder in (config, _field(config, "text_config")):
        if stated := _field(holder, "quantization_config"):
            return stated if isinstance(stated, Mapping) else getattr(stated, "__dict__", {})
    return {}


def has_powers_of_two(stated: Mapping[str, Any]) -> bool:
    """Such scales have the name, shape and type of ordinary ones."""
    return str(stated.get("scale_fmt")).lower() == "ue8m0"
