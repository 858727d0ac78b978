"""The ways to a vLLM engine from the trainer: HTTP, `LLM`, `AsyncLLM`, and vLLM's own clients."""

import asyncio
from collections.abc import Coroutine, Mapping
from typing import Any

from reshard._errors import Error
from reshard.engines._http import Client, StatusError
from reshard.engines._releases import require
from reshard.engines._server import InFlight, Server, label_of
from reshard.engines.vllm import BACKEND, TESTED
from reshard.engines.vllm._worker import receiver_of
from reshard.trainers._modules import is_a

_FLAG = f"""--weight-transfer-config '{{"backend": "{BACKEND}"}}'"""
_KEYWORD = f'weight_transfer_config={{"backend": "{BACKEND}"}}'
_INIT = "init_weight_transfer_engine"
# Data-parallel engines step together, so one that waited in these commands would stop the others
# before they got there.
_MEETINGS = ("join", "audit")
# vLLM collects facts about its host for the first such request.
_INFO_SECONDS = 60


def server_of(engine: Any, name: str) -> Server:
    return (LlmServer if is_a(engine, "vllm.LLM") else AsyncServer)(engine, name)


def _check_backend(backend: str | None, remedy: str) -> None:
    if backend != BACKEND:
        has = f"the back end {backend!r}" if backend else "no weight-transfer back end"
        raise Error(f"vLLM has {has}; install reshard beside it, and start it with {remedy}")


def _backend_of(config: Any) -> str | None:
    return getattr(config.weight_transfer_config, "backend", None)


def _workers_behind(parallel: Mapping[str, Any]) -> int:
    """Of a data-parallel deployment, a server may have only its own host's engines."""
    is_part = parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]
    engines = parallel["data_parallel_size_local" if is_part else "data_parallel_size"]
    return int(engines * parallel["world_size"])


class HttpServer(Server):
    """`vllm serve`, in development mode."""

    def __init__(self, client: Client) -> None:
        self.name, self.host, self._client = client.url, client.host, client
        self._in_lockstep = True

    @staticmethod
    def answers(client: Client) -> bool:
        reply = client.get("/version")
        return isinstance(reply, dict) and reply.keys() == {"version"}

    def check(self) -> None:
        if self._client.api_key:  # The routes below are open to all, but a wrong key is a mistake.
            self._client.get("/v1/models")
        try:
            self._client.get("/weight_info")
        except StatusError as error:
            if error.status != 404:
                raise
            release = self._client.get("/version")["version"]
            raise Error(
                f"vLLM {release} has no routes for weights; start it with VLLM_SERVER_DEV_MODE=1 "
                f"and {_FLAG}. reshard is tested with vLLM {TESTED}"
            ) from None
        # A command that the workers raise on would spoil the server's next call, so ask first.
        try:
            config = self._client.get("/server_info?config_format=json", _INFO_SECONDS)
        except StatusError:
            self.workers = self._client.get("/get_world_size")["world_size"]
            return
        config = config["vllm_config"]
        _check_backend((config.get("weight_transfer_config") or {}).get("backend"), _FLAG)
        self.workers = _workers_behind(config["parallel_config"])
        self._in_lockstep = config["parallel_config"]["data_parallel_size"] > 1

    def send(self, command: dict[str, Any]) -> None:
        holds = self._in_lockstep and command["command"] in _MEETINGS
        holds = holds and not self._client.get("/is_paused", None)["is_paused"]
        if holds:
            self._client.post("/pause?mode=keep&clear_cache=false")
        try:
            self._client.post(f"/{_INIT}", {"init_info": command})
        finally:
            if holds:
                self._client.post("/resume")

    def pause(self, in_flight: InFlight) -> None:
        self._client.post(f"/pause?mode={in_flight}&clear_cache=true")

    def resume(self) -> None:
        # Either wake resumes it, once it knows all its memory to be awake.
        if self._client.post("/wake_up?tags=scheduling")["status"] != "awake":
            self._client.post("/wake_up")

    def set_version(self, version: int | None) -> None:
        self._client.post("/update_weight_version", {"new_version": label_of(version)})

    def note_sleep(self) -> None:
        self._client.post("/sleep?level=2&mode=keep")


