"""`reshard.connect`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, get_args

import torch.distributed as dist

from reshard._compile import compile
from reshard._errors import Error
from reshard._exchange import exchange
from reshard._executor import DEFAULT_TIMEOUT, Executor, timeout_seconds
from reshard._plan import Plan
from reshard._tensors import Side, Tensors, local_tensor
from reshard.engines._background import BackgroundConnection
from reshard.engines._connection import Connection
from reshard.engines._find import listed_servers, names_servers
from reshard.engines._meeting import Settings
from reshard.engines._server import InFlight
from reshard.layouts._checkpoints import checkpoints_of
from reshard.layouts._conversions import conversions_for
from reshard.layouts._layout import Layout
from reshard.layouts._layout_of import layout_of
from reshard.layouts._trace import gather_recordings, record_live
from reshard.layouts.recording._record import Recording
from reshard.layouts.recording._sites import undone_on_failure
from reshard.trainers._reading import matcher


def _keywords(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}


_FOR_COMPILE = _keywords(compile)
_FOR_LAYOUT = _keywords(layout_of)
# The recording gives the replay, and `device` is the compiler's.
_SUPPLIED = {"train", "rollout", "optimizer", "replay", "rehearse", "device"}
_FOR_EXECUTOR = _keywords(Executor) - _SUPPLIED
_FOR_SERVERS = {"api_key", "adapter", "in_flight", "store_host"}
# A connection hosts the store, has the hooks, and drops servers by name.
_NOT_FOR_SERVERS = {"load", "hooks", "store", "rank", "name", "replicas"}


def connect(model: Side, engine: Any, optimizer: Any = None, **options: Any) -> Executor:
    """Reads both layouts from the live models, compiles the plan and binds it. Collective.

    `model` is the trainer's module, or a list of virtual pipeline chunks. `engine` is the URL of a
    server or a list of them, a `vllm.LLM` or `AsyncLLM`, or this rank's part of a module that has
    `load_weights`. A rank without one of them passes None. `options` are the keywords of
    `layout_of`, `compile` and `Executor`; for servers also `api_key`, `in_flight`, `adapter` and
    `store_host`; and for a module `load`, as for `trace_layout`.
    """
    group = options.get("group")
    if isinstance(options.get("exclude"), Iterator):  # It is read several times.
        options["exclude"] = list(options["exclude"])
    kinds = exchange(lambda: _check_arguments(engine, options), "connect", group)
    if "servers" not in kinds:
        return _connect_modules(model, engine, optimizer, options)
    if "module" in kinds:
        raise Error("some ranks pass servers and others a module; connect to each kind by itself")
    settings: list[Settings] = []
    exchange(lambda: settings.append(_settings(options)), "connect", group)
    is_background = options.get("background") or options.get("delta")
    return (BackgroundConnection if is_background else Connection)(
        model, engine, optimizer, settings[0]
    )


def _chosen(options: dict[str, Any], keywords: set[str]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key in keywords and value is not None}


def _check_arguments(engine: Any, options: dict[str, Any]) -> str | None:
    """What kind of engine this rank has."""
    known = _FOR_COMPILE | _FOR_LAYOUT | _FOR_EXECUTOR | _FOR_SERVERS | {"load"}
    if unknown := sorted(options.keys() - known):
        raise Error(f"connect has no option {unknown[0]}; expected {', '.join(sorted(known))}")
    if names_servers(engine):
        listed_servers(engine)
        return "servers"
    if engine is not None and not options.get("load") and not hasattr(engine, "load_weights"):
        raise Error(
            f"engine is {engine!r:.60}; expected a server's URL, a list of those, a vllm.LLM or "
            "AsyncLLM, a module that has load_weights, or load="
        )
    return None if engine is None else "module"


def _settings(options: dict[str, Any]) -> Settings:
    if misplaced := sorted(_chosen(options, _NOT_FOR_SERVERS)):
        raise Error(f"{misplaced[0]}= goes with an engine that is a module; leave it out")
    in_flight: Any = options.get("in_flight") or "wait"
    if in_flight not in get_args(InFlight):
        raise Error(f"in_flight is {in_flight!r}; expected 'wait', 'abort' or 'keep'")
    matcher(exclude := options.get("exclude"))
    return Settings(
        layout=_chosen(options, _FOR_LAYOUT),
        compiler=_chosen(options, _FOR_COMPILE),
        executor=_chosen(options, _FOR_EXECUTOR - {"group"}),
        group=options.get("group"),
        exclude=[exclude] if isinstance(exclude, str) else list(exclude or ()),
        timeout=timeout_seconds(options.get("timeout", DEFAULT_TIMEOUT)),
        in_flight=in_flight,
        api_key=options.get("api_key"),
        adapter=options.get("adapter"),
        store_host=options.get("store_host"),
    )


def _connect_modules(model: Side, engine: Any, optimizer: Any, options: dict[str, Any]) -> Executor:
    group = options.get("group")
    if misplaced := sorted(_chosen(options, _FOR_SERVERS - {"api_key"})):
        raise Error(f"{misplaced[0]}= goes with servers, but the engine is a module; leave it out")
    facts = exchange(lambda: _facts(model, engine), "connect", group)
    config = next((config for _, config in facts if config), None)
    train = layout_of(model, **{"config": config} | _chosen(options, _FOR_LAYOUT))

    def record_own() -> Recording:
        forms = checkpoints_of(train, [*conversions_for(train), dict])
        return record_live(engine, options.get("load"), forms, matcher(options.get("exclude")))

    device = "cuda" if any(on_cuda for on_cuda, _ in facts) else "cpu"
    with undone_on_failure(engine):
        rollout = gather_recordings(engine, record_own, "connect", group)
        compiler = {"device": device} | _chosen(options, _FOR_COMPILE)
        plan = _compile_once(train, rollout, compiler, group)
        binding = _chosen(options, _FOR_EXECUTOR)
        return Executor(plan, train=model, rollout=engine, optimizer=optimizer, **binding)


def _facts(model: Side, engine: Any) -> tuple[bool, Any]:
    """Whether this rank has tensors on a GPU, and its engine's config."""
    tensors = Tensors(model if engine is None else engine).given.values()
    config = getattr(engine, "config", None)
    values = config.to_dict() if config is not None and hasattr(config, "to_dict") else None
    return any(local_tensor(tensor).is_cuda for tensor in tensors), values


def _compile_once(
    train: Layout, rollout: Layout, options: dict[str, Any], group: dist.ProcessGroup | None
) -> Plan:
    def on_first_rank() -> bytes:
        if dist.is_initialized() and dist.get_rank(group):
            return b""
        if options.get("placement") == "separate":
            if shared := set(train.ranks) & set(rollout.ranks):
                raise Error(
                    f"placement is separate, but rank {min(shared)} has both a model and an "
                    "engine; leave placement out"
                )
            if min(rollout.ranks) != max(train.ranks) + 1:  # It would renumber them.
                del options["placement"]
        return compile(None, train, rollout, **options).data

    return Plan(exchange(on_first_rank, "connect", group)[0])
