"""A plan's pieces in one buffer, and whether they are those that a module states."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch

from reshard.layouts._families import fold
from reshard.trainers._boxes import Box, Sizes, same_places
from reshard.trainers._conversion import Part
from reshard.trainers._fit import mixtral_name
from reshard.trainers._reading import Weight

_HEADS = re.compile(r"(lm_head|score|classifier)\.")


class Family(NamedTuple):
    name: str
    shape: tuple[int, ...]
    experts: int
    role: str
    scale: float

    @property
    def sizes(self) -> Sizes:
        return self.experts, prod(self.shape[:1]), prod(self.shape[1:])


class Planned(NamedTuple):
    """What the plan has of one tensor in one buffer."""

    family: Family
    layer: int
    taken: bool
    boxes: list[Box]

    @property
    def name(self) -> str:
        name = self.family.name.replace("{layer}", str(self.layer))
        return name.replace("{expert}", str(self.boxes[0].spans[0][0]))

    def own_boxes(self) -> list[Box]:
        """Without the expert's number, if the name has it."""
        if "{expert}" not in self.family.name:
            return self.boxes
        return [box.shifted(0, -box.spans[0][0]) for box in self.boxes]


def together(pieces: Iterable[Planned]) -> list[Planned]:
    boxes: dict[Any, list[Box]] = defaultdict(list)
    for piece in pieces:
        boxes[piece[:3]] += piece.boxes
    return [Planned(family, layer, taken, own) for (family, layer, taken), own in boxes.items()]


def one_by_one(planned: Iterable[Planned]) -> Iterator[Planned]:
    """Each box alone, and each expert that has a name of its own."""
    for each in planned:
        for box in each.boxes:
            if "{expert}" not in each.family.name:
                yield each._replace(boxes=[box])
                continue
            for expert in range(*box.spans[0]):
                if part := box.within([(expert, expert + 1), *box.spans[1:]]):
                    yield each._replace(boxes=[part])


def describe(name: str, boxes: list[Box]) -> str:
    """For a message."""
    texts = [
        ", ".join(f"{a}:{b}" for a, b in box.spans[box.spans[0] == (0, 1) :]) for box in boxes[:2]
    ]
    more = " and more" if len(boxes) > 2 else ""
    return f"{name}{' and '.join(f'[{text}]' for text in texts)}{more}" if boxes else "nothing"


def flat_sizes(weight: Weight) -> Sizes:
    shape = weight.whole_shape
    first = int(len(shape) > 2)
    return prod(shape[:first]), prod(shape[first : first + 1]), prod(shape[first + 1 :])


def is_named(weight: Weight, planned: Planned, names: set[str]) -> bool:
    """Presets rename modules, but keep a tensor's numbers and the end of its name."""
    ours, layer, expert = fold(f"{weight.factor.module}.weight" if weight.factor else weight.name)
    theirs = re.sub(r"\.lora_[AB]\.weight$", ".weight", planned.family.name)
    if layer != planned.layer or ("{expert}" in ours and expert != planned.boxes[0].spans[0][0]):
        return False
    if ours == theirs or theirs in names:
        return ours == theirs
    return ours.split(".")[-2:] == theirs.split(".")[-2:] or _is_stacked(weight, planned.family)


def _is_stacked(weight: Weight, family: Family) -> bool:
    """Presets have transformers' stacked experts one by one, and gate and up apart."""
    return len(weight.shape) == len(family.shape) + 1 == 3 and "{expert}" in family.name


def agrees(weight: Weight, tensor: torch.Tensor, planned: list[Planned]) -> bool:
    """Whether the plan has the same elements of a weight at the same places."""
    shape, family = weight.whole_shape, planned[0].family
    if _is_stacked(weight, family):
        halves = 2 if weight.name.endswith("gate_up_proj") else 1
        if shape != (family.experts, halves * family.shape[0], *family.shape[1:]):
            return False
        sizes, boxes = shape, []
        for each in planned:
            is_up = halves == 2 and each.family.name.endswith((".up_proj.weight", ".w3.weight"))
            boxes += [box.shifted(1, is_up * family.shape[0]) for box in each.boxes]
    else:
        sizes = (1, *family.sizes[1:]) if "{expert}" in family.name else family.sizes
        boxes = planned[0].own_boxes()
        edges = {prod(shape[:dim]) for dim in range(len(shape) + 1)}
        if (
            len(planned) > 1
            or prod(sizes) != prod(shape)
            or not {sizes[0], prod(sizes[:2])} <= edges
        ):
            return False
    return same_places(boxes, weight.boxes(tensor, sizes))


def same_parts(parts: list[Part], planned: list[Planned], padded: bool) -> bool:
    parts = [part for part in parts if part.boxes]
    by_name = {each.name: each for each in planned}
    for part in parts:
        other = by_name.get(part.name) or by_name.get(mixtral_name(part.name))
        # A head may be sent under any name, but as the embedding only if it is a copy of that.
        if padded and not other and _HEADS.match(planned[0].name):
            other = planned[0]
        if not other or len(parts) != len(planned):
            return False
        shape, boxes = part.shape, part.boxes
        if padded and shape[0] > (rows := other.family.shape[0]):
            shape = (rows, *shape[1:])
            bounds = [(0, 1), (0, rows), (0, prod(shape[1:]))]
            boxes = [inner for box in boxes if (inner := box.within(bounds))]
        # A plan may see more than two dimensions as other experts, rows and columns.
        if len(shape) > 2 and shape != other.family.shape:
            if prod(shape) != prod(other.family.sizes):
                return False
        elif shape != other.family.shape or not same_places(boxes, other.own_boxes()):
            return False
    return True
