"""Refuses, before any server starts, the settings of verl that a sync would get wrong."""

from typing import Any

from reshard._errors import Error


def check_settings(rollout: Any, model: Any) -> None:
    has_lora = model.lora_rank > 0 or model.lora.get("rank", 0) > 0 or model.lora_adapter_path
    if has_lora and not model.lora.get("merge"):
        raise Error("reshard merges LoRA into the engine's weights; set model.lora.merge=True")
    refused = {
        "rollout.quantization": rollout.quantization,
        "QAT": (rollout.qat or {}).get("enable"),
        "a quantised checkpoint": getattr(model.hf_config, "quantization_config", None),
        "model.mtp.enable_rollout": model.mtp.enable and model.mtp.enable_rollout,
        "rollout.disaggregation": rollout.disaggregation.enabled,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise Error(
                f"reshard's sync for verl does not take {setting}; leave that out, or leave out "
                "model.external_lib=reshard.verl for verl's own sync"
            )
