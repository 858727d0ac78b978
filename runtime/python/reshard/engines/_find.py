"""From what a user gives as an engine to the adapter that drives it."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch.distributed as dist

from reshard._errors import Error
from reshard._exchange import exchange
from reshard.engines._http import Client, StatusError, base_url
from reshard.engines._server import Server
from reshard.engines._store import is_loopback
from reshard.engines.sglang._server import SglangServer
from reshard.engines.vllm._servers import HttpServer, server_of
from reshard.trainers._modules import is_a

# Each has `answers(client)`, which may raise a StatusError for another kind of server.
_OVER_HTTP: list[Any] = [HttpServer, SglangServer]


def _is_server(engine: Any) -> bool:
    is_vllm = is_a(engine, "vllm.LLM") or is_a(engine, "vllm.AsyncLLM")
    return is_vllm or isinstance(engine, str | Server)


def names_servers(engine: Any) -> bool:
    """False for a module and for None."""
    return any(map(_is_server, engine if isinstance(engine, list | tuple) else [engine]))


class Names:
    """Gives a server the same name on all ranks that mean it, and on no other. Collective."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        hosts = exchange(_host, "connect", group)
        # `localhost` is another server on each host.
        self._suffix = f" on rank {hosts.index(_host())}'s host" if len(set(hosts)) > 1 else ""

    def of(self, engine: Any) -> dict[str, Any]:
        return {self._name(each): each for each in listed_servers(engine)}

    def _name(self, server: Any) -> str:
        if isinstance(server, str):
            return server + (self._suffix if is_loopback(urlsplit(server).hostname or "") else "")
        if isinstance(server, Server):
            return server.name
        return f"{type(server).__name__} {id(server):#x} in process {os.getpid()}{self._suffix}"


def _host() -> tuple[str, int]:
    """What decides where a loopback address leads."""
    return Path("/proc/sys/kernel/random/boot_id").read_text(), os.stat("/proc/self/ns/net").st_ino


def listed_servers(engine: Any) -> list[Any]:
    """With one spelling for each URL."""
    given = engine if isinstance(engine, list | tuple) else [] if engine is None else [engine]
    if others := [each for each in given if not _is_server(each)]:
        raise Error(
            f"engine has a {type(others[0]).__name__} beside servers; expected URLs, a vllm.LLM or "
            "an AsyncLLM, or None on a rank that drives none"
        )
    return [base_url(each) if isinstance(each, str) else each for each in given]


def open_server(name: str, engine: Any, api_key: str | None) -> Server:
    """Raises unless it is ready for commands."""
    if isinstance(engine, str):
        server = _over_http(Client(engine, api_key))
        server.name = name
    else:
        server = engine if isinstance(engine, Server) else server_of(engine, name)
    server.check()
    return server


def _over_http(client: Client) -> Server:
    refusals = []
    for kind in _OVER_HTTP:
        try:
            if kind.answers(client):
                return kind(client)
        except StatusError as error:
            refusals += [error] if error.status in (401, 403) else []
    raise refusals[0] if refusals else Error("it is neither vLLM nor SGLang; check the URL")
