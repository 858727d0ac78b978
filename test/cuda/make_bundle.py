"""Gathers what `tools/dev gpu` cannot make on a machine with no network and no MLIR."""

import shutil
from pathlib import Path

import gpu_plans

ROOT = Path(__file__).resolve().parents[2]
BUILD, BUNDLE = ROOT / "build", ROOT / "build-bundle"

# Stands in for flatc, whose last argument is the schema.
FLATC = """#!/bin/sh
here=$(dirname "$0")
for schema; do :; done
cmp -s "$schema" "$here/Plan.fbs" || {
  echo "the bundle is for another Plan.fbs; run tools/dev gpu-bundle again" >&2
  exit 1
}
cp "$here/Plan_generated.h" .
"""


def main():
    shutil.rmtree(BUNDLE, ignore_errors=True)
    shutil.copytree("/usr/include/flatbuffers", BUNDLE / "include/flatbuffers")
    shutil.copy("/usr/include/xxhash.h", BUNDLE / "include")
    tests = shutil.ignore_patterns("test", "samples", "docs")
    shutil.copytree("/usr/src/googletest", BUNDLE / "googletest", ignore=tests)

    shutil.copy(ROOT / "runtime/plan/Plan.fbs", BUNDLE)
    shutil.copy(BUILD / "runtime/plan/Plan_generated.h", BUNDLE)
    (BUNDLE / "flatc").write_text(FLATC)
    (BUNDLE / "flatc").chmod(0o755)

    shutil.copytree(BUILD / "test/runtime/plans", BUNDLE / "conformance-plans")
    (BUNDLE / "gpu-plans").mkdir()
    for name in gpu_plans.PLANS:
        gpu_plans.load(name).save(BUNDLE / "gpu-plans" / f"{name}.rplan")
    size = sum(path.stat().st_size for path in BUNDLE.rglob("*") if path.is_file())
    print(f"{BUNDLE}: {size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
