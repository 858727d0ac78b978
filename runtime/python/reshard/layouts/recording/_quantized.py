"""For an engine with FP8 weights and scales, the quantised checkpoint that its loader expects."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from reshard._errors import Error
from reshard._native import _C
from reshard._tensors import Side, chunks_of
from reshard.layouts._families import Encoding, Piece, Whole
from reshard.layouts._quantization_config import has_powers_of_two, quantization_config
from reshard.layouts._walks import Region, ScatteredError
from reshard.layouts.recording._evaluate import moved_parts
from reshard.layouts.recording._fallback import Loading
from reshard.layouts.recording._targets import Target
from reshard.layouts.recording._values import Given, Patch, RecordedStorage, Value, is_one_cast

# A block as wide as any weight.
_ROW = 1 << 30


def _stated(engine: Side) -> Mapping[str, Any]:
    return quantization_config(chunks_of(engine)[0])


def refuse_four_bit(engine: Side) -> None:
    """To explain why an engine does not take a trainer's weights."""
    stated = _stated(engine)
    method = stated.get("quant_method", "")
    names = [method, stated.get("quant_algo", "")]
    names += [f"4-bit {method}"] if stated.get("load_in_4bit") else []
    for group in (stated.get("config_groups") or {}).values():
        weights = group.get("weights") if isinstance(group, Mapping) else None
        if isinstance(weights, Mapping) and weights.get("num_bits") == 4:
            names.append(f"{method}' {weights.get('type', 'int')}4")
    for name in names:
        _C.refuse_sub_byte(f"the engine's {name}")


class _Scheme(NamedTuple):
    encoding: Encoding
    # What a weight's name gains to name its scales, and their type.
    suffix: str
    dtype: torch.dtype


def quantized(
    engine: Side, checkpoint: Mapping[str, Value], loading: Loading
) -> dict[str, Value] | None:
    """None unless the loader has put wide floats where the engine keeps scaled elements."""
    schemes: dict[str, _Scheme] = {}
    for target, _ in loading.targets:
        tensor, site = target.place.tensor, target.place.site
        if tensor.element_size() > 1 or not site.is_registered or not target.own:
            continue
        key = next((key for key in site.container if key.startswith(f"{site.key}_scale")), None)
        dtypes = {name: checkpoint[name].storage.dtype for name in target.sources()}
        wide = [name for name, t in dtypes.items() if t.is_floating_point and t.itemsize > 1]
        if key and wide:
            encoding = _encoding(target, site.container[key], _stated(engine))
            scheme = _Scheme(encoding, key.removeprefix(site.key), site.container[key].dtype)
            schemes |= dict.fromkeys(wide, scheme)
    if not schemes:
        return None
    result, sources = {}, functools.cache(_sources)
    for name, value in checkpoint.items():
        result[name] = value
        if name in schemes:
            scaled = _Scaled(name, value.region.shape, schemes[name])
            for patch in moved_parts(value):
                scaled.add(patch, sources)
            result[name], result[name + schemes[name].suffix] = scaled.values()
    return result


