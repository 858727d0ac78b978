"""From what servers and ranks report to one error, and to the servers that it lies with."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard._errors import Error, Kind
from reshard._job import as_refusal

TRAINER = ""


class Fault(NamedTuple):
    # A server's name, or TRAINER.
    source: str
    text: str
    kind: Kind
    peers: list[int]
    # False if the source may only be passing on what the runtime told all processes.
    is_own: bool = True

    @classmethod
    def of(cls, source: str, cause: Exception) -> "Fault":
        error = as_refusal(cause, "peer" if source else "input")
        return cls(source, str(error), error.kind, error.peers)

    @property
    def is_loss(self) -> bool:
        """Whether executors cannot be used after it."""
        return self.kind in ("peer", "timeout")


def at_fault(faults: list[Fault], owners: Mapping[int, str]) -> list[str]:
    """`owners` has the server of each rank that no trainer shares."""
    repeated = {fault.text for fault in faults if fault.source == TRAINER}
    names = [f.source for f in faults if f.is_own or not (f.is_loss or f.text in repeated)]
    names += [owners[peer] for fault in faults for peer in fault.peers if peer in owners]
    return [name for name in dict.fromkeys(names) if name != TRAINER]


def merged(faults: Iterable[Fault], blamed: list[str]) -> Error:
    """One error, with each cause once, after the servers that it lies with."""
    # One that only saw another fail knows less about the cause.
    faults = sorted(faults, key=lambda fault: (fault.is_loss, fault.source not in blamed))
    causes: dict[str, dict[str, None]] = {}
    for fault in faults:
        sources = causes.setdefault(fault.text, {})
        sources |= {fault.source: None} if fault.source in blamed else {}
    lines = [f"{', '.join(names)}: {text}" if names else text for text, names in causes.items()]
    if silent := [name for name in blamed if not any(name in names for names in causes.values())]:
        lines.append(f"the fault lies with {', '.join(silent)}")
    peers = sorted({peer for fault in faults for peer in fault.peers})
    return Error("\n  ".join(lines), faults[0].kind, peers)
