"""Checkpoints and recordings as JSON, so that no process unpickles what another host sends."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from reshard._errors import Error
from reshard.layouts._families import Buffer, Encoding, Found, Piece, Source, Whole
from reshard.layouts._walks import Region
from reshard.layouts.recording._evaluate import moved_parts
from reshard.layouts.recording._values import Filled, Given, RecordedStorage, Value, is_one_cast


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise Error(f"the trainer has tensors of {name}, which this engine's torch lacks")
    return dtype


def encode_checkpoints(forms: Iterable[Mapping[str, Value]]) -> list[Any]:
    """Each tensor as moves from the trainer's. One that is computed would need code."""
    return list(map(_encode_checkpoint, forms))


def _encode_checkpoint(form: Mapping[str, Value]) -> Any:
    origins: dict[RecordedStorage, int] = {}
    tensors = {}
    for name, value in form.items():
        patches = moved_parts(value) if isinstance(value, Value) else None
        if patches is None or not all(
            isinstance(p.storage.origin, Given | Filled) and is_one_cast(p.dtypes) for p in patches
        ):
            raise Error(
                f"transformers computes {name} as it saves the model, which cannot be described to "
                "a server; pass the engine's module, in the trainer's process"
            )
        moves = [
            (origins.setdefault(p.storage, len(origins)), p.walk.region(0), p.walk.region(1))
            for p in patches
        ]
        tensors[name] = (value.region.shape, _name_of(value.storage.dtype), moves)
    return {"origins": list(map(_encode_origin, origins)), "tensors": tensors}


def _encode_origin(storage: RecordedStorage) -> Any:
    if isinstance(storage.origin, Given):
        return _name_of(storage.dtype), storage.origin.key.name, storage.origin.key.shape
    assert isinstance(storage.origin, Filled)
    return _name_of(storage.dtype), None, storage.origin.number


def decode_checkpoint(encoded: Any) -> dict[str, Value]:
    origins = [
        RecordedStorage(
            _dtype(dtype), Filled(detail) if name is None else Given(Whole(name, detail))
        )
        for dtype, name, detail in encoded["origins"]
    ]
    form = {}
    for name, (shape, dtype, moves) in encoded["tensors"].items():
        storage = RecordedStorage(_dtype(dtype))
        for origin, target, source in moves:
            storage.write(Region(*_frozen(target)), origins[origin].read(Region(*_frozen(source))))
        form[name] = storage.read(Region.dense(shape))
    return form


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def decode_found(encoded: Any) -> Found:
    """JSON writes a Found by itself, as nested lists."""
    buffers, coordinates, scratch = encoded
    return Found([_decode_buffer(Buffer(*each)) for each in _frozen(buffers)], coordinates, scratch)


def _decode_buffer(plain: Buffer) -> Buffer:
    pieces = []
    for fields, *rest in plain.pieces:
        source = Source(*fields)
        pieces.append(Piece(source._replace(encoding=Encoding(*source.encoding)), *rest))  # type: ignore[arg-type]
    storage = type(Buffer._field_defaults["storage"])(*plain.storage)
    return plain._replace(pieces=tuple(pieces), storage=storage)
