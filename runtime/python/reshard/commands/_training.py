"""Real AdamW steps for `reshard bench`, and the sizes of other encodings of what they change."""

import contextlib
import math
import os
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

from reshard._errors import Error

Weights = dict[str, torch.Tensor]

_SEQUENCES, _TOKENS = 4, 128
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Training:
    """Next-token prediction on Python's own manual. `is_pretrained` is false for a bare config."""

    def __init__(self, model: str) -> None:
        try:
            import transformers
        except ImportError:
            raise Error("training steps need transformers; pip install it") from None
        transformers.logging.disable_progress_bar()
        text = "\n".join(topics.values())[:200_000]
        causal = transformers.AutoModelForCausalLM
        torch.manual_seed(0)
        self.is_pretrained, tokens = False, []
        with contextlib.suppress(OSError, ValueError):
            if not os.path.isfile(model):
                self._model: Any = causal.from_pretrained(model, dtype=torch.float32)
                self.is_pretrained = True
                tokenizer = transformers.AutoTokenizer.from_pretrained(model)
                tokens = tokenizer.encode(text, verbose=False)
        if not self.is_pretrained:
            config = transformers.AutoConfig.from_pretrained(model)
            self._model = causal.from_config(config, dtype=torch.float32)
        if len(tokens) < _TOKENS:  # There is no tokenizer.
            tokens = [byte % self._model.config.vocab_size for byte in text.encode()]
        self._tokens = torch.tensor(tokens).unfold(0, _TOKENS, _TOKENS)
        self._first = [_within_interval(each.detach()) for each in self._model.parameters()]

    def versions(self, rate: float) -> Iterator[Weights]:
        """The first weights, and then those after each step. They are changed in place."""
        with torch.no_grad():
            for parameter, first in zip(self._model.parameters(), self._first, strict=True):
                parameter.copy_(first)
        optimizer = torch.optim.AdamW(self._model.parameters(), rate, fused=True)
        draw = torch.Generator().manual_seed(0)
        while True:
            yield self._model.state_dict()
            batch = self._tokens[torch.randint(len(self._tokens), (_SEQUENCES,), generator=draw)]
            self._model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def _within_interval(weight: torch.Tensor) -> torch.Tensor:
    """In a long run, a master weight lies anywhere among those that round to one bfloat16.

    A checkpoint's lie in the middle, where no small step would change any.
    """
    bits = weight.bfloat16().float().view(torch.int32)
    offsets = torch.randint_like(bits, -0x7FFF, 0x8000)
    return torch.where(weight == 0, bits, bits + offsets).view(torch.float32)


def other_encodings(before: Weights, after: Weights) -> dict[str, float]:
    """The weights that have changed, and the bytes of each way to say how.

    Each tensor is compressed by itself. The entropy is that of each tensor's positions, if they
    were independent, and of all differences together. Without `zstandard` two sizes are missing.
    """
    try:
        from zstandard import compress
    except ImportError:
        compress = None  # type: ignore[assignment]
    sizes = dict.fromkeys(["weights", "changed", "index and value", "entropy"], 0.0)
    differences = []
    for name, tensor in after.items():
        old, new = (t.view(_BITS[t.itemsize]).flatten().numpy() for t in (before[name], tensor))
        positions = np.flatnonzero(old != new)
        differences.append(new[positions] - old[positions])
        own = {
            "weights": len(new),
            "changed": len(positions),
            "index and value": len(positions) * (4 + tensor.itemsize),
            "entropy": _entropy_bytes([len(positions), len(new) - len(positions)]),
        }
        if compress is not None and len(positions):
            gaps = np.diff(positions, prepend=0)
            parts = gaps.astype(np.min_scalar_type(gaps.max())), new[positions]
            own["gaps and values, zstd"] = sum(len(compress(part.tobytes())) for part in parts)
            own["XOR, zstd"] = min(len(compress((old ^ new).tobytes(), n)) for n in (1, 3))
        sizes |= {key: sizes.get(key, 0) + size for key, size in own.items()}
    counts = np.unique(np.concatenate(differences), return_counts=True)[1]
    sizes["entropy"] += _entropy_bytes(counts.tolist())
    return sizes


def _entropy_bytes(counts: list[int]) -> float:
    total = sum(counts)
    return sum(count * math.log2(total / count) for count in counts if count) / 8
