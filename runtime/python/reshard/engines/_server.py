"""What the core needs from an engine as a whole, seen from the trainer."""

from abc import ABC, abstractmethod
from typing import Any, Literal

from reshard.engines._receiver import Receiver

InFlight = Literal["wait", "abort", "keep"]


def label_of(version: int | None) -> str:
    """New weights must not keep the old ones' label."""
    return "unversioned" if version is None else str(version)


class Server(ABC):
    """An engine that takes commands for its workers. Each call blocks, and raises if it fails."""

    # For messages. Of the ranks that give servers of one name, the first drives it.
    name: str
    # Where its workers run, if that may be another host.
    host: str | None = None
    # How many workers it has, if they do not know that themselves.
    workers = 1
    # False if nobody knows. A worker that cannot reply then raises, so as not to be missed.
    counts_workers = True
    # Set if its one worker is in this process.
    receiver: Receiver | None = None

    def check(self) -> None:  # noqa: B027
        """Raises, with a remedy, unless its workers will take commands."""

    def check_caller(self) -> None:  # noqa: B027
        """Raises if this thread must not wait for it. The other calls come on other threads."""

    @abstractmethod
    def send(self, command: dict[str, Any]) -> None:
        """Has every worker pass `command` to `Receiver.handle`, and waits for them."""

    @abstractmethod
    def pause(self, in_flight: InFlight) -> None:
        """Stops generating, and forgets what the old weights have computed."""

    @abstractmethod
    def resume(self) -> None:
        """Generates again. Its workers are awake, though it may not know yet."""

    def resume_when_woken(self) -> None:  # noqa: B027
        """Its weights are whole, but it has no cache. It generates once its owner gives it one."""

    def set_version(self, version: int | None) -> None:  # noqa: B027
        """Labels the weights that it now has."""

    def note_sleep(self) -> None:  # noqa: B027
        """Learns that its workers have gone to sleep."""
