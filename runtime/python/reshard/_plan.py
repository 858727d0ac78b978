"""A compiled plan."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reshard import _compiler
from reshard._errors import Error
from reshard._files import write_atomically


class Plan:
    """The bytes of a plan file. Equal plans have equal bytes."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Reads a plan, refusing one that is damaged or of a newer format."""
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise Error(f"cannot read {path}: {error.strerror}") from error
        # Binding validates the plan too, so a build without the compiler only finds out later.
        if _compiler.EXECUTABLE.exists():
            try:
                _compiler.call("verify", "--format-only", "-", stdin=data)
            except Error as error:
                raise Error(f"{path}: {error}") from None
        return cls(data)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.data)

    def verify(self) -> None:
        """Runs the checker, as every compile already has."""
        _compiler.call("verify", "-", stdin=self.data)

    def for_replicas(self, replicas: Iterable[int] | None) -> "Plan":
        """Compiles and checks the same switch for only these engines, or with None for all."""
        listed = "all" if replicas is None else ",".join(map(str, replicas))
        arguments = ("compile", "-", f"--replicas={listed}", "-o", "-")
        return Plan(_compiler.call(*arguments, stdin=self.data))

    def explain(self) -> dict[str, Any]:
        """What `reshard explain --json` prints."""
        report: dict[str, Any] = json.loads(
            _compiler.call("explain", "--json", "-", stdin=self.data)
        )
        return report

    def summary(self) -> str:
        """What `reshard explain` prints."""
        return _compiler.call("explain", "-", stdin=self.data).decode()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.data == other.data

    def __hash__(self) -> int:
        return hash(self.data)

    def __repr__(self) -> str:
        return f"<reshard.Plan of {len(self.data)} bytes>"
