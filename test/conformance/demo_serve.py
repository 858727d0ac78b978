"""Runs docs/examples/serve.py against a `vllm serve` on this machine's CPU.

usage: demo_serve.py [CHECKPOINT]
"""

import os
import subprocess
import sys
from pathlib import Path

import serving
from huggingface_hub import snapshot_download

EXAMPLE = Path(__file__).parents[2] / "docs/examples/serve.py"


def main(checkpoint="HuggingFaceTB/SmolLM2-135M-Instruct"):
    if not Path(checkpoint).is_dir():
        try:
            checkpoint = snapshot_download(
                checkpoint, allow_patterns=["*.json", "*.txt", "model*.safetensors"]
            )
        except Exception as error:
            sys.exit(f"{checkpoint} is neither a folder nor a hub model ({type(error).__name__})")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", STAND_IN_PLAIN_LINEAR="1")
    print("Starting vllm serve on the CPU, with stand-ins for its kernels.", flush=True)
    flags = (*serving.BACKEND, "--kv-cache-memory-bytes", 1 << 24)
    with serving.vllm_serve(checkpoint, *flags) as (url, _):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(serving.free_port())]
        sys.exit(subprocess.run([*torchrun, EXAMPLE, url, checkpoint]).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
