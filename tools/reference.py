"""Prints docs/dialect.md, from the TableGen descriptions of the ops and passes."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
LLVM = Path("/usr/lib/llvm-22")
# Tables of C++ types and lists of traits, which say nothing that the syntax does not.
NOISE = re.compile(
    r"^#### .*?(?=^##|\Z)|^(Traits|Interfaces|Syntax|<!--|\[TOC\])[^\n]*\n| \(::reshard[:\w]*\)",
    re.MULTILINE | re.DOTALL,
)


def generate(generator: str, source: str) -> str:
    command = [LLVM / "bin/mlir-tblgen", f"-I{LLVM}/include", f"-I{ROOT}", generator, ROOT / source]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def main() -> None:
    ops = generate("-gen-dialect-doc", "dialect/Ops.td").split("\n## Attributes")[0]
    passes = generate("-gen-pass-doc", "passes/Passes.td")
    text = NOISE.sub("", f"{ops}\n## Passes\n\n{passes}")
    text = re.sub(r"`` |custom<\w+>\(([^)]*)\)", r"\1", text)
    print("<!-- Generated from the .td files by `tools/dev reference`. -->\n")
    print(re.sub(r"\n{3,}", "\n\n", text).strip())


if __name__ == "__main__":
    main()
