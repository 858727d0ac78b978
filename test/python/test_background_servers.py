"""Background syncs through `connect`, on the toy engine."""

import os
import signal
import threading
import time

import pytest
import reshard
from test_servers import KEEP, Trainer, assert_serve, failure, on_first
from toy_servers import launch

pytestmark = pytest.mark.any_device

OPTIONS = KEEP | {"delta": True, "timeout": 6}


def syncs(rank, one, two):
    model = Trainer()
    with reshard.connect(model, [one, two][rank], **OPTIONS) as executor:
        executor.audit()
        pending = executor.start(model.become(1), verify=True)
        model.become(99)
        while not pending.ready():
            pass
        assert_serve([one, two], 0)
        assert "servers" in pending.commit().phases
        assert_serve([one, two], 1)
        assert executor.version == 1 and one.label == two.label == "1"
        assert executor.run(model.become(1)).bytes_sent < 1000
        with executor.rollout(model.become(2)):
            assert_serve([one, two], 2)
        model.become(3)
        assert failure(executor.audit, match="up").kind == "mismatch"

        on_first(two.refuse_next_pause)
        error = failure(executor.run, 3, match="two: .*will not pause")
        assert error.weights_intact and executor.failed == ["two"]
        assert_serve([one], 3)
        assert_serve([two], 2)

        on_first(lambda: one.call("fault", "raise"))
        assert not failure(executor.run, model.become(4), match="no room").weights_intact
        assert one.is_paused and executor.failed == ["one"] and executor.version is None
        assert_serve([two], 4)

        on_first(one.refuse_next_pause)
        assert not failure(executor.run, 4, match="will not pause").weights_intact
        on_first(lambda: one.lose_next("sync"))
        failure(executor.run, model.become(5), match="one: .*was lost")
        assert one.is_paused

        on_first(lambda: two.call("restart"))
        dropped = executor.start(model.become(6))
        executor.drop(two)
        failure(dropped.commit, match="later call")
        executor.add(two if rank else None)
        executor.run(model.become(7))
        assert_serve([one, two], 7)

        on_first(lambda: two.call("restart"))
        time.sleep(1)  # No real server is back before the trainer has seen it go.
        executor.run(model.become(8))
        assert_serve([one, two], 8)


def test_servers_pause_only_for_the_commit_and_each_by_itself():
    launch(syncs, {"one": 2, "two": 1})


def pauses_late(rank, one, two):
    model, pause, may_pause = Trainer(), one.pause, threading.Event()
    with reshard.connect(model, [one, two], **OPTIONS | {"timeout": 3}) as executor:
        one.pause = lambda in_flight: (may_pause.wait(), pause(in_flight))
        assert failure(executor.run, model.become(1), match="one: .*not answered").weights_intact
        pending = executor.start(model.become(2))
        while not pending.ready():
            pass
        may_pause.set()
        time.sleep(0.5)
        assert_serve([one], 0)
        pending.commit()
        assert_serve([one, two], 2)


def test_a_commit_that_was_given_up_takes_no_later_version():
    launch(pauses_late, {"one": 1, "two": 1})


def survives(rank, one, two):
    model = Trainer()
    with reshard.connect(model, [one, two], **OPTIONS | {"timeout": 4}) as executor:
        executor.run(model.become(1))
        victim = one.pids()[1]
        on_first(lambda: os.kill(victim, signal.SIGSTOP))
        error = failure(executor.run, model.become(2), match="one: the version has not reached")
        assert error.weights_intact and executor.failed == ["one"]
        assert_serve([two], 2)
        on_first(lambda: os.kill(victim, signal.SIGCONT))
        assert_serve([one], 1)
        executor.run(model.become(3))
        assert_serve([one, two], 3)

        on_first(lambda: os.kill(victim, signal.SIGKILL))
        for version in (4, 5):
            assert failure(executor.run, model.become(version), match="one: ").weights_intact
            assert_serve([two], version)
        executor.drop(executor.failed)
        executor.run(model.become(6))
        assert_serve([two], 6)


def test_a_frozen_or_dead_server_keeps_no_other_from_its_weights():
    launch(survives, {"one": 2, "two": 1})
