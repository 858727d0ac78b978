"""Lets the trainer's ranks learn how each other's servers have fared, through the store."""

import json
from typing import Any

import torch.distributed as dist

from reshard._errors import Error
from reshard.engines._store import poll


class Agreement:
    """Unlike a process group, it needs no device memory and keeps to the executor's timeout."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._round = 0
        # After a failure, the ranks may be in different rounds.
        self.is_broken = False

    def share(self, items: list[Any]) -> list[Any]:
        """All ranks' items, which are JSON. Most ranks should have none."""
        if self._size == 1:
            return items
        if self.is_broken:
            raise Error("the trainer's ranks have lost each other; connect again", "peer")
        self._round += 1
        self.is_broken = True
        try:
            shared = self._share(f"agreements/{self._round}", items)
        except dist.DistError as error:
            raise Error(f"the trainer's first rank has gone: {error}", "peer", [0]) from None
        self.is_broken = False
        return shared

    def _share(self, key: str, items: list[Any]) -> list[Any]:
        store: Any = self._store
        store.append(f"{key}/items", json.dumps([self._rank, items]) + "\n")
        if store.add(f"{key}/arrived", 1) == self._size:
            given = [item for _, own in sorted(self._arrivals(key).items()) for item in own]
            store.set(f"{key}/all", json.dumps(given))
        if not poll(lambda: store.check([f"{key}/all"]), self._timeout):
            late = sorted(set(range(self._size)) - self._arrivals(key).keys())
            message = f"the trainer's ranks {late} did not make this call in {self._timeout:g} s"
            raise Error(message, "timeout", late)
        shared: list[Any] = json.loads(store.get(f"{key}/all"))
        if self._rank:
            store.add(f"{key}/left", 1)
        # The store is the first rank's, and would go with its process.
        elif poll(lambda: store.add(f"{key}/left", 0) == self._size - 1, self._timeout):
            for name in ("items", "arrived", "all", "left"):
                store.delete_key(f"{key}/{name}")
        return shared

    def _arrivals(self, key: str) -> dict[int, list[Any]]:
        return dict(map(json.loads, self._store.get(f"{key}/items").splitlines()))
