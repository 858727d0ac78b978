"""Runs the GRPO examples on their tiny model, and reads what they print."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

EXAMPLES = Path(__file__).parents[2] / "docs/examples/grpo"
_LINE = re.compile(r"step +\d+  reward (\S+)  log-prob gap (\S+)(?:  engines (.*))?")


class Step(NamedTuple):
    reward: float
    gap: float
    engines: str


def run_example(command):
    """Gives `command` to Python. Returns the finished process, and its steps."""
    process = subprocess.run(
        [sys.executable, *command.split(), "--model", "tiny", "--lr", "3e-3", "--device", "cpu"],
        cwd=EXAMPLES,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    lines = _LINE.findall(process.stdout)
    return process, [Step(float(reward), float(gap), engines) for reward, gap, engines in lines]
