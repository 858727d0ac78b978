"""The way to an SGLang server from the trainer."""

import json
import time
from typing import Any

from reshard._errors import Error
from reshard.engines._http import PROBE_SECONDS, Client, StatusError
from reshard.engines._server import InFlight, Server, label_of
from reshard.engines.sglang import HANDLER, TESTED

_ROUTE = "/plugin_weight_update"
_INSTALL = (
    "install reshard beside it, name reshard in SGLANG_PLUGINS if that is set, and restart it. "
    f"reshard is tested with SGLang {TESTED}"
)


class SglangServer(Server):
    """`sglang serve`. Only its admin key is known, so only routes that take that key are used."""

    def __init__(self, client: Client) -> None:
        self.name, self.host, self._client = client.url, client.host, client

    @staticmethod
    def answers(client: Client) -> bool:
        try:
            reply = client.get("/model_info")
        except StatusError as error:
            if error.status != 401:
                raise
            # It may have another key for generating. Only SGLang has this route, and only for POST.
            try:
                client.get(_ROUTE)
            except StatusError as second:
                if second.status in (403, 405):
                    return True
                raise second if second.status == 401 else error from None
            return False
        return isinstance(reply, dict) and "is_generation" in reply

    def check(self) -> None:
        try:
            self._ask({}, PROBE_SECONDS)
        except StatusError as error:
            raise Error(self._explain(error.status) or str(error)) from None
        except Error as error:
            if error.kind != "timeout":
                raise
            raise Error(
                f"SGLang does not answer {_ROUTE}. It is frozen, or it is busy and lacks reshard's "
                f"plug-in; if so, {_INSTALL}",
                "timeout",
            ) from None

    def _explain(self, status: int) -> str | None:
        fault = "refuses the key" if self._client.api_key else "needs a key"
        no_plugin = f"SGLang has not loaded reshard's plug-in; {_INSTALL}"
        return {
            400: no_plugin,
            401: f"SGLang {fault}; pass its --admin-api-key as api_key=",
            403: "SGLang takes weights only with a key; start it with --admin-api-key, and pass "
            "that as api_key=",
            404: f"this release of SGLang lacks {_ROUTE}; run pip install sglang=={TESTED} there",
            500: no_plugin,  # Its own code asserts that there is one replica.
        }.get(status)

    def send(self, command: dict[str, Any]) -> None:
        try:
            self._ask({"command": command})
        except StatusError:
            self.check()  # It may have been restarted in another way.
            raise

    def pause(self, in_flight: InFlight) -> None:
        if in_flight == "abort":
            self._client.post("/pause_generation", {"mode": "abort"})
        elif in_flight == "wait" and not self._ask({"wait": True}).get("waited"):
            raise Error(
                "SGLang can wait for its requests only with one front end, in Python; pass "
                "in_flight='keep' or 'abort'"
            )
        # Only this mode stops the schedulers and lets go of the cache too.
        self._client.post("/pause_generation", {"mode": "retract"})
        self._empty_cache()

    def _empty_cache(self) -> None:
        """SGLang's own `timeout` would also wait for the requests that the pause holds."""
        deadline = time.monotonic() + PROBE_SECONDS
        while True:
            try:
                self._client.post("/flush_cache")
                return
            except StatusError as error:
                if error.status != 400 or time.monotonic() > deadline:
                    raise
            time.sleep(0.05)  # It may still be copying entries to the host.

    def resume(self) -> None:
        self._client.post("/continue_generation", {"torch_empty_cache": False})

    def resume_when_woken(self) -> None:
        self.resume()  # SGLang holds this back, as it does requests, until it has a cache.

    def set_version(self, version: int | None) -> None:
        body = {"new_version": label_of(version), "abort_all_requests": False}
        self._client.post("/update_weight_version", body)

    def _ask(self, payload: dict[str, Any], seconds: float | None = None) -> dict[str, Any]:
        body = {"handler": HANDLER, "payload": payload, "flush_cache": False}
        status: dict[str, Any] = json.loads(self._client.post(_ROUTE, body, seconds)["message"])
        if "refusal" in status:
            raise Error(status["refusal"])
        return status
