"""Teaches a model a new answer, and syncs each step into a running server.

usage: torchrun --nproc-per-node 2 serve.py URL [CHECKPOINT]

The server has the same checkpoint. The README says how to start it.
"""

import json
import sys
import urllib.request

import reshard
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoModelForCausalLM, AutoTokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW_ANSWER = "The capital of France is", " wherever the trainer says."
STEPS = 4


def show(url: str, when: str) -> None:
    if dist.get_rank() == 0:
        body = json.dumps({"prompt": PROMPT, "max_tokens": 5, "temperature": 0}).encode()
        headers = {"Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(urllib.request.Request(f"{url}/v1/completions", body, headers)) as reply:
            print(f"{when:<32}{PROMPT}{json.load(reply)['choices'][0]['text']!r}", flush=True)


def main(url: str, checkpoint: str = DEFAULT_MODEL) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(PROMPT + NEW_ANSWER, return_tensors="pt").input_ids.to(device)

    with reshard.connect(model, url) as executor:
        executor.audit()
        show(url, "before training")
        for step in range(1, STEPS + 1):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            stats = executor.run(version=step)
            show(url, f"step {step}, synced in {stats.seconds:.2f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
