"""Faults across hosts. RESHARD_FAULT_TRIALS sets the number of seeded trials."""

import gc
import os
import random
import signal
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import reshard
import torch.distributed as dist
from hosts import SWITCH_ADDRESS, Unavailable, make_hosts
from launcher import connect_store
from oracle import assert_same, tiny_config
from switching import Switch

RANKS, RANKS_PER_HOST = 6, 2
CONDUCTOR, SPARE = RANKS, RANKS + 1
STORE_PORT = 29400
TIMEOUT = 3
# Past the timeout, ranks take up to two seconds to agree on who was silent.
GRACE = 2 + 2
KINDS = [(fault, when) for when in ("during", "before") for fault in ("kill", "freeze", "cut")]


@dataclass(frozen=True)
class Trial:
    fault: str
    when: str
    victim: int
    delay: float

    @classmethod
    def seeded(cls, seed):
        draw = random.Random(seed)
        return cls(*KINDS[seed % len(KINDS)], draw.randrange(RANKS), draw.uniform(0.05, 0.4))

    @property
    def lost(self):
        """The ranks that the others can no longer reach."""
        host = self.victim // RANKS_PER_HOST
        on_host = {rank for rank in range(RANKS) if rank // RANKS_PER_HOST == host}
        return on_host if self.fault == "cut" else {self.victim}


def conduct(control, hosts, trial):
    """Keeps the ranks' store, on the network that they use, and causes and ends the fault."""
    hosts.enter("switch")
    store = dist.TCPStore(SWITCH_ADDRESS, STORE_PORT, is_master=True, wait_for_workers=False)
    control.set("store is up", "")
    control.wait([f"synced {rank}" for rank in range(RANKS)])
    victim, host = int(control.get(f"synced {trial.victim}")), trial.victim // RANKS_PER_HOST
    if trial.when == "during":
        control.set("go", "")
        time.sleep(trial.delay)
    if trial.fault == "cut":
        hosts.cut(host)
    else:
        os.kill(victim, signal.SIGKILL if trial.fault == "kill" else signal.SIGSTOP)
    control.set("go", "")

    running = set(range(RANKS)) - (set() if trial.fault == "cut" else trial.lost)
    control.wait([f"raised {rank}" for rank in running])
    if trial.fault == "cut":
        hosts.mend(host)
    elif trial.fault == "freeze":
        os.kill(victim, signal.SIGCONT)
        control.wait([f"raised {trial.victim}"])
    control.set("repaired", "")
    control.wait([f"recovered {rank}" for rank in range(RANKS)])
    del store


def bind(switch, rank, train, rollout):
    store = dist.TCPStore(SWITCH_ADDRESS, STORE_PORT, timeout=timedelta(seconds=60))
    return reshard.Executor(
        switch.plan, train=train, rollout=rollout, store=store, rank=rank, timeout=TIMEOUT
    )


def meet(control, name, rank, value=""):
    control.set(f"{name} {rank}", str(value))
    control.wait([f"{name} {other}" for other in range(RANKS)])


def held():
    """Descriptors and shared mappings."""
    shared = Path("/proc/self/maps").read_text().count(" rw-s ")
    return len(os.listdir("/proc/self/fd")), shared


def suffer(control, switch, rank, trial, train, rollout):
    """Runs until the fault, and returns how long the failing run took."""
    meet(control, "ready", rank)
    with bind(switch, rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 1)
        control.set(f"synced {rank}", str(os.getpid()))
        control.wait(["go"])
        with pytest.raises(reshard.Error) as caught:
            for version in range(2, 10_000):
                start = time.monotonic()
                executor.run(version)
        seconds, error = time.monotonic() - start, caught.value
        assert error.kind in ("peer", "timeout"), repr(error)
        assert executor.version == (version - 1 if error.weights_intact else None)
    assert_same(train, switch.source(rank, 1))
    with pytest.raises(ChildProcessError):
        os.waitpid(-1, os.WNOHANG)
    if rank not in trial.lost:
        assert trial.lost & set(error.peers), f"{error!r} blames {error.peers}"
        assert error.weights_intact or trial.when == "during"
    if rank not in trial.lost or trial.fault == "cut":
        assert seconds < TIMEOUT + GRACE
    control.set(f"raised {rank}", "")
    return None if rank in trial.lost else seconds


def recover(control, switch, rank, train, rollout):
    control.wait(["repaired"])
    meet(control, "back", rank)
    with bind(switch, rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 2, verify=True)
        meet(control, "recovered", rank)


def take_part(rank, switch, hosts, trial):
    # This connection was made outside the namespaces, so no fault touches it.
    control = connect_store()
    if rank == CONDUCTOR:
        return conduct(control, hosts, trial)
    is_spare = rank == SPARE
    rank = trial.victim if is_spare else rank
    hosts.enter(rank // RANKS_PER_HOST)
    train, rollout = switch.tensors(rank)
    control.wait(["store is up"])
    before = held()
    seconds = None if is_spare else suffer(control, switch, rank, trial, train, rollout)

    recover(control, switch, rank, train, rollout)
    # A request that a cut link held up ends when the link is back.
    deadline = time.monotonic() + 30
    while held() != before:
        assert time.monotonic() < deadline, f"holds {held()}, not {before}"
        gc.collect()  # Tracebacks refer to the test's own connections to the store.
        time.sleep(0.1)
    return seconds


@pytest.fixture(scope="module")
def switch():
    config = tiny_config(hidden_size=128, intermediate_size=512, head_dim=32, vocab_size=1000)
    cluster = {"ranks_per_host": RANKS_PER_HOST}
    return Switch(config, "fsdp2:dp=6", "vllm:tp=2,replicas=3", cluster=cluster, staging="128KiB")


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESHARD_FAULT_TRIALS", "3"))))
def test_survivors_raise_and_a_new_executor_syncs(switch, seed):
    trial = Trial.seeded(seed)
    killed = [trial.victim] if trial.fault == "kill" else []
    try:
        # Slow links make the transfer most of a run, so that is where faults land.
        with make_hosts(RANKS // RANKS_PER_HOST, bytes_per_second=10e6) as hosts:
            seconds = switch.launch(take_part, hosts, trial, extra=1 + len(killed), doomed=killed)
    except Unavailable as reason:
        pytest.skip(str(reason))
    print(f"{trial}: the last survivor raised after {max(filter(None, seconds)):.2f} s")
