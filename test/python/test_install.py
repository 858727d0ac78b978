"""Installs the C++ package, and runs the commands of docs/cpp.md against it."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_libtorch_example(tmp_path):
    prefix = tmp_path / "prefix"
    install = ["cmake", "--install", ROOT / "build", "--prefix", prefix, "--component", "cxx"]
    subprocess.run(install, check=True)
    (script,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/cpp.md").read_text(), re.S)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PREFIX": str(prefix), "TMPDIR": str(tmp_path), "PATH": path}
    output = subprocess.check_output(["bash", "-ec", script], cwd=ROOT, env=environment, text=True)
    for rank in (0, 1):
        assert f"rank {rank} serves version 3, with 3632 bytes from its peer" in output
