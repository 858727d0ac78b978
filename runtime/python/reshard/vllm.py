"""For vLLM, beside `reshard.connect`: plans that the user brings, and vLLM's trainer interface."""

import contextlib
import operator
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from reshard._errors import Error
from reshard._executor import Stats
from reshard._plan import Plan
from reshard.engines._fleet import is_whole
from reshard.engines.vllm._extension import WorkerExtension
from reshard.engines.vllm._servers import LlmServer

__all__ = ["WORKER_EXTENSION", "Engine", "WorkerExtension"]

WORKER_EXTENSION = "reshard.vllm.WorkerExtension"


def __getattr__(name: str) -> Any:
    """`InitInfo` derives from a class of vLLM's, which nothing else here needs to be imported."""
    if name != "InitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reshard.engines.vllm._backend import InitInfo

    return InitInfo


class Engine:
    """The rollout side of an executor, for all the workers of a `vllm.LLM` that is awake.

    vLLM's scheduler stays paused for as long as its weights are asleep or partly written.
    """

    def __init__(self, llm: Any) -> None:
        if not llm.llm_engine.vllm_config.parallel_config.worker_extension_cls:
            raise Error(f"start vLLM with worker_extension_cls={WORKER_EXTENSION!r}")
        self._llm, self._server = llm, LlmServer(llm, "vLLM")
        self._serving = True
        self._version: int | None = None
        self._call("status")
        if self._serving and llm.llm_engine.is_sleeping():
            raise Error("vLLM is asleep; wake it, and leave its sleep to Engine.sleep")

    def bind(
        self,
        plan: Plan,
        *,
        host: str,
        port: int,
        replica: int = 0,
        replicas: Iterable[int] | None = None,
        name: str = "",
        transport: Literal["auto", "collective"] = "auto",
        timeout: float = 300,
    ) -> None:
        """Joins the trainer's executor through the TCPStore at `host` and `port`. Collective.

        `replica` is this engine's number among the plan's. The rest is as for `Executor`.
        """
        if not isinstance(plan, Plan):
            raise Error(f"plan is a {type(plan).__name__}; expected a reshard.Plan")
        self._call(
            "bind",
            plan=plan.data,
            host=host,
            port=port,
            replica=replica,
            replicas=None if replicas is None else list(replicas),
            name=name,
            transport=transport,
            timeout=timeout,
        )

    def run(self, version: int | None = None, verify: bool = False) -> list[Stats]:
        """Answers the trainer's `run`, and returns each worker's statistics."""
        return self._sync(False, version, verify)

    def enter_rollout(self, version: int | None = None, verify: bool = False) -> list[Stats]:
        """Answers the trainer's `enter_rollout`: wakes the weights, syncs, wakes the KV cache."""
        return self._sync(True, version, verify)

    def exit_rollout(self) -> None:
        """Goes to sleep, if vLLM has sleep mode on, and then lets the trainer reload."""
        self._call_paused("exit_rollout")

    @contextlib.contextmanager
    def rollout(self, version: int | None = None, verify: bool = False) -> Iterator[list[Stats]]:
        """Calls `enter_rollout`, and `exit_rollout` however the block ends."""
        stats = self.enter_rollout(version, verify)
        try:
            yield stats
        finally:
            self.exit_rollout()

    def sleep(self) -> None:
        """Discards the weights and the KV cache until the next `enter_rollout`."""
        if not self._llm.llm_engine.model_config.enable_sleep_mode:
            raise Error("vLLM cannot sleep; start it with enable_sleep_mode=True")
        self._call_paused("sleep")

    def close(self) -> None:
        """Frees the workers' staging and connections. `bind` may be called again."""
        self._call("close")

    @property
    def serving(self) -> bool:
        """Whether every worker is awake, with whole weights of one version."""
        return self._serving

    @property
    def version(self) -> int | None:
        """The version that the engine serves, or None."""
        return self._version

    def _sync(self, switch: bool, version: int | None, verify: bool) -> list[Stats]:
        try:
            number = None if version is None else operator.index(version)
        except TypeError:
            raise Error(f"version is {version!r}; expected an integer") from None
        results = self._call_paused(
            "sync", switch=switch, stamp=uuid.uuid4().hex, version=number, verify=bool(verify)
        )
        return [Stats(**result) for result in results]

    def _call_paused(self, method: str, **arguments: Any) -> list[Any]:
        try:
            self._server.pause("abort")
            self._serving, self._version = False, None
            return self._call(method, **arguments)
        finally:
            if self._serving:
                self._server.resume()

    def _call(self, method: str, **arguments: Any) -> list[Any]:
        try:
            replies = self._llm.collective_rpc("reshard_call", args=(method, arguments))
        except Exception as error:
            self._serving, self._version = False, None
            raise Error(f"vLLM's workers failed: {error}", "peer", weights_intact=False) from error
        intact = is_whole(replies)
        self._serving = intact and all(reply["awake"] for reply in replies)
        self._version = replies[0]["version"] if self._serving else None
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            # A worker that only saw another fail knows less about the cause.
            message, kind, peers, _ = min(errors, key=lambda error: error[1] == "peer")
            raise Error(message, kind, peers, intact)
        return [reply["result"] for reply in replies]
