"""From what a user gives as an engine to the adapter that drives it."""

import os
from typing import Any

from reshard._errors import Error
from reshard.engines._http import Client, StatusError, base_url
from reshard.engines._server import Server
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


def by_name(engine: Any) -> dict[str, Any]:
    """Each of the given servers. Ranks that mean one server give it one name."""
    named: dict[str, Any] = {}
    given = engine if isinstance(engine, list | tuple) else [] if engine is None else [engine]
    for each in given:
        if not _is_server(each):
            raise Error(
                f"engine has a {type(each).__name__} beside servers; expected URLs, a vllm.LLM or "
                "an AsyncLLM, or None on a rank that drives none"
            )
        if isinstance(each, str):
            named[base_url(each)] = base_url(each)
        elif isinstance(each, Server):
            named[each.name] = each
        else:
            place = f"{id(each):#x} in process {os.getpid()} on {os.uname().nodename}"
            named[f"{type(each).__name__} {place}"] = each
    return named


def open_server(name: str, engine: Any, api_key: str | None) -> Server:
    """Raises unless it is ready for commands."""
    if isinstance(engine, str):
        server = _over_http(Client(engine, api_key))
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
