"""Announces the checkout's entry points in a site-packages folder, as installing it would."""

import runpy
import sys
from pathlib import Path

import tomllib

root = Path(__file__).parents[1]
project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
version = runpy.run_path(str(root / "runtime/python/reshard/_version.py"))["__version__"]
folder = Path(sys.argv[1], "reshard.dist-info")
folder.mkdir(exist_ok=True)
(folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: reshard\nVersion: {version}\n")
(folder / "entry_points.txt").write_text(
    "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in points.items())
        for group, points in project["entry-points"].items()
    )
)
