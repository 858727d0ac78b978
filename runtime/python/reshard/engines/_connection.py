"""An executor that drives its servers too: it pauses them, syncs them, and lets them resume."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard._errors import Error
from reshard._executor import Executor, Stats
from reshard._tensors import Side
from reshard.engines._agreement import Agreement
from reshard.engines._find import by_name
from reshard.engines._fleet import GRACE_SECONDS, Answers, Fault, is_whole, merged
from reshard.engines._meeting import Meeting, Settings
from reshard.engines._receiver import Reply
from reshard.engines._server import Server
from reshard.trainers._factors import FactorsOf


class _Outcome(NamedTuple):
    """Of one step, over all ranks."""

    faults: list[Fault]
    # Whether some engine's weights are, or may be, not those of one sync.
    torn: bool = False
    # Whether some process needs a new executor.
    unbound: bool = False


class Connection(Executor):
    """What `connect` returns for servers. Every rank of the trainer makes every call."""

    def __init__(self, model: Side, engine: Any, optimizer: Any, settings: Settings) -> None:
        self._model, self._optimizer, self._settings = model, optimizer, settings
        # The servers that the last failure lay with.
        self.failed: list[str] = []
        self._is_closed = self._is_torn = self._is_bound = self._must_rebind = False
        self._syncs = 0
        self._connect(by_name(engine))

    @property
    def servers(self) -> list[str]:
        return list(self._meeting.names)

    def drop(self, servers: Any) -> None:
        """Carries on without these servers, which may be dead. Collective."""
        given = servers if isinstance(servers, list | tuple) else [servers]
        names = {n for each in given for n in ([each] if each in self.servers else by_name(each))}
        if unknown := sorted(names - set(self.servers)):
            raise Error(f"{unknown[0]} is none of the servers, which are {self.servers}")
        if names == set(self.servers):
            raise Error("that would leave no server; add another first, or close the executor")
        self._reconnect({n: e for n, e in self._meeting.engines.items() if n not in names})

    def add(self, servers: Any) -> None:
        """Takes further servers, or dropped ones, into the next sync. Collective."""
        self._reconnect(self._meeting.engines | by_name(servers))

    def run(self, version: int | None = None, verify: bool = False, trace: bool = False) -> Stats:
        return self._sync(
            False, version, verify, lambda: Executor.run(self, version, verify, trace)
        )

    def enter_rollout(self, version: int | None = None, verify: bool = False) -> Stats:
        if self.phase == "rollout":
            raise Error("the executor is already in a rollout; call exit_rollout first")
        return self._sync(
            True, version, verify, lambda: Executor.enter_rollout(self, version, verify)
        )

    def audit(self) -> None:
        self._prepare(wakes=False, audits=True)
        local = self._local.worker.as_loaded if self._local else contextlib.nullcontext

        def work() -> None:
            with local():
                Executor.audit(self)

        self._settle(self._together("audit", self._for_remote({}), work)[1].faults)

    def exit_rollout(self) -> None:
        if os.getpid() == self._pid:
            self._leave(lambda: Executor.exit_rollout(self), waits=True)

    @property
    def version(self) -> int | None:
        return None if self._is_torn else self._version

    def close(self) -> None:
        """Leaves the servers as they are, apart from freeing their staging."""
        if os.getpid() == self._pid and not self._is_closed:
            self._is_closed = True
            self._unbind()

    # Binding.

    def _connect(self, engines: dict[str, Any]) -> None:
        meeting = Meeting(self._model, self._optimizer, engines, self._settings, self._blame)
        meeting.hold()
        self._meeting, self._fleet = meeting, meeting.fleet
        self._local = meeting.fleet.local.receiver if meeting.fleet.local else None
        timeout = self._settings.timeout
        # A rank may itself be waiting for a server, for as long as the timeout.
        patience = timeout + 2 * min(timeout, GRACE_SECONDS)
        self._agreement = Agreement(meeting.store, meeting.rank, meeting.size, patience)
        self._version: int | None = None
        shared = {k: v for k, v in self._settings.executor.items() if k == "transport"}
        arguments = {
            name: {"places": meeting.places[name], "timeout": timeout, **shared}
            for name in self._for_remote({})
        }
        faults = self._together("join", arguments, self._bind)[1].faults
        if faults:
            self._unbind()
        self._settle(faults)

    def _bind(self) -> None:
        meeting, own = self._meeting, dict(self._settings.executor)
        with contextlib.ExitStack() as stack:
            if self._local and self._fleet.local:
                (place,) = meeting.places[self._fleet.local.name]
                own |= stack.enter_context(self._local.binding(meeting.plan, place.sleeps))
            Executor.__init__(
                self,
                meeting.plan,
                train=meeting.train,
                optimizer=self._optimizer,
                store=meeting.store,
                rank=meeting.rank,
                **own,
            )
            self._is_bound = True

    def _unbind(self) -> None:
        if self._is_bound:
            self._is_bound = False
            Executor.close(self)
        self._fleet.close()

    def _reconnect(self, engines: dict[str, Any]) -> None:
        if self._is_closed:
            raise Error("the executor is closed; make a new one")
        if self.phase == "rollout":
            raise Error("the servers can change only between rollouts; call exit_rollout first")
        self._unbind()
        try:
            self._connect(engines)
        except Error as error:
            error.weights_intact = not self._is_torn
            raise

    # The steps of a call.

    def _prepare(self, wakes: bool, audits: bool = False) -> None:
        """Makes sure that all will take part, before any is paused. Binds anew if it must."""
        if self._is_closed:
            raise Error("the executor is closed; make a new one")
        if not self._is_bound:
            self._reconnect(self._meeting.engines)
        arguments = {"wakes": wakes and self._meeting.wakes, "audits": audits}
        answers = self._fleet.ask("prepare", arguments, self._settings.timeout)
        if isinstance(self._meeting.train, FactorsOf):
            try:
                self._meeting.train.check()
            except Error as error:
                answers.faults.append(Fault.of("", error))
        replies = [reply for own in answers.replies.values() for reply in own]
        unbound = self._must_rebind or any(reply.get("result") is False for reply in replies)
        outcome = self._agree(_Outcome(answers.faults, unbound=unbound))
        self._settle(outcome.faults)
        if outcome.unbound:
            self._reconnect(self._meeting.engines)
            self._prepare(wakes, audits)

    def _sync(self, switch: bool, version: Any, verify: Any, call: Callable[[], Stats]) -> Stats:
        start = time.perf_counter()
        self._prepare(wakes=switch)
        ready = time.perf_counter()
        self._syncs += 1
        stamp = f"{self._meeting.id}/{self._syncs}"
        self._pause()
        paused = time.perf_counter()

        def work() -> Stats:
            with self._local.syncing(stamp) if self._local else contextlib.nullcontext():
                return call()

        # The trainer's ranks tell the servers the version as they meet.
        arguments = {"switch": switch, "stamp": stamp, "version": None, "verify": bool(verify)}
        stats, outcome, awake = self._together("sync", self._for_remote(arguments), work)
        self._is_torn = outcome.torn
        if not outcome.faults:
            self._version = self._native.version
        try:
            faults = self._resume(awake, None if outcome.faults else self._version)
            self._settle(outcome.faults + faults)
        except Error as error:
            if switch and self.phase == "rollout":
                self._turn_back(error)
            raise
        seconds = time.perf_counter() - start
        rest = seconds - (paused - start) - stats.seconds
        phases = {"check": ready - start, "pause": paused - ready, **stats.phases, "resume": rest}
        return dataclasses.replace(stats, seconds=seconds, phases=phases)

    def _pause(self) -> None:
        """If one server does not pause, the others resume."""
        in_flight, names = self._settings.in_flight, self._fleet.servers
        faults = self._agree(_Outcome(self._fleet.each(lambda s: s.pause(in_flight), names))).faults
        if faults:
            grace = min(self._settings.timeout, GRACE_SECONDS)
            answers = self._fleet.ask("prepare", {"wakes": True}, grace)
            self._settle(faults + self._resume(_awake(answers.replies), None))

    def _resume(self, awake: Mapping[str, bool], version: int | None) -> list[Fault]:
        """`awake` has the servers whose weights are whole. After a torn sync, none resumes."""

        def resume(server: Server) -> None:
            if version is not None:
                server.set_version(version)
            if awake[server.name]:
                server.resume()
            else:
                server.resume_when_woken()

        faults = self._fleet.each(resume, [] if self._is_torn else awake)
        return self._agree(_Outcome(faults)).faults

    def _leave(self, call: Callable[[], None], waits: bool) -> None:
        """Puts the servers to sleep that share a device, while `call` reloads the trainer."""
        if not self._is_bound:
            return call()
        places = self._meeting.places
        sleepers = [name for name in self._fleet.servers if any(p.sleeps for p in places[name])]
        any_sleeps = any(place.sleeps for own in places.values() for place in own)
        agrees = waits and any_sleeps and not self._agreement.is_broken
        if agrees:
            self._agreement.share([])  # Another rank may still be generating.
        in_flight = self._settings.in_flight if waits else "abort"
        faults = self._fleet.each(lambda server: server.pause(in_flight), sleepers)
        paused = self._fleet.servers.keys() - {fault.server for fault in faults}
        arguments = {
            name: {"sleeps": name in sleepers} for name in self._for_remote({}).keys() & paused
        }
        finish = self._fleet.tell("exit_rollout", arguments)
        try:
            call()
            if self._local and self._fleet.local and self._fleet.local.name in sleepers:
                self._local.sleep()
        except Error as error:
            faults.append(Fault.of("", error))
        faults += finish(self._settings.timeout).faults
        slept = set(sleepers) - {fault.server for fault in faults}
        faults += self._fleet.each(lambda server: server.note_sleep(), slept)
        # A server that stays awake has nothing to do here, so its fault can wait for the next sync.
        faults = [fault for fault in faults if fault.server in ("", *sleepers)]
        self._settle(self._agree(_Outcome(faults)).faults if agrees else faults)

    def _turn_back(self, error: BaseException) -> None:
        if os.getpid() == self._pid:
            turn = Executor._turn_back
            try:
                self._leave(lambda: turn(self, error), waits=isinstance(error, Exception))
            except Error:  # It must not hide the first one.
                turn(self, KeyboardInterrupt())

    # Working with the other ranks.

    def _for_remote(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: arguments for name, s in self._fleet.servers.items() if not s.receiver}

    def _together(
        self, command: str, arguments: Mapping[str, Any], work: Callable[[], Any]
    ) -> tuple[Any, _Outcome, dict[str, bool]]:
        """Does this rank's part of a collective call while its servers do theirs."""
        finish = self._fleet.tell(command, arguments)
        result, failure = None, None
        try:
            result = work()
        except Exception as error:
            failure = error
        except BaseException:
            self._agreement.is_broken = True
            raise
        is_lost = isinstance(failure, Error) and failure.kind in ("peer", "timeout")
        timeout = self._settings.timeout
        answers: Answers = finish(min(timeout, GRACE_SECONDS) if is_lost else timeout)
        if self._local and self._fleet.local:
            answers.replies[self._fleet.local.name] = [self._local.state()]
        torn = not all(map(is_whole, answers.replies.values()))
        # What a silent server holds is known only if the transfer never began.
        if len(answers.replies) < len(self._fleet.servers):
            torn |= not (isinstance(failure, Error) and failure.weights_intact)
        faults = answers.faults + ([Fault.of("", failure)] if failure else [])
        is_lost |= any(fault.kind in ("peer", "timeout") for fault in faults)
        own = _Outcome(faults, torn and command == "sync", is_lost)
        try:
            outcome = self._agree(own)
        except Error as error:
            self._is_torn |= own.torn
            raise merged([*faults, Fault.of("", error)], not self._is_torn) from failure
        self._must_rebind = outcome.unbound
        return result, outcome, _awake(answers.replies)

    def _agree(self, own: _Outcome) -> _Outcome:
        shared = self._agreement.share([own] if any(own) else [])
        faults = [Fault(*fault) for each in shared for fault in each[0]]
        return _Outcome(faults, any(each[1] for each in shared), any(each[2] for each in shared))

    def _settle(self, faults: list[Fault]) -> None:
        """Raises if there are faults, with the ranks of the servers that they lie with."""
        if not faults:
            return
        # A server that only repeats the trainer's error is not at fault.
        repeated = {fault.text for fault in faults if not fault.server}
        self._blame([fault.server for fault in faults if fault.text not in repeated])
        error = merged(faults, not self._is_torn)
        places = self._meeting.places
        error.peers = error.peers or sorted(p.rank for n in self.failed for p in places[n])
        raise error

    def _blame(self, names: list[str]) -> None:
        self.failed = [name for name in dict.fromkeys(names) if name]


def _awake(replies: Mapping[str, list[Reply]]) -> dict[str, bool]:
    """For each server with whole weights, whether all its memory is there."""
    return {
        name: all(state["awake"] for state in states)
        for name, states in replies.items()
        if is_whole(states)
    }
