"""Lets the trainer's ranks learn how each other's servers have fared, through the store."""

import contextlib
import json
from typing import Any

import torch.distributed as dist

from reshard._errors import Error
from reshard.engines._store import poll


class Agreement:
    """Unlike a process group, it needs no device memory and keeps to the executor's timeout.

    Each round has one verdict, so a round that fails on one rank fails on all, however late.
    """

    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store: Any = store
        self._rank, self._size, self._rounds = rank, size, 0

    def share(self, items: list[Any], seconds: float) -> list[Any]:
        """All ranks' items, which are JSON. Most ranks should have none."""
        if self._size == 1:
            return items
        try:
            verdict = self._meet(items, seconds)
        except dist.DistError as error:
            self._rounds += 1
            raise Error(f"the trainer's first rank has gone: {error}", "peer", [0]) from None
        self._rounds += 1
        if "failure" in verdict:
            raise Error(*verdict["failure"])
        return list(verdict["items"])

    def abandon(self) -> None:
        """Fails the round that the others are in, or will come to next."""
        if self._size > 1:
            failure = [f"the trainer's rank {self._rank} was interrupted", "peer", [self._rank]]
            with contextlib.suppress(dist.DistError):
                self._decide({"failure": failure})
            self._rounds += 1

    def _key(self, name: str) -> str:
        return f"agreements/{self._rounds}/{name}"

    def _decide(self, verdict: dict[str, Any]) -> None:
        self._store.compare_set(self._key("verdict"), "", json.dumps(verdict))

    def _meet(self, items: list[Any], seconds: float) -> dict[str, Any]:
        store = self._store
        store.append(self._key("items"), json.dumps([self._rank, items]) + "\n")
        if store.add(self._key("arrived"), 1) == self._size:
            self._decide({"items": [item for _, own in sorted(self._arrivals()) for item in own]})
        if not poll(lambda: store.check([self._key("verdict")]), seconds):
            late = sorted(set(range(self._size)) - {rank for rank, _ in self._arrivals()})
            message = f"the trainer's ranks {late} did not make this call in {seconds:g} s"
            self._decide({"failure": [message, "timeout", late]})
        verdict: dict[str, Any] = json.loads(store.get(self._key("verdict")))
        if self._rank:
            store.add(self._key("left"), 1)
        # The store is the first rank's, and would go with its process.
        elif "items" in verdict and poll(self._have_others_left, seconds):
            for name in ("items", "arrived", "verdict", "left"):
                store.delete_key(self._key(name))
        return verdict

    def _have_others_left(self) -> bool:
        return bool(self._store.add(self._key("left"), 0) == self._size - 1)

    def _arrivals(self) -> list[Any]:
        return list(map(json.loads, self._store.get(self._key("items")).splitlines()))