class LlmServer(Server):
    """A `vllm.LLM`. Its workers may be processes of their own, or this one."""

    def __init__(self, llm: Any, name: str) -> None:
        self.name, self._llm, self._engine = name, llm, llm.llm_engine

    def check(self) -> None:
        require("vllm", TESTED, "vllm.v1.engine.llm_engine:LLMEngine.set_weight_version")
        executor: Any = getattr(self._engine, "model_executor", None)
        if is_a(executor, "vllm.UniProcExecutor"):
            self.receiver = receiver_of(executor.driver_worker.worker, executor.sleeping_tags)
        elif self._has_extension():
            if self._engine.is_sleeping() and not any(self._llm.collective_rpc("reshard_knows")):
                raise Error(f"vLLM is asleep; wake it first, or start it with {_KEYWORD}", "input")
        else:
            _check_backend(_backend_of(self._engine.vllm_config), _KEYWORD)

    def _has_extension(self) -> bool:
        name = self._engine.vllm_config.parallel_config.worker_extension_cls
        return bool(name.startswith("reshard."))

    def send(self, command: dict[str, Any]) -> None:
        if self.receiver is not None:
            self.receiver.handle(command)
        elif self._has_extension():
            self._llm.collective_rpc("reshard_handle", args=(command,))
        else:
            self._llm.collective_rpc(_INIT, kwargs={"init_info": command})

    def pause(self, in_flight: InFlight) -> None:
        if in_flight == "wait" and self._engine.has_unfinished_requests():
            raise Error(
                "the LLM has unfinished requests, which only its caller can collect; call "
                "wait_for_completion() first, or pass in_flight='keep' or 'abort'",
                "input",
            )
        keeps = in_flight == "keep"
        self._engine.sleep(level=0, mode="keep" if keeps else "abort")
        has_connector = self._engine.vllm_config.kv_transfer_config is not None
        if not self._engine.reset_prefix_cache(keeps, has_connector):
            raise Error("vLLM could not empty its prefix cache, which the old weights have filled")
        self._engine.reset_encoder_cache()

    def resume(self) -> None:
        if self._engine.wake_up(["scheduling"]) is False:
            self._engine.wake_up()

    def set_version(self, version: int | None) -> None:
        self._engine.set_weight_version(label_of(version))

    def note_sleep(self) -> None:
        self._engine.sleep(level=2, mode="keep")


class AsyncServer(Server):
    """An `AsyncLLM`, whose calls must run on the event loop that it has come to use."""

    def __init__(self, llm: Any, name: str) -> None:
        self.name, self._llm = name, llm

    def check(self) -> None:
        require("vllm", TESTED, "vllm.v1.engine.async_llm:AsyncLLM.update_weight_version")
        _check_backend(_backend_of(self._llm.vllm_config), _KEYWORD)
        self.workers = _workers_behind(vars(self._llm.vllm_config.parallel_config))

    def check_caller(self) -> None:
        loop = self._loop()
        if loop is not None and asyncio._get_running_loop() is loop:
            raise Error(
                "this call would block the event loop that the AsyncLLM needs; make it through "
                "await asyncio.to_thread(...)",
                "input",
            )

    def send(self, command: dict[str, Any]) -> None:
        llm = self._llm
        in_lockstep = llm.vllm_config.parallel_config.data_parallel_size > 1

        async def send() -> None:
            holds = in_lockstep and command["command"] in _MEETINGS and not await llm.is_paused()
            if holds:
                await llm.pause_generation(mode="keep", clear_cache=False)
            try:
                await llm.collective_rpc(_INIT, kwargs={"init_info": command})
            finally:
                if holds:
                    await llm.resume_generation()

        self._await(send())

    def pause(self, in_flight: InFlight) -> None:
        self._await(self._llm.pause_generation(mode=in_flight, clear_cache=True))

    def resume(self) -> None:
        async def resume() -> None:
            if not await self._llm.wake_up(["scheduling"]):
                await self._llm.wake_up()

        self._await(resume())

    def set_version(self, version: int | None) -> None:
        self._await(self._llm.update_weight_version(label_of(version)))

    def note_sleep(self) -> None:
        self._await(self._llm.sleep(level=2, mode="keep"))

    def _loop(self) -> asyncio.AbstractEventLoop | None:
        task = self._llm.engine_core.resources.output_queue_task
        return None if task is None else task.get_loop()

    def _await(self, call: Coroutine[Any, Any, Any]) -> None:
        if (loop := self._loop()) is None:
            asyncio.run(self._leaving_no_task(call))
        elif loop.is_running():
            asyncio.run_coroutine_threadsafe(call, loop).result()
        else:
            loop.run_until_complete(call)

    async def _leaving_no_task(self, call: Coroutine[Any, Any, Any]) -> None:
        """The engine has no loop yet, and must not be tied to this passing one."""
        client = self._llm.engine_core
        try:
            await call
        finally:
            task, client.resources.output_queue_task = client.resources.output_queue_task, None
            if task is not None:
                task.cancel()
                await asyncio.wait([task])
            while not client.outputs_queue.empty():  # The task reports its end as the engine's.
                client.outputs_queue.get_nowait()


class ClientServer(Server):
    """One of vLLM's weight-sync clients. As with its own back ends, the caller pauses."""

    counts_workers = False

    def __init__(self, client: Any) -> None:
        self.name, self._client = type(client).__name__, client

    @classmethod
    def behind(cls, client: Any) -> list[Any]:
        """What `connect` takes for a client."""
        if is_a(client, "vllm.RayVLLMWeightSyncClient"):
            servers = [cls(type(client)(handle)) for handle in client.handles]
            for number, server in enumerate(servers):
                server.name = f"Ray actor {number}"
            return servers
        return [client.base_url if is_a(client, "vllm.HTTPVLLMWeightSyncClient") else cls(client)]

    def send(self, command: dict[str, Any]) -> None:
        getattr(self._client, _INIT)(command)

    def pause(self, in_flight: InFlight) -> None:
        pass

    def resume(self) -> None:
        pass
