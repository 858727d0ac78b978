"""The ways of starting SGLang that reshard refuses."""

from typing import Any

from reshard._errors import Error

_ELSEWHERE = "keeps weights outside its model"
_MOVES = "moves its experts between workers"
_CACHES = "shares a cache that a sync cannot empty"
# Each setting, with the highest value that leaves it off, and what it does.
_REFUSED = {
    "pp_size": (1, "gives a command to one pipeline stage after another, but a sync needs all"),
    "enable_dp_attention_local_control_broadcast": (0, "gives a command to its workers apart"),
    "enable_eplb": (0, _MOVES),
    "elastic_ep_backend": (0, _MOVES),
    "cpu_offload_gb": (0, _ELSEWHERE),
    "offload_group_size": (0, _ELSEWHERE),
    "enable_paged_experts": (0, _ELSEWHERE),
    "kt_weight_path": (0, _ELSEWHERE),
    "dwdp_size": (1, _ELSEWHERE),
    "dense_dwdp_size": (1, _ELSEWHERE),
    "shared_experts_dwdp_size": (1, _ELSEWHERE),
    "hicache_storage_backend": (0, _CACHES),
    "enable_lmcache": (0, _CACHES),
    "enable_flexkv": (0, _CACHES),
    "enable_unified_cache_external_linker": (0, _CACHES),
}


def check_settings(settings: Any) -> None:
    for name, (off, effect) in _REFUSED.items():
        value = getattr(settings, name, None)
        if value and (isinstance(value, str) or value > off):
            raise Error(f"with --{name.replace('_', '-')}, SGLang {effect}; start it without that")
