"""Starts verl_on_cpu/bench.py in verl's environment."""

import json
import sys
import tempfile
from pathlib import Path

from test_verl import SHARED, run_script

if __name__ == "__main__":
    settings = [*SHARED, "@actor.strategy=fsdp2", "@rollout.dtype=bfloat16", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run_script("bench.py", Path(folder), *settings)[0], indent=2))
