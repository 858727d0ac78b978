"""The store that a trainer hosts for its servers, and documents of any size in it."""

import contextlib
import ipaddress
import itertools
import json
import os
import socket
import time
import zlib
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from reshard._errors import Error

# A TCPStore takes no value above 8 MiB.
_PART_BYTES = 4 << 20
_JOIN_SECONDS = 5


def address_towards(peers: Iterable[str]) -> str:
    """This host's address on the way to the peers: loopback, unless one is another host."""
    for peer in itertools.filterfalse(is_loopback, peers):
        try:
            family, kind, _, _, place = socket.getaddrinfo(peer, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(place)  # It only looks the route up, and sends nothing.
                return str(probe.getsockname()[0])
        except OSError as error:
            raise Error(f"cannot find the way to {peer}: {error}; pass store_host=") from None
    return "127.0.0.1"


def address_for(store: dist.Store) -> str:
    """This host's address on the way to a store's, or empty if that is not known."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with contextlib.suppress(Error):
        if isinstance(store, dist.TCPStore) and store.host not in ("", "0.0.0.0", "::"):
            return address_towards([store.host])
    return ""


def trainer_peer(names: list[str]) -> list[str]:
    """A host that stands for the trainer's others, given each rank's host name."""
    others = [name for name in names if name != names[0]][:1]
    # A launcher's address is known to be reachable, which a host's name need not be.
    master = os.environ.get("MASTER_ADDR")
    return [master, *others] if others and master else others


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(socket.getaddrinfo(host, 0)[0][4][0])
    except (OSError, ValueError):
        return False
    return address.is_loopback or address.is_unspecified


def host_store(host: str, timeout: float) -> dist.TCPStore:
    """Listens on `host` alone. Left to itself, torch would listen on every address."""
    try:
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, 0), family=family, backlog=4096)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host}: {error}; pass another store_host=") from None
    return dist.TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        timeout=timedelta(seconds=timeout),
        master_listen_fd=listener.detach(),
    )


def join_store(host: str, port: int, timeout: float, is_up: bool = True) -> dist.TCPStore:
    """A store that `is_up` is not waited for."""
    patience = min(timeout, _JOIN_SECONDS) if is_up else timeout
    try:
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=patience))
    except dist.DistError as error:
        raise Error(f"cannot reach the store at {host}:{port}: {error}", "timeout") from None
    store.set_timeout(timedelta(seconds=timeout))
    return store


def put_bytes(store: dist.Store, key: str, data: bytes) -> None:
    packed = zlib.compress(data, 1)
    starts = range(0, len(packed), _PART_BYTES)
    for number, start in enumerate(starts):
        store.set(f"{key}/{number}", packed[start : start + _PART_BYTES])  # type: ignore[arg-type]
    store.set(key, str(len(starts)))


def get_bytes(store: dist.Store, key: str, remove: bool = False) -> bytes:
    keys = [f"{key}/{number}" for number in range(int(store.get(key)))]
    data = zlib.decompress(b"".join(map(store.get, keys)))
    for each in [key, *keys] if remove else ():
        store.delete_key(each)
    return data


def put(store: dist.Store, key: str, document: Any) -> None:
    put_bytes(store, key, json.dumps(document).encode())


def get(store: dist.Store, key: str, remove: bool = False) -> Any:
    return json.loads(get_bytes(store, key, remove))


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    """Unlike a store's own wait, it lets Ctrl-C through, and other threads use the store."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.0005 + waited / 20, 0.25))
    return True
