"""Builds the runtime alone, checks and times the CUDA back end, and prints one table."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD, BUNDLE = ROOT / "build-gpu", ROOT / "build-bundle"
PACKAGE = BUILD / "python/reshard"
JOBS = os.environ.get("RESHARD_JOBS", str(len(os.sched_getaffinity(0))))
TOTAL_SECONDS = 570

# The least ratio to its baseline, by the first word of a benchmark's name.
COPY_TARGETS = {"pack:": 0.85, "cast:": 0.85, "host": 0.9}
SWITCHES = [
    ("switch: Qwen2.5-7B, fp32 -> bf16", "dense", 1),
    ("switch: 10,000 tensors of 1 MiB", "experts", 3),
]
# CUDA never pulls and is blind to hosts, so the suite's other set-ups repeat these two.
CONFORMANCE = {
    "compiled plans, FP8 and LoRA": "*/Compiled.*/Staged",
    "transfers over NCCL": "*/Transfer.*/Staged",
    "transfers over NCCL and IPC": "*/Transfer.*/SplitStagedTwoHosts",
    "binding and faults": "-*/Transfer.*:*/Compiled.*",
}


class Checks:
    def __init__(self, on_double, only):
        self.on_double, self.only = on_double, only
        self.rows = []
        self.start = time.monotonic()
        folders = [PACKAGE.parent, ROOT / "test/python"]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "RESHARD_TEST_PLANS": str(BUNDLE / "conformance-plans"),
            "RESHARD_GPU_PLANS": str(BUNDLE / "gpu-plans"),
            "RESHARD_REHEARSE": "1" if on_double else "",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "WARN",
        }

    def program(self, name):
        return BUILD / "bin" / (f"{name}OnDouble" if self.on_double else name)

    def run(self, name, seconds, *command):
        """Returns what the command prints, or adds a failed row and returns None."""
        print(f"{name}...", file=sys.stderr, flush=True)
        seconds = max(1, min(seconds, TOTAL_SECONDS - (time.monotonic() - self.start)))
        log = BUILD / "logs" / f"{re.sub(r'[^a-z0-9]+', '-', name.lower())}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        # Unlike Python's own timeout, this one also ends the ranks that a command has started.
        limited = ["timeout", "--kill-after=5", f"{seconds:.0f}", *command]
        with log.open("w") as file:
            options = {"cwd": ROOT, "env": self.environment, "stderr": subprocess.STDOUT}
            status = subprocess.run(limited, stdout=file, **options).returncode
        output = log.read_text(errors="replace")
        if status == 0:
            return output
        print(*output.splitlines()[-30:], sep="\n", file=sys.stderr)
        why = f"stopped after {seconds:.0f} s" if status == 124 else f"exit status {status}"
        self.rows.append((name, "FAILED", f"{why}; see {log.relative_to(ROOT)}"))
        return None

    def build(self):
        gtest = BUILD / "googletest"
        programs = ["CudaTests", "CudaConformance", "CudaCopyBench"]
        targets = ["_C", *programs, *(self.program(name).name for name in programs)]
        settings = {
            "RESHARD_COMPILER": "OFF",
            "RESHARD_CUDA": "ON",
            "RESHARD_TESTS": "ON",
            "RESHARD_FLATC": BUNDLE / "flatc",
            "RESHARD_FLATBUFFERS_INCLUDE": BUNDLE / "include",
            "RESHARD_XXHASH_INCLUDE": BUNDLE / "include",
            "CMAKE_PREFIX_PATH": gtest / "installed",
            "Python_EXECUTABLE": sys.executable,
        }
        definitions = [f"-D{name}={value}" for name, value in settings.items()]
        steps = {
            "configure GoogleTest": ["-S", BUNDLE / "googletest", "-B", gtest, "-GNinja"],
            "build GoogleTest": ["--build", gtest, "-j", JOBS],
            "install GoogleTest": ["--install", gtest, "--prefix", gtest / "installed"],
            "configure": ["-S", ROOT, "-B", BUILD, "-GNinja", *definitions],
            "build": ["--build", BUILD, "-j", JOBS, "--target", *targets],
        }
        (BUNDLE / "flatc").chmod(0o755)
        if any(self.run(name, 400, "cmake", *step) is None for name, step in steps.items()):
            return False
        shutil.rmtree(PACKAGE, ignore_errors=True)
        built = shutil.ignore_patterns("bin", "*.so", "__pycache__")
        shutil.copytree(ROOT / "runtime/python/reshard", PACKAGE, ignore=built)
        shutil.copy(next((BUILD / "runtime").rglob("_C*.so")), PACKAGE)
        self.rows.append(("build", "passed", f"{time.monotonic() - self.start:.0f} s"))
        return True

    def run_if_chosen(self, name, seconds, *command):
        return self.run(name, seconds, *command) if self.only in name else None

    def test(self, name, seconds, *command):
        if (output := self.run_if_chosen(name, seconds, *command)) is None:
            return
        passed = re.findall(r"PASSED  \] (\d+)|(\d+) passed", output)
        skipped = re.findall(r"SKIPPED \] (\d+) test|(\d+) skipped", output)
        count = int("".join(passed[-1])) if passed else 0
        detail = f"tests: {count}" + (f", {''.join(skipped[-1])} skipped" if skipped else "")
        self.rows.append((name, "passed" if count else "FAILED", detail))

    def sanitize(self):
        name = "compute-sanitizer"
        if self.on_double or not shutil.which(name):
            self.rows.append((name, "skipped", "needs a GPU and that program on PATH"))
            return
        # One test makes an allocation fail on purpose.
        options = ["--error-exitcode=1", "--report-api-errors=no"]
        self.test(name, 60, name, *options, self.program("CudaTests"))

    def compare(self, name, ratio, target, detail):
        verdict = "rehearsed" if self.on_double else "met" if ratio >= target else "MISSED"
        self.rows.append((name, verdict, f"{ratio:.2f}x, target {target}x; {detail}"))

    def time_copies(self):
        mebibytes = "2" if self.on_double else "2048"
        output = self.run_if_chosen(
            "pack, cast and host copy", 45, self.program("CudaCopyBench"), mebibytes
        )
        for name, ours, ceiling in re.findall(r"(.+)\t(.+)\t(.+)", output or ""):
            detail = f"{float(ours):.1f} GB/s against {float(ceiling):.1f}"
            self.compare(name, float(ours) / float(ceiling), COPY_TARGETS[name.split()[0]], detail)

    def time_switches(self):
        for name, plan, target in SWITCHES:
            arguments = ["cpu", f"{plan}-small"] if self.on_double else ["cuda:0", plan]
            output = self.run_if_chosen(
                name, 60, sys.executable, "test/cuda/bench_switch.py", *arguments
            )
            for ours, loop in re.findall(r"seconds: (\S+) (\S+)", output or ""):
                detail = f"{float(ours) * 1e3:.1f} ms against {float(loop) * 1e3:.1f} for copy_"
                self.compare(name, float(loop) / float(ours), target, detail)

    def run_all(self):
        """Those most likely to hang come last, so that they take no time from the rest."""
        self.test("kernel and device", 45, self.program("CudaTests"))
        self.time_copies()
        self.time_switches()
        self.sanitize()
        pytest = [sys.executable, "-m", "pytest", "test/python/test_cuda.py", "-k"]
        self.test("torch: one rank, and IPC", 90, *pytest, "not two_ranks and not two-ranks")
        self.test("torch: two NCCL ranks", 90, *pytest, "two_ranks or two-ranks")
        for name, pattern in CONFORMANCE.items():
            suite = [self.program("CudaConformance"), f"--gtest_filter={pattern}"]
            self.test(f"conformance: {name}", TOTAL_SECONDS, *suite)

    def table(self):
        width = max(len(name) for name, _, _ in self.rows)
        return "\n".join(f"{name:{width}}  {result:9}  {more}" for name, result, more in self.rows)


def describe_gpus():
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, capture_output=True, text=True)
    return done.stdout.strip() if done.returncode == 0 else ""


def main():
    parser = argparse.ArgumentParser(prog="tools/dev gpu", description=__doc__)
    parser.add_argument("--double", action="store_true", help="rehearse with no GPU")
    parser.add_argument("--only", default="", metavar="TEXT", help="rows whose names have TEXT")
    options = parser.parse_args()
    on_double = options.double
    if not BUNDLE.exists():
        sys.exit(f"{BUNDLE} is missing; make it with `tools/dev gpu-bundle` and bring it along")
    machine = "No GPU: the test double and the CPU, at tiny sizes" if on_double else describe_gpus()
    if not machine:
        sys.exit("nvidia-smi finds no GPU; `tools/dev gpu --double` rehearses without one")
    checks = Checks(on_double, options.only)
    if checks.build():
        checks.run_all()
    print(f"\n{machine}\n\n{checks.table()}")
    return int(any(result in ("FAILED", "MISSED") for _, result, _ in checks.rows))


if __name__ == "__main__":
    sys.exit(main())
