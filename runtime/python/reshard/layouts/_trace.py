"""Learns an engine's layout by recording its own loader."""

import functools
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping

import torch.distributed as dist

from reshard._errors import Error
from reshard._tensors import Side, Tensors
from reshard.layouts._checkpoints import Checkpoint, checkpoints_of
from reshard.layouts._conversions import conversions_for
from reshard.layouts._families import Found, fold, gather_layout
from reshard.layouts._layout import Conversion, Layout
from reshard.layouts._walks import MOST_PARTS
from reshard.layouts.recording._record import Recording, record
from reshard.layouts.recording._replay import attach
from reshard.layouts.recording._sites import undone_on_failure
from reshard.layouts.recording._values import Value
from reshard.layouts.recording._watch import Loader
from reshard.trainers._modules import listed

# A move that needs more pieces than this is quicker to replay.
_MOST_PIECES = 256


def trace_layout(
    engine_model: Side,
    checkpoint: Checkpoint,
    *,
    load: Loader | None = None,
    group: dist.ProcessGroup | None = None,
) -> Layout:
    """The layout that an engine's `load_weights` produces. Every rank of `group` calls it.

    `checkpoint` gives the names, shapes and types to feed: a folder of safetensors files, a
    mapping to tensors or shapes, or the trainer's Layout. `load` stands in for
    `engine_model.load_weights`. A rank without an engine passes None. The engine's weights are
    left as they were.
    """

    def record_own() -> Recording:
        saved = conversions_for(checkpoint) if isinstance(checkpoint, Layout) else []
        # A caller's own function may well do the conversion itself.
        conversions: list[Conversion] = [dict, *saved] if load else [*saved, dict]
        # A saved layout cannot replay, so moves stay pieces however many that takes.
        forms = checkpoints_of(checkpoint, conversions)
        return record_best(engine_model, load, forms, MOST_PARTS, _refuse)

    with undone_on_failure(engine_model):
        layout = gather_recordings(engine_model, record_own, "trace_layout", group)
    if isinstance(checkpoint, str | os.PathLike):
        layout._document["as_saved"] = True
    return layout


def gather_recordings(
    engine: Side, record_own: Callable[[], Recording], label: str, group: dist.ProcessGroup | None
) -> Layout:
    """The layout of all ranks' engines. If any needs a replay, each engine keeps its own."""
    replay = None

    def find() -> Found:
        nonlocal replay
        if engine is None:
            return Found([])
        recording = record_own()
        replay = recording.replay
        return recording.found()

    layout = gather_layout(find, label, group)
    attach(replay if "replay" in layout._document else None, Tensors(engine).given.values())
    return layout


def record_live(
    engine: Side,
    load: Loader | None,
    forms: Iterable[Mapping[str, Value]],
    is_excluded: Callable[[str], bool],
    padded: Collection[str] = (),
) -> Recording:
    """Records an engine that will be bound in this process, and so can replay.

    What the loader leaves of the `padded` tensors is known to be padding.
    """
    check = functools.partial(_check_unloaded, is_excluded=is_excluded)
    return record_best(engine, load, forms, _MOST_PIECES, check, padded)


def record_best(
    engine: Side,
    load: Loader | None,
    forms: Iterable[Mapping[str, Value]],
    most_pieces: int,
    on_unloaded: Callable[[Recording], None],
    padded: Collection[str] = (),
) -> Recording:
    """Records the first form of the checkpoint that fills the engine, or else the best."""
    load = load or getattr(engine, "load_weights", None)
    if not callable(load):
        raise Error(
            f"{type(engine).__name__} has no load_weights; pass load=, a function that takes "
            "(name, tensor) pairs"
        )
    best, failures = None, []
    for values in forms:
        try:
            recording = record(engine, load, values, most_pieces)
        except Error as error:
            failures += [error] if best is None else []  # A likelier form says more.
            continue
        if best is None or len(recording.unloaded) < len(best.unloaded):
            best = recording
        if not best.unloaded:
            break
    if best is None:
        raise failures[0]
    if best.unloaded:
        try:
            on_unloaded(best)
        except Error as error:
            is_nearly_right = 2 * len(best.unloaded) < len(best.buffers)
            raise error if is_nearly_right or not failures else failures[0] from None
    if partly_loaded := [name for name in best.partly_loaded if name not in padded]:
        warnings.warn(
            f"no sync will change a part of {listed(partly_loaded)}, since the loader puts "
            "nothing there; unless that part is padding, the trainer lacks a tensor",
            stacklevel=9,
        )
    return best


def _refuse(recording: Recording) -> None:
    raise Error(
        f"the loader wrote nothing in place to {listed(recording.unloaded)}; expected a "
        "checkpoint that has every weight"
    )


def _check_unloaded(recording: Recording, is_excluded: Callable[[str], bool]) -> None:
    """Refuses parameters that the trainer seems to lack by mistake, and warns of the others."""
    names = [name for name in recording.unloaded if not is_excluded(name)]
    layers = defaultdict(set)
    for buffer in recording.buffers:
        family, layer, _ = fold(buffer.name)
        if "{layer}" in family:
            layers[family.partition("{layer}")[0], layer].add(buffer.name)
    lacks_layer = any(members.issubset(names) for members in layers.values())
    if names and (recording.reports or lacks_layer):
        raise Error(
            f"the trainer has nothing that the engine loads into {listed(names)}; pass the "
            "whole model, or name them in exclude= to keep the engine's own values"
        )
    if names:
        warnings.warn(
            f"no sync will change {listed(names)}, since the trainer has nothing that the "
            "engine loads into them; name them in exclude= if that is meant",
            stacklevel=7,
        )
