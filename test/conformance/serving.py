"""A real `vllm serve` on loopback, and an FSDP2 trainer whose greedy tokens it should give."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import torch

BACKEND = ("--weight-transfer-config", '{"backend": "reshard"}')
# The first is longer than a block of the KV cache, so a server keeps its start as a prefix.
PROMPTS = [list(range(90, 130)), [5, 70, 129]]
NEW_TOKENS = 4
_SIZES = {
    "vocab_size": 130,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "dtype": "float32",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MODELS = {
    "dense": ("Qwen2ForCausalLM", {}),
    "no_preset": ("Olmo2ForCausalLM", {}),
    "experts": ("Qwen3MoeForCausalLM", _EXPERTS | {"head_dim": 32}),
}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build(kind, **changes):
    """The same weights in every process."""
    import transformers

    name, own = MODELS[kind]
    cls = getattr(transformers, name)
    torch.manual_seed(0)
    return cls(cls.config_class(architectures=[name], **_SIZES | own | changes))


def step(model, optimizer):
    text = torch.randint(_SIZES["vocab_size"], (2, 16), generator=torch.Generator().manual_seed(0))
    model(text, labels=text).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def trainer_tokens(model):
    answers = []
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(NEW_TOKENS):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
        answers.append(tokens[len(prompt) :])
    return answers


def call(url, path, body=None, timeout=120):
    """GET, or POST if there is a body."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    with direct.open(request, timeout=timeout) as response:
        return json.loads(response.read() or "null")


def complete(url, prompts, count, model=None):
    """The choices of a greedy completion."""
    body = {"prompt": prompts, "max_tokens": count, "temperature": 0, "model": model}
    body |= {"ignore_eos": True, "return_token_ids": True}
    return call(url, "/v1/completions", body)["choices"]


def server_tokens(url, model=None):
    return [choice["token_ids"] for choice in complete(url, PROMPTS, NEW_TOKENS, model)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def vllm_serve(model, *flags, port=None, **environment):
    """Yields the URL and the process, which leads a group that has all of the server's."""
    port = port or free_port()
    url, script = f"http://127.0.0.1:{port}", Path(__file__).with_name("vllm_serve.py")
    command = [sys.executable, script, model, "--host", "127.0.0.1", "--port", port, *flags]
    process = subprocess.Popen(
        [*map(str, command), "--disable-uvicorn-access-log"],
        env=os.environ | {"VLLM_SERVER_DEV_MODE": "1"} | environment,
        start_new_session=True,
    )
    try:
        _await_health(url, process)
        yield url, process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _await_health(url, process):
    deadline = time.monotonic() + 280
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return call(url, "/health")
        except (urllib.error.URLError, ConnectionError):
            time.sleep(0.2)
    raise AssertionError("the server did not start")


def save_tokenizer(folder):
    """One word for each token. The completions route does not do without."""
    import tokenizers
    import transformers

    words = {f"w{token}": token for token in range(_SIZES["vocab_size"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def serve_tiny(kind, folder, *flags, **options):
    """A server that has loaded the weights that `build` gives."""
    build(kind).save_pretrained(folder)
    save_tokenizer(folder)
    return vllm_serve(folder, *flags, **options)
