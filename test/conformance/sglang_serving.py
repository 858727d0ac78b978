"""Starts a real SGLang server on loopback, and talks to it."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import requests

KEY = "admin-key"
COMMAND = [sys.executable, str(Path(__file__).with_name("sglang_generation.py"))]
_FLAGS = """--host 127.0.0.1 --device cpu --dtype float32 --attention-backend torch_native
    --disable-overlap-schedule --disable-custom-all-reduce --grammar-backend none
    --max-total-tokens 4096 --skip-tokenizer-init --skip-server-warmup --sleep-on-idle"""


@contextlib.contextmanager
def serve(folder, flags="", key=KEY, pack=False, **environment):
    """Yields the URL and the process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*_FLAGS.split(), "--model-path", str(folder), "--port", str(port), *flags.split()]
    arguments += ["--admin-api-key", key] if key else []
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w+") as log:
        process = subprocess.Popen(
            [*COMMAND, *["--pack"] * pack, *arguments],
            env=os.environ | environment | {"TMPDIR": scratch},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            _wait_for(url := f"http://127.0.0.1:{port}", process)
            yield url, process
        except BaseException:
            print(Path(log.name).read_text()[-6000:])
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_for(url, process):
    deadline = time.monotonic() + 250
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            return _session().get(f"{url}/model_info", timeout=2)
        time.sleep(0.5)
    raise AssertionError("the server did not start")


def _session():
    session = requests.Session()
    session.trust_env = False
    return session


def call(url, route, body=None, key=KEY, timeout=120):
    """A POST, or without a body a GET."""
    method, headers = "GET" if body is None else "POST", {"Authorization": f"Bearer {key}"}
    reply = _session().request(method, url + route, json=body, headers=headers, timeout=timeout)
    assert reply.ok, reply.text
    return reply.json() if "json" in reply.headers.get("Content-Type", "") else reply.text


def generate(url, prompt, count, **options):
    sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
    return call(url, "/generate", {"input_ids": prompt, "sampling_params": sampling}, **options)
