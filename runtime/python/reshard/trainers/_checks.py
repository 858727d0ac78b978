"""Compares what the bound modules state with what the plan takes for granted."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable

import torch
from torch.distributed.tensor import DTensor

from reshard._errors import Error
from reshard._native import _C
from reshard._tensors import Side
from reshard.layouts._families import fold
from reshard.trainers import _conversion
from reshard.trainers._boxes import Box
from reshard.trainers._dtensor import held_indices
from reshard.trainers._fit import AS_SAVED, MEGATRON
from reshard.trainers._megatron import Chunk
from reshard.trainers._modules import listed
from reshard.trainers._planned import (
    Family,
    Planned,
    agrees,
    describe,
    flat_sizes,
    is_named,
    one_by_one,
    same_parts,
    together,
)
from reshard.trainers._reading import Exclude, Key, StatedTensors, Weight, matcher

_ADAPTER_NAME = re.compile(r"(?:(?<=\.lora_[AB])|(?<=\.lora_embedding_[AB]))\..*")
_READ_IT = "compile with reshard.layout_of(model)"


def _key(chunk: int, name: str) -> Key:
    """As the runtime compares names."""
    name = _C.unwrap_name(name)
    return chunk, re.sub(r"(?<=\.)module\.", "", name) if "module." in name else name


class Check:
    """Reads one side of one rank, and refuses it where the plan would send wrong weights."""

    def __init__(self, plan: _C.Plan, side: _C.Side, rank: int) -> None:
        self._trained, self._excludes = side == _C.Side.train, matcher(None)
        self._side, self._rank, self._mesh = side.name, rank, getattr(plan, side.name)
        self._label: str = self._mesh.label
        # The preset's name, or the function that read the layout.
        self._maker = re.split(r"[:(]", self._label)[0].strip().lower()
        self._buffers = {}
        self._first_names: set[Key] = set()
        self._factors: dict[Key, str] = {}
        for chunk, name, aliases, pieces in plan.pieces_by_buffer(side.name, rank):
            self._first_names.add(_key(chunk, name))
            for alias in (name, *aliases):
                self._buffers[_key(chunk, alias)] = pieces
            if self._trained and pieces and Family(*pieces[0][0]).role:
                self._factors[_key(chunk, _ADAPTER_NAME.sub("", name))] = name
        # The saved masks that the plan lacks, and how often each had been written at binding.
        self._masks: dict[Key, int] = {}

    def bind(self, side: Side, exclude: Exclude) -> StatedTensors:
        self._excludes = matcher(exclude)
        return self.read(side)

    def read(self, side: Side) -> StatedTensors:
        reading = StatedTensors(side, self._excludes, self._trained, self._planned_name)
        # By what is wrong, the tensors of which it is true and how it shows in the first.
        self._faults: dict[str, tuple[list[str], str]] = {}
        if self._maker not in ("megatron", "layout_of"):
            reading.megatron.clear()  # Their loader was observed, and may convert in any way.
        if self._label == AS_SAVED:
            self._check_position(reading)
        for chunk in reading.megatron.values():
            _conversion.check_settings(chunk, re.findall(r"\w+=[^,)]+", self._label))
        for key, tensor in reading.given.items():
            self._check_buffer(reading, key, tensor)
        self._check_absent(reading)
        if self._faults:
            lines = [
                f"{self._side} tensors {listed(names)}: {fault.format(example)}"
                for fault, (names, example) in self._faults.items()
            ]
            raise Error("\n  ".join(lines), kind="binding")
        return reading

    def check_masks(self, reading: StatedTensors) -> None:
        for key, version in self._masks.items():
            if (mask := reading.given.get(key)) is not None and _writes(mask) != version:
                raise Error(
                    f"the train buffer {key[1]} has changed, but the plan does not send it; "
                    f"{_READ_IT}, or name it in exclude=",
                    kind="binding",
                )

    def _planned_name(self, chunk: int, weight: Weight) -> str | None:
        """The active adapter takes the place of the planned one, whatever the two are called."""
        if weight.factor:
            return self._factors.get(_key(chunk, _ADAPTER_NAME.sub("", weight.name)))
        return weight.name if _key(chunk, weight.name) in self._first_names else None

    def _fault(self, name: str, fault: str, example: str = "") -> None:
        self._faults.setdefault(fault, ([], example))[0].append(name)

    def _planned(self, key: Key) -> list[Planned] | None:
        if (pieces := self._buffers.get(_key(*key))) is None:
            return None
        return together(
            Planned(Family(*family), layer, taken, [Box(*place)])
            for family, layer, taken, place in pieces
        )

    def _check_buffer(self, reading: StatedTensors, key: Key, tensor: torch.Tensor) -> None:
        weights, chunk = reading.weights[key], reading.megatron.get(key[0])
        if (planned := self._planned(key)) is None:
            self._check_stranger(reading, key, tensor)
            return
        if key in reading.flat:
            self._check_flat(reading, key, tensor, planned)
            return
        (weight,) = weights
        if reading.is_mask(key) and self._trained and not all(each.taken for each in planned):
            self._masks.setdefault(key, _writes(tensor))
        elif not reading.is_cache(key):
            self._check_sent(weight, planned)
        if weight.factor:
            self._check_scale(weight, planned)
        if isinstance(tensor, DTensor):
            self._check_dtensor(weight, tensor, planned)
        elif chunk and not weight.factor:
            self._check_megatron(chunk, weight, tensor, planned)

    def _check_position(self, reading: StatedTensors) -> None:
        """The plan has no tensors of the model's own to compare, but it has the model's mesh."""
        sizes = dict(self._mesh.axes)
        for axis, (index, size) in reading.position().items():
            if axis in ("replicas", "pp") or size == 1 or sizes.get(axis) != size:
                continue
            if (planned := self._mesh.ranks_along(axis, self._rank).index(self._rank)) != index:
                raise Error(
                    f"this rank is number {index} along the model's {axis}, but the plan expects "
                    f"{planned}; {_READ_IT} again",
                    kind="binding",
                )

    def _check_sent(self, weight: Weight, planned: list[Planned]) -> None:
        if not self._trained:
            return
        for each in planned:
            excluded = weight.excluded or self._excludes(each.name)
            if excluded and each.taken:
                fault = (
                    "exclude names them, but the plan sends them; give layout_of the same exclude="
                )
                self._fault(weight.name, fault)
            elif not excluded and not each.taken:
                self._unsent(weight.name)

    def _unsent(self, name: str) -> None:
        self._fault(name, "no engine takes them; if that is meant, name them in exclude=")

    def _unplanned(self, name: str) -> None:
        self._fault(name, f"the forward adds these adapters, but the plan does not; {_READ_IT}")

    def _check_stranger(self, reading: StatedTensors, key: Key, tensor: torch.Tensor) -> None:
        """The runtime names most of them, beside those that are missing."""
        weights, name = reading.weights[key], key[1]
        if key in reading.flat:
            if not all(weight.excluded for weight in weights):
                self._fault(
                    name, f"these are FSDP1's flat shards, which the plan lacks; {_READ_IT}"
                )
        elif weights[0].factor:
            self._unplanned(name)
        elif not self._trained or id(tensor) in reading.unsaved:
            return
        elif reading.is_mask(key):
            self._masks.setdefault(key, _writes(tensor))
        elif _C.classify_name(name) == _C.NameKind.CACHE and not reading.is_cache(key):
            self._fault(name, f"the plan does not know them; {_READ_IT}, or name them in exclude=")

    def _check_absent(self, reading: StatedTensors) -> None:
        present = {_key(*key) for key in reading.given}
        for (chunk, _), name in self._factors.items():
            if _key(chunk, name) not in present and chunk < len(reading.adapters):
                self._idle(reading, chunk, name)

    def _idle(self, reading: StatedTensors, chunk: int, name: str) -> None:
        if reason := reading.adapters[chunk].idle:
            fault = "the plan adds these adapters, but the forward does not: {}, or compile again"
            self._fault(name, f"{fault} with reshard.layout_of(model)", reason)
        elif reading.adapters[chunk].factors:
            self._fault(name, f"the plan adds these adapters, but the model lacks them; {_READ_IT}")

    def _check_scale(self, weight: Weight, planned: Iterable[Planned]) -> None:
        assert weight.factor
        for family in (each.family for each in planned if each.family.role == "lora_b"):
            if not math.isclose(family.scale, weight.factor.scale, rel_tol=1e-5):
                self._fault(
                    weight.name,
                    "the adapter's scale is {}; give lora_alpha as the scale times the rank, "
                    f"or {_READ_IT}",
                    f"{weight.factor.scale:g}, but the plan's is {family.scale:g}",
                )

    def _misplaced(self, name: str, stated: str, planned: Iterable[Planned], remedy: str) -> None:
        expected = " with ".join(describe(each.name, each.boxes) for each in planned) or "nothing"
        example = f"{stated}, but the plan expects {expected}"
        self._fault(name, f"the first has {{}}; {remedy}", example)

    def _check_dtensor(self, weight: Weight, tensor: DTensor, planned: list[Planned]) -> None:
        held_indices(weight.name, tensor)  # Refuses a partial sum, whatever the plan has.
        if not planned or tensor._local_tensor.numel() != sum(
            box.volume for each in planned for box in each.boxes
        ):
            return  # Padding, or a shape that the runtime refuses.
        if self._states_wholes(weight, planned) and not agrees(weight, tensor, planned):
            stated = describe(weight.name, weight.boxes(tensor, flat_sizes(weight)))
            remedy = f"give the layout the mesh's `order` and `ranks`, or {_READ_IT}"
            self._misplaced(weight.name, f"{stated} of {list(weight.shape)}", planned, remedy)

    def _states_wholes(self, weight: Weight, planned: list[Planned]) -> bool:
        """Whether the plan's tensors are the DTensors' wholes. An engine's may be fused."""
        family = planned[0].family
        if family.role and not weight.factor:  # Only the module says if a factor is transposed.
            return ("lora_A" in weight.name) == ("lora_A" in family.name)
        if self._maker in ("hf", "fsdp2", "layout_of"):
            return self._label != AS_SAVED
        box, *more = (box for each in planned for box in each.boxes)
        return not more and family.shape == weight.shape and box.strides[2] <= 1

    def _check_flat(
        self, reading: StatedTensors, key: Key, tensor: torch.Tensor, planned: list[Planned]
    ) -> None:
        remedy = f"wrap the model as it was for the plan, or {_READ_IT}"
        weights = reading.weights[key]
        names = {fold(weight.name)[0] for weight in weights}
        left = sorted(one_by_one(planned), key=lambda each: each.boxes[0].offset)
        offsets, strays = [each.boxes[0].offset for each in left], set(range(len(left)))
        for weight in weights:
            assert weight.stretch
            (start, end), offset = weight.stretch
            if start == end:
                continue
            found = range(bisect_left(offsets, offset), bisect_left(offsets, offset + end - start))
            strays.difference_update(found)
            mine = together(left[index] for index in found)
            self._check_sent(weight, mine)
            if not mine:
                if not weight.excluded:
                    (self._unplanned if weight.factor else self._unsent)(weight.name)
            elif self._label != AS_SAVED and not (
                agrees(weight, tensor, mine) and all(is_named(weight, p, names) for p in mine)
            ):
                self._misplaced(weight.name, f"its elements {start}:{end}", mine, remedy)
            elif weight.factor:
                self._check_scale(weight, mine)
        for each in (left[index] for index in sorted(strays)):
            if each.family.role and reading.adapters[key[0]].idle:
                self._idle(reading, key[0], each.name)
            else:
                self._fault(each.name, f"the plan has them where the model has not; {remedy}")

    def _check_megatron(
        self, chunk: Chunk, weight: Weight, tensor: torch.Tensor, planned: list[Planned]
    ) -> None:
        if not planned:
            return
        place = chunk.place(weight.name, tensor)
        parts = _conversion.convert(chunk, weight.name, place, weight.shape)
        padded = _conversion.is_vocabulary(place)
        if padded and chunk.true_vocabulary() not in (None, planned[0].family.shape[0]):
            sizes = (
                f"{chunk.true_vocabulary()} tokens, but the plan has {planned[0].family.shape[0]}"
            )
            self._fault(weight.name, "the model has {}; compile with its own config", sizes)
        if " via " in self._label:
            # The bridge is not at hand, so only what is not fused can be compared in full.
            plain = _conversion.shard(place, weight.shape, planned[0].name)
            fused = len(planned) > 1 or re.search(r"qkv|fc1", place.name) or parts is None
            right = all(
                (place.layer in (None, each.layer) or "{layer}" not in each.family.name)
                and (
                    "{expert}" not in each.family.name or place.expert == each.boxes[0].spans[0][0]
                )
                for each in planned
            ) and (fused or same_parts([plain], planned, padded))
        elif not self._label.startswith(MEGATRON) and self._maker == "layout_of":
            # It was read from plain tensors, which count as whole and keep their names.
            right = place.parts == 1 and place.own_name == weight.name
        elif parts is None:
            right = False
        else:
            right = same_parts(parts, planned, padded)
        if not right:
            stated = [describe(part.name, part.boxes) for part in parts or () if part.boxes]
            self._misplaced(
                weight.name,
                " with ".join(stated) or place.name,
                planned,
                "give the layout the model's sizes and `order`, and pass the chunks in their own "
                f"order, or {_READ_IT}",
            )


def _writes(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
