"""`reshard.compile`."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from reshard import _compiler
from reshard._errors import Error
from reshard._plan import Plan
from reshard.layouts._layout import Layout
from reshard.trainers._fit import MEGATRON, MODEL_TYPES, fit


class SavableLayout(Protocol):
    def save(self, path: str | os.PathLike[str]) -> None: ...


def locate_config(model: str) -> str:
    """Returns `model` if it is a path; for a hub id, fetches its config.json."""
    is_hub_id = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model)
    if os.path.exists(model) or not is_hub_id or model.endswith((".json", ".mlir", ".rplan")):
        return model
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(model, "config.json")
    except Exception as error:  # The hub client's failures have no common base.
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise Error(
            f"{model} is not a file or folder, and the hub gave no config.json for it: {reason}"
        ) from error


def _write_json(path: Path, value: Mapping[str, Any]) -> str:
    path.write_text(json.dumps(dict(value), default=str))
    return str(path)


def config_values(model: Any) -> dict[str, Any]:
    """The config in any of the forms that `compile` takes, as a dict. Empty for None."""
    if model is None:
        return {}
    if isinstance(model, str | os.PathLike):
        path = Path(locate_config(os.fspath(model)))
        path = path / "config.json" if path.is_dir() else path
        try:
            model = json.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise Error(f"cannot read {path} as a config: {error}") from error
    config = getattr(model, "config", model)
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise Error(
            "model must be a config.json, its folder, a hub id, a dict or a transformers config, "
            f"not {type(model).__name__}"
        )
    return dict(config)


def _model_argument(model: Any, folder: Path) -> list[str]:
    if model is None:
        return []
    if isinstance(model, str | os.PathLike):
        return [os.path.abspath(locate_config(os.fspath(model)))]
    return [_write_json(folder / "config.json", config_values(model))]


def _fitted(layout: Any, model: Any) -> Any:
    """Megatron's modules do not say all that the config does."""
    if isinstance(layout, Layout) and layout._document["label"].startswith(MEGATRON):
        return Layout(fit(layout._document, config_values(model)))
    return layout


def _in_terms_of(rollout: Any, train: Any, model: Any) -> Any:
    """An engine that was traced on a checkpoint has other tensors than a model in memory."""
    if not isinstance(train, Layout) or not isinstance(rollout, Layout):
        return train
    # Equal names and shapes do not rule out a conversion, such as that of a square matrix.
    converts = "transformers" in train._document
    may_differ = converts and rollout._document.get("as_saved")
    if not may_differ and rollout.shapes().items() <= train.shapes().items():
        return train
    config = config_values(model)
    if config.get("model_type") in MODEL_TYPES or not (config or converts):
        return train
    from reshard.layouts._as_saved import as_saved  # They need torch.
    from reshard.layouts._conversions import conversions_for

    return as_saved(train, rollout, conversions_for(train, config))


def _without_paths(message: str, folder: Path) -> str:
    """The files stood for arguments, and are gone."""
    path = re.escape(str(folder))
    message = re.sub(rf" 'file:{path}/[^']*'", "", message)
    return re.sub(rf"(file:)?{path}/([\w-]+)\.json", r"the given \2", message)


def _option_value(name: str, value: Any, folder: Path) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        return _write_json(folder / f"{name}.json", value)
    if isinstance(value, list | tuple | set | frozenset):
        return ",".join(sorted(map(str, value))) or "none"
    if hasattr(value, "save"):
        value.save(folder / f"{name}.json")
        return f"file:{folder / name}.json"
    return str(value)


def compile(
    model: Any = None,
    train: str | SavableLayout | None = None,
    rollout: str | SavableLayout | None = None,
    *,
    placement: str | None = None,
    staging: int | str | None = None,
    cluster: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    offload: str | Sequence[str] | None = None,
    rollout_memory: str | None = None,
    kv_cache: int | str | None = None,
    reserve: int | str | None = None,
    device_memory: int | str | None = None,
    host_memory: int | str | None = None,
    train_state: str | Sequence[str] | None = None,
    strategy: str | None = None,
    disable: str | Sequence[str] | None = None,
    device: str | None = None,
    replicas: str | Sequence[int] | None = None,
    background: bool | None = None,
    delta: bool | None = None,
) -> Plan:
    """Compiles and checks the switch of `model` from the `train` layout to the `rollout` one.

    `model` is a config.json, its folder, a hub id, a dict, a transformers config or an .mlir
    file. The keywords are the flags of `reshard compile`; sizes are bytes or text like "256MiB".
    """
    rollout = _fitted(rollout, model)
    options = {
        "train": _in_terms_of(rollout, _fitted(train, model), model),
        "rollout": rollout,
        "placement": placement,
        "staging": staging,
        "cluster": cluster,
        "offload": offload,
        "rollout-memory": rollout_memory,
        "kv-cache": kv_cache,
        "reserve": reserve,
        "device-memory": device_memory,
        "host-memory": host_memory,
        "train-state": train_state,
        "strategy": strategy,
        "disable": disable,
        "device": device,
        "replicas": replicas,
        "background": background,
        "delta": delta,
    }
    with tempfile.TemporaryDirectory(prefix="reshard-") as name:
        folder = Path(name)
        flags = [
            f"--{flag}={_option_value(flag, value, folder)}"
            for flag, value in options.items()
            if value is not None
        ]
        arguments = [*_model_argument(model, folder), *flags]
        try:
            return Plan(_compiler.call("compile", *arguments, "-o", "-"))
        except Error as error:
            raise Error(_without_paths(str(error), folder)) from error.__cause__
