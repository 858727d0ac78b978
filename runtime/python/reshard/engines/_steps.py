"""The steps of a call to servers. All ranks take each step, and learn how it went on all."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from reshard._errors import Error
from reshard.engines._agreement import Agreement
from reshard.engines._faults import TRAINER, Fault
from reshard.engines._fleet import Command, is_unbound, is_whole
from reshard.engines._meeting import Meeting
from reshard.engines._receiver import Reply
from reshard.engines._server import InFlight, Server


@dataclass
class Outcome:
    faults: list[Fault] = field(default_factory=list)
    # Whether some engine may no longer have the weights that it had.
    changed: bool = False
    # Whether some worker has been restarted, or some executor has failed.
    unbound: bool = False
    # The ranks of workers that a background sync has not reached.
    absent: list[int] = field(default_factory=list)

    def __ior__(self, other: "Outcome") -> "Outcome":
        self.faults += other.faults
        self.changed |= other.changed
        self.unbound |= other.unbound
        self.absent += other.absent
        return self


def reopen(
    server: Server, states: list[Reply], stamp: str, version: int | None, generates: bool
) -> None:
    """After a sync that has left the server whole."""
    if states[0]["stamp"] == stamp:
        server.set_version(version)
    if generates and all(state["awake"] for state in states):
        server.resume()
    elif generates:
        server.resume_when_woken()


class Steps:
    def __init__(self, meeting: Meeting, in_flight: InFlight) -> None:
        self._meeting, self._fleet, self._in_flight = meeting, meeting.fleet, in_flight
        self._agreement = Agreement(meeting.store, meeting.rank, meeting.size)
        # What each of this rank's servers last said of its workers.
        self._states: dict[str, list[Reply]] = {}
        # After a round has failed, the ranks finish the call each by itself.
        self._is_alone = False
        # The command that the servers are carrying out beside the trainer.
        self._running: Command | None = None

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self._is_alone = False
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Error) and not self._is_alone:
                self._is_alone = True
                self._agreement.abandon()
            raise

    def watch(self) -> None:
        if self._running is not None:
            self._running.watch()

    def prepare(self, own: Outcome, **arguments: Any) -> Outcome:
        """Makes sure that all will take part, before any is paused."""
        self._states, faults = self._fleet.ask("prepare", arguments, self._fleet.timeout)
        for states in self._states.values():
            is_torn = not is_whole(states) and any(state["awake"] for state in states)
            own |= Outcome([], is_torn, is_unbound(states))
        own.faults += faults
        return self.agree(own)

    def pause(self) -> Outcome:
        return self.agree(Outcome(self._pause(list(self._fleet.servers), self._in_flight)))

    def together(
        self, command: str, arguments: Callable[[str], Any], work: Callable[[], object]
    ) -> Outcome:
        """Does this rank's part of a collective call, while its servers do theirs."""
        fleet, before, own = self._fleet, self._states, Outcome()
        running = fleet.tell(command, {name: arguments(name) for name in fleet.remote})
        may_have_written = True
        try:
            self._running = running
            work()
        except Exception as error:
            own.faults.append(Fault.of(TRAINER, error))
            own.changed = may_have_written = not getattr(error, "weights_intact", True)
        except BaseException:
            self._give_up(running, before if command == "sync" else {})
            raise
        finally:
            self._running = None
        # All ranks learn of a loss at once, and none then waits long for a server.
        is_lost = any(fault.is_loss for fault in own.faults)
        self._states, faults = running.finish(fleet.grace if is_lost else fleet.timeout)
        if command == "sync":  # One whose request was lost may well be there, and can resume.
            silent: dict[str, Any] = {name: {} for name in fleet.remote if name not in self._states}
            self._states |= fleet.tell("state", silent).finish(fleet.grace)[0]
        if fleet.local and fleet.local.receiver:
            self._states[fleet.local.name] = [fleet.local.receiver.state()]
        own.faults += faults
        own.unbound = any(fault.is_loss for fault in own.faults)
        for name in fleet.servers if command == "sync" else ():
            now = self._states.get(name)
            own.changed |= (
                may_have_written if now is None else _stamps(now) != _stamps(before[name])
            )
        return self.agree(own, 4 * fleet.grace if is_lost else None)

    def resume(self, stamp: str, version: int | None, generates: bool) -> Outcome:
        """Labels the servers that have the weights of `stamp`, even if they stay paused."""

        def resume(server: Server) -> None:
            reopen(server, self._states[server.name], stamp, version, generates)

        whole = [name for name, states in self._states.items() if is_whole(states)]
        return self.agree(Outcome(self._fleet.each(resume, whole)))

    def leave(self, work: Callable[[], object], waits: bool) -> Outcome:
        """Puts the servers to sleep that share a device, while `work` reloads the trainer."""
        fleet, places = self._fleet, self._meeting.places
        sleeping = [name for name, own in places.items() if any(place.sleeps for place in own)]
        sleepers = [name for name in sleeping if name in fleet.servers]
        # Another rank may still be generating.
        if sleeping and waits and (met := self.agree(Outcome())).faults:
            return met
        refused = self._pause(sleepers, self._in_flight if waits else "abort")
        # The rollout is over, so requests that will not end must not keep the trainer out.
        own = Outcome(self._pause([fault.source for fault in refused], "abort"))
        told = set(fleet.remote) - {fault.source for fault in own.faults}
        running = fleet.tell("exit_rollout", {name: {"sleeps": name in sleepers} for name in told})
        try:
            work()
            if fleet.local and fleet.local.receiver and fleet.local.name in sleepers:
                fleet.local.receiver.sleep()
        except Exception as error:
            own.faults.append(Fault.of(TRAINER, error))
        # A server that stays awake has nothing to do here, so its fault can wait for the next sync.
        faults = running.finish(fleet.timeout if sleepers else fleet.grace)[1]
        own.faults += [fault for fault in faults if fault.source in sleepers]
        slept = set(sleepers) - {fault.source for fault in own.faults}
        own.faults += fleet.each(lambda server: server.note_sleep(), slept)
        return self.agree(own) if sleeping and waits else own

    def _give_up(self, running: Command, before: dict[str, list[Reply]]) -> None:
        """After an interruption, resumes the servers if it came before the first write."""
        self._is_alone = True
        self._agreement.abandon()
        self._states = running.finish(self._fleet.grace)[0] if before else {}
        if all(_stamps(now) == _stamps(before[name]) for name, now in self._states.items()):
            self.resume("interrupted", None, generates=True)

    def _pause(self, names: list[str], in_flight: InFlight) -> list[Fault]:
        return self._fleet.each(lambda server: server.pause(in_flight), names)

    def agree(self, own: Outcome, seconds: float | None = None) -> Outcome:
        """All ranks' outcomes, as one."""
        if self._is_alone:
            return own
        # A rank may itself be waiting for a server, for as long as the timeout.
        seconds = seconds or self._fleet.timeout + 2 * self._fleet.grace
        try:
            shared = self._agreement.share([vars(own)] if own != Outcome() else [], seconds)
        except Error as error:
            self._is_alone = True
            return Outcome([*own.faults, Fault.of(TRAINER, error)], own.changed, unbound=True)
        outcome = Outcome()
        for each in shared:
            outcome |= Outcome(**each | {"faults": [Fault(*fault) for fault in each["faults"]]})
        return outcome


def _stamps(states: list[Reply]) -> list[tuple[str | None, int]]:
    return [(state["stamp"], state["updates"]) for state in states]
