"""`vllm serve` on a CPU: vLLM's own command, behind the stand-ins and with the flags they need."""

import json
import os
import sys

os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", OMP_NUM_THREADS="1")

import vllm_generation
from vllm.entrypoints.cli.main import main

if __name__ == "__main__":
    for key, value in vllm_generation.SETTINGS.items():
        if (flag := "--" + key.replace("_", "-")) not in sys.argv:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            sys.argv += [flag] if value is True else [flag, text]
    sys.argv[:1] = ["vllm", "serve"]
    main()