def _encoding(target: Target, scale: torch.Tensor, stated: Mapping[str, Any]) -> Encoding:
    weight = target.place.tensor
    if not weight.is_floating_point():
        raise Error(
            f"{target.name} is {weight.dtype} with scales, as integer and 4-bit weights are, and "
            "reshard makes only FP8 ones; start the engine with FP8 or unquantised weights"
        )
    is_byte = scale.element_size() == 1
    if weight.dim() > 1 and weight.dim() - scale.dim() in (0, 1):
        sizes, counts = weight.shape[-2:], (*scale.shape, 1)[weight.dim() - 2 :][:2]
        said = getattr(target.place.site.owner, "weight_block_size", None)
        likely = [said, stated.get("weight_block_size"), (1, 32) if is_byte else None]
        # One block along a dimension does not show how long a block is.
        rows, cols = (
            1 << (-(-n // c) - 1).bit_length() for n, c in zip(sizes, counts, strict=True)
        )
        likely += [(1, _ROW), (128, 128), (rows, rows), (cols, cols), (rows, cols)]
        for block in filter(None, likely):
            if counts == tuple(-(-n // edge) for n, edge in zip(sizes, block, strict=True)):
                powers = has_powers_of_two(stated)
                kind = "e8m0" if is_byte else "power_of_two" if powers else "float32"
                return Encoding(tuple(block), str(weight.dtype).removeprefix("torch."), kind)
    raise Error(
        f"{target.name} {list(weight.shape)} has scales of {list(scale.shape)}; expected one for "
        "each block or each row, so start the engine with block or per-channel FP8"
    )


def _in_blocks(shape: tuple[int, ...], encoding: Encoding) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-n // e) for n, e in zip(shape[-2:], encoding.block, strict=True)))


def _sources(whole: Whole, scheme: _Scheme) -> tuple[RecordedStorage, RecordedStorage]:
    """A trainer's tensor as a sync delivers it, in elements and scales."""
    encoding, suffix, dtype = scheme
    shape = _in_blocks(whole.sizes if whole.source.whole else whole.sizes[1:], encoding)
    role = {"role": "scale", "base": whole.source[:2], "encoding": encoding}
    scales = Whole(whole.name + suffix, shape, (len(shape) - 2, len(shape) - 1), **role)
    elements = RecordedStorage(getattr(torch, encoding.element), Given(whole))
    return elements, RecordedStorage(dtype, Given(scales))


class _Scaled:
    """One checkpoint weight and its scales, which are parts of the trainer's tensors and theirs."""

    def __init__(self, name: str, shape: tuple[int, ...], scheme: _Scheme) -> None:
        self._name, self._shape, self._scheme = name, shape, scheme
        self._encoding = scheme.encoding
        if len(shape) not in (2, 3):
            raise self._misfit()
        self._elements = RecordedStorage(getattr(torch, scheme.encoding.element))
        self._scales = RecordedStorage(scheme.dtype)

    def add(
        self, patch: Patch, sources: Callable[[Whole, _Scheme], Sequence[RecordedStorage]]
    ) -> None:
        if not isinstance(patch.storage.origin, Given) or not is_one_cast(patch.dtypes):
            raise self._misfit()
        whole = patch.storage.origin.key
        elements, scales = sources(whole, self._scheme)
        self._elements.write(patch.walk.region(0), elements.read(patch.walk.region(1)))
        try:
            for piece in whole.pieces(patch.walk):
                self._add_scales(whole, piece, scales)
        except ScatteredError:
            raise self._misfit() from None

    def values(self) -> tuple[Value, Value]:
        blocks = Region.dense(_in_blocks(self._shape, self._encoding))
        return self._elements.read(Region.dense(self._shape)), self._scales.read(blocks)

    def _misfit(self) -> Error:
        return Error(
            f"the FP8 blocks of {self._name} {list(self._shape)} are not blocks of the trainer's "
            "tensor; leave that weight unquantised in the engine"
        )

    def _add_scales(self, whole: Whole, piece: Piece, scales: RecordedStorage) -> None:
        *_, rows, cols = self._shape
        block = self._encoding.block
        expert, within = divmod(piece.offset, rows * cols)
        turned = piece.strides[1:] == (1, cols) and block[0] == block[1]
        if not turned and any(
            s not in (0, n) for s, n in zip(piece.strides, (rows * cols, cols, 1), strict=True)
        ):
            raise self._misfit()
        first = piece.experts[0] if whole.source.whole else 0
        count = piece.experts[1] - piece.experts[0]
        source = Region.dense(_in_blocks(whole.sizes, self._encoding)).narrow(0, first, count)
        target = Region.dense(_in_blocks((1, rows, cols), self._encoding)).narrow(0, expert, count)
        for dim, (lo, hi) in enumerate((piece.rows, piece.cols), 1):
            own = 3 - dim if turned else dim
            edge, start, size = block[dim - 1], divmod(within, cols)[own - 1], (rows, cols)[own - 1]
            at_ends = hi == whole.sizes[dim] and start + hi - lo == size
            if lo % edge or start % edge or (hi % edge and not at_ends):
                raise self._misfit()
            source = source.narrow(dim, lo // edge, -((lo - hi) // edge))
            target = target.narrow(own, start // edge, -((lo - hi) // edge))
        if turned:
            target = Region(target.offset, *((e, c, r) for e, r, c in target[1:]))
        self._scales.write(target, scales.read(source))
