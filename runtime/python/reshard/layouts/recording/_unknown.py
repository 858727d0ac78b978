"""A tensor that has no values, and the recording of operators on it."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from reshard.layouts._walks import Region, Walk
from reshard.layouts.recording import _moves
from reshard.layouts.recording._evaluate import Evaluator, moved_parts
from reshard.layouts.recording._values import (
    Call,
    Constant,
    Filled,
    Given,
    RecordedStorage,
    Result,
    UnrecordableError,
    Value,
    is_known,
    is_one_cast,
)

aten = torch.ops.aten
_RESHAPES = {aten.squeeze_.default, aten.squeeze_.dim, aten.unsqueeze_.default}
_RESHAPES |= {aten.t_.default, aten.transpose_.default}
_CPU = torch.device("cpu")


class Unknown(torch.Tensor):
    """Has a shape, strides and a type. Its storage remembers what is moved or computed into it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    memory: RecordedStorage
    # The same view of a meta storage, on which torch works out further views.
    twin: torch.Tensor

    @classmethod
    def over(cls, memory: RecordedStorage, twin: torch.Tensor, device: torch.device) -> "Unknown":
        self = cls._make_wrapper_subclass(
            cls, twin.shape, twin.stride(), twin.storage_offset(), dtype=twin.dtype, device=device
        )
        self.memory, self.twin = memory, twin
        return self

    @classmethod
    def of(cls, value: Value, device: torch.device = _CPU) -> "Unknown":
        """For a value that is all of a new storage."""
        _, shape, strides = value.region
        twin = torch.empty_strided(shape, strides, dtype=value.storage.dtype, device="meta")
        return cls.over(value.storage, twin, device)

    @classmethod
    def source(cls, key: Hashable, shape: Iterable[int], dtype: torch.dtype) -> "Unknown":
        return cls.of(RecordedStorage(dtype, Given(key)).read(Region.dense(shape)))

    @property
    def value(self) -> Value:
        return self.memory.read(Region.of(self.twin))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Unknown({list(self.twin.shape)}, {self.twin.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_composite(func):
            return func.decompose(*args, **kwargs or {})
        return Recorder().record(func, args, kwargs or {})


class Origin(NamedTuple):
    key: Hashable
    # From the tensor, counted as if contiguous, to the source.
    walk: Walk


def origins(tensor: torch.Tensor) -> list[Origin]:
    """The parts of sources that a tensor is made of. Elements that are zero have none."""
    if not isinstance(tensor, Unknown):
        raise UnrecordableError("gives a tensor that comes from none of its inputs")
    return origins_of(tensor.value)


def origins_of(value: Value) -> list[Origin]:
    found = []
    for walk, storage, dtypes, _ in moved_parts(value):
        if isinstance(storage.origin, Given) and is_one_cast(dtypes):
            found.append(Origin(storage.origin.key, walk))
        elif not isinstance(storage.origin, Filled) or storage.origin.number:
            raise UnrecordableError("computes new values", [value])
    return found


@functools.cache
def is_composite(func: Any) -> bool:
    """Such operators reach a recorder only under inference mode."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(key)


@functools.cache
def _written_arguments(func: Any) -> set[int | str]:
    """Their positions and their names."""
    arguments = enumerate(func._schema.arguments)
    return {
        key for i, a in arguments if a.alias_info and a.alias_info.is_write for key in (i, a.name)
    }


def constant(tensor: torch.Tensor) -> Value:
    """A copy of what a real tensor holds now."""
    region = Region.dense(tensor.shape)
    flat = tensor.detach().reshape(-1)
    if not tensor.is_meta:
        flat = torch.empty_like(flat, device="cpu").copy_(flat)
        if not flat.view(torch.uint8).any():
            return RecordedStorage(tensor.dtype, Filled(0)).read(region)
    return RecordedStorage(tensor.dtype, Constant(flat)).read(region)


class Recorder:
    """Carries out operators on values. A subclass lets real tensors stand for values too."""

    def storage_of(self, tensor: torch.Tensor) -> RecordedStorage | None:
        """None for a real tensor whose contents can be taken as they are."""
        return tensor.memory if isinstance(tensor, Unknown) else None

    def storage_to_write(self, tensor: torch.Tensor) -> RecordedStorage:
        if not isinstance(tensor, Unknown):
            raise UnrecordableError("writes into a real tensor")
        return tensor.memory

    def read(self, tensor: torch.Tensor) -> Value:
        storage = self.storage_of(tensor)
        if storage is None:
            return constant(tensor)
        if storage.dtype == tensor.dtype:
            return storage.read(Region.of(tensor))
        return _reinterpreted(storage.read(Region.of(tensor)), tensor.dtype)

    def write(self, tensor: torch.Tensor, value: Value, region: Region | None = None) -> None:
        storage = self.storage_to_write(tensor)
        if storage.dtype != tensor.dtype:
            if value.storage.dtype != tensor.dtype:
                value = _moves.copied(value, tensor.dtype)
            value = _reinterpreted(value, storage.dtype)
        storage.write(region or Region.of(tensor), value)

    def real(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """The tensor's contents, for code that needs them now."""
        if self.storage_of(tensor) is None:
            return tensor
        return self.evaluate(self.read(tensor), what).to(tensor.device)

    def evaluate(self, value: Value, what: str) -> torch.Tensor:
        if not is_known([value]):
            raise UnrecordableError(f"needs values for {what}", [value])
        return Evaluator(_CPU).tensor(value)

    def record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or func is aten._unsafe_view.default:
            return self._view(func, args, kwargs)
        if func in _RESHAPES and isinstance(args[0], Unknown):
            twin = args[0].twin = func(args[0].twin.detach(), *args[1:])
            with torch._C._DisableTorchDispatch():
                return args[0].as_strided_(twin.shape, twin.stride(), twin.storage_offset())
        if torch.Tag.inplace_view in func.tags:
            raise UnrecordableError(f"changes a tensor's shape by {func}", [self.read(args[0])])
        if move := _moves.MOVES.get(func):
            result = move(self, *args, **kwargs)
            if isinstance(result, Value):
                return Unknown.of(result, kwargs.get("device") or _device_of(args))
            if result is not NotImplemented:
                return result
        return self._compute(func, args, kwargs)

    def _view(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = args[0]
        if not isinstance(base, Unknown):
            return func(*args, **kwargs)
        twins = func(base.twin, *args[1:], **kwargs)
        if not isinstance(twins, torch.Tensor):
            return [Unknown.over(base.memory, twin, base.device) for twin in twins]
        if twins.element_size() != base.element_size():
            return self._compute(aten.view_copy.dtype, (base, twins.dtype), {})
        return Unknown.over(base.memory, twins, base.device)

    def _compute(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, tree = tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        # By position, since one tensor may be both the target and an operand.
        places = [*enumerate(args), *kwargs.items()]
        owners = [p for p, a in places for t in tree_leaves(a) if isinstance(t, torch.Tensor)]
        written = [index for index, place in enumerate(owners) if place in _written_arguments(func)]

        def arguments(inputs: Sequence[Any], device: torch.device | None = None) -> Any:
            given = iter(inputs)
            mapped = [next(given) if isinstance(x, torch.Tensor) else x for x in leaves]
            return tree_unflatten(
                [device if device and isinstance(x, torch.device) else x for x in mapped], tree
            )

        twins = [_twin_of(tensor) for tensor in tensors]
        returned = _on_meta(func, *arguments(twins, torch.device("meta")))
        if returned is NotImplemented:
            return self._compute_now(func, tensors, written, arguments)
        results = [twins[index] for index in written]
        made = [t for t in tree_leaves(returned) if isinstance(t, torch.Tensor)]
        results += [t for t in made if not any(t is twin for twin in twins)]
        regions = [_moves.dense_like(Region.of(result)) for result in results]
        values = [self.read(tensor) for tensor in tensors]
        size = sum(result.nbytes for result in results)
        call = Call(func, *arguments(values), written, regions, size)  # type: ignore[call-arg]
        outcomes = {id(twin): tensor for twin, tensor in zip(twins, tensors, strict=True)}
        for number, (result, region) in enumerate(zip(results, regions, strict=True)):
            value = RecordedStorage(result.dtype, Result(call, number)).read(region)
            if number < len(written):
                self.write(tensors[written[number]], value)
            else:
                outcomes[id(result)] = Unknown.of(value, kwargs.get("device") or _device_of(args))
        return tree_map_only(torch.Tensor, lambda twin: outcomes[id(twin)], returned)

    def _compute_now(
        self,
        func: Any,
        tensors: list[torch.Tensor],
        written: list[int],
        arguments: Callable[[Sequence[Any]], Any],
    ) -> Any:
        """For an operator of which shapes alone tell nothing."""
        inputs = [self.real(tensor, str(func)) for tensor in tensors]
        args, kwargs = arguments(inputs)
        returned = func(*args, **kwargs)
        for index in written:
            if inputs[index] is not tensors[index]:
                self.write(tensors[index], constant(inputs[index]))
        given = {id(real): tensor for real, tensor in zip(inputs, tensors, strict=True)}
        return tree_map_only(torch.Tensor, lambda real: given.get(id(real), real), returned)


def _on_meta(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.Tag.data_dependent_output in func.tags or func.namespace == "c10d":
        return NotImplemented
    try:
        return func(*args, **kwargs)
    except Exception:  # Real values either get through, or show the operator's own error.
        return NotImplemented


def _twin_of(tensor: torch.Tensor) -> torch.Tensor:
    _, shape, strides = _moves.dense_like(Region.of(tensor))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _device_of(args: tuple[Any, ...]) -> torch.device:
    first = args[0][0] if isinstance(args[0], list | tuple) and args[0] else args[0]
    return first.device if isinstance(first, torch.Tensor) else _CPU


def _reinterpreted(value: Value, dtype: torch.dtype) -> Value:
    """The same bytes, as another type of the same size."""
    if dtype.itemsize != value.storage.dtype.itemsize:
        raise UnrecordableError(f"takes {value.storage.dtype} memory as {dtype}", [value])
    region, origin = Region.dense(value.region.shape), value.storage.origin
    if isinstance(origin, Result) and origin.call.func is aten.view.dtype and not value.age:
        (before,) = origin.call.inputs
        if before.storage.dtype == dtype and value.region == origin.call.results[0]:
            return before
    size = torch.Size(region.shape).numel() * dtype.itemsize
    call = Call(aten.view.dtype, (value, dtype), {}, [], [region], size)
    return RecordedStorage(dtype, Result(call, 0)).read(region)
