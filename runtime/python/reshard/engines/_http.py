"""JSON over HTTP to one server. It never goes through a proxy, since the weights do not either."""

import http.client
import json
from typing import Any
from urllib.parse import urlsplit

from reshard._errors import Error

_CONNECT_SECONDS = 5
# For a request that a healthy server answers at once.
PROBE_SECONDS = 10


class StatusError(Error):
    """The server has answered, but not with success."""

    status = 0


def base_url(url: str) -> str:
    """One spelling for each server. OpenAI's clients add `/v1`."""
    text = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise Error(f"{url!r} is no server's URL; expected one like http://10.0.0.2:8000")
    return text


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url, self.api_key, self._parts = url, api_key, urlsplit(url)
        self.host = self._parts.hostname

    def get(self, path: str, seconds: float | None = PROBE_SECONDS) -> Any:
        return self._request("GET", path, None, seconds)

    def post(self, path: str, body: Any = None, seconds: float | None = None) -> Any:
        return self._request("POST", path, json.dumps({} if body is None else body), seconds)

    def _request(self, method: str, path: str, body: str | None, seconds: float | None) -> Any:
        is_secure = self._parts.scheme == "https"
        kind = http.client.HTTPSConnection if is_secure else http.client.HTTPConnection
        connection = kind(self.host or "", self._parts.port, timeout=_CONNECT_SECONDS)
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        route = path.partition("?")[0]
        try:
            connection.connect()
            connection.sock.settimeout(seconds)
            connection.request(method, self._parts.path + path, body, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        except TimeoutError:
            raise Error(f"it does not answer {route}", "timeout") from None
        except (OSError, http.client.HTTPException) as cause:
            raise Error(f"cannot reach it: {cause!r:.200}", "peer") from None
        finally:
            connection.close()
        if response.status != 200:
            error = StatusError(f"{route} gives {response.status}: {text.strip():.400}", "peer")
            if response.status in (401, 403):
                fault = "refuses the key" if self.api_key else "needs a key"
                error = StatusError(f"it {fault} for {route}; pass the server's own as api_key=")
            error.status = response.status
            raise error
        try:
            return json.loads(text)
        except ValueError:
            return text
