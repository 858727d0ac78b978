"""The adapter for vLLM. Every vLLM process imports this file, so it imports nothing."""

TESTED = "0.35.0"
BACKEND = "reshard"


def register() -> None:
    """Names the back end to vLLM, which loads it only if it is asked for."""
    try:
        from vllm.distributed.weight_transfer import factory
    except ImportError:  # An older release, which cannot be asked for it either.
        return
    for name, half in (("Engine", "WorkerHalf"), ("Trainer", "TrainerHalf")):
        registry = getattr(factory, f"WeightTransfer{name}Factory", None)
        if registry is not None and BACKEND not in registry._registry:
            registry.register_engine(BACKEND, f"{__name__}._backend", half)
