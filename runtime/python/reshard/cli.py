"""The `reshard` command: `run`, `bench` and `doctor` need torch; the compiler does the rest."""

import importlib
import os
import sys

from reshard import __version__, _compiler
from reshard._compile import locate_config
from reshard._errors import Error

_TORCH_COMMANDS = {
    "run": "reshard.commands._run",
    "bench": "reshard.commands._bench",
    "doctor": "reshard.commands.doctor",
}
_MODEL_COMMANDS = ("compile", "suggest")
_SWITCHES = ("--json", "--locations", "--help", "-h")


def _with_local_model(arguments: list[str]) -> list[str]:
    """Replaces a hub id, which the compiler cannot fetch, by the path of its config."""
    result = list(arguments)
    for index in range(1, len(result)):
        previous = result[index - 1]
        is_value = previous.startswith("-") and "=" not in previous and previous not in _SWITCHES
        if not is_value and not result[index].startswith("-"):
            result[index] = locate_config(result[index])
            break
    return result


def main() -> int:
    arguments = sys.argv[1:]
    command = arguments[0] if arguments else ""
    if command == "--version":  # A build may have no compiler to ask.
        print(f"reshard {__version__}")
        return 0
    try:
        if command in _TORCH_COMMANDS:
            return importlib.import_module(_TORCH_COMMANDS[command]).main(arguments[1:]) or 0
        if command in _MODEL_COMMANDS:
            arguments = _with_local_model(arguments)
        os.execv(_compiler.executable(), ["reshard", *arguments])
    except Error as error:
        print(f"reshard: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
