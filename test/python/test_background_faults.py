"""Versions flow while processes are killed or frozen, and links are cut.

RESHARD_FAULT_VERSIONS sets how many, and RESHARD_FAULT_SEED which faults.
"""

import contextlib
import functools
import gc
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import reshard
import torch.distributed as dist
from hosts import SWITCH_ADDRESS, Unavailable, make_hosts
from launcher import Launch, connect_store
from oracle import assert_same, assign, make_checkpoint, tiny_config
from stepping import Stepping

pytestmark = pytest.mark.any_device

VERSIONS = int(os.environ.get("RESHARD_FAULT_VERSIONS", 30))
CONFIG = tiny_config(hidden_size=128, intermediate_size=512, head_dim=32, vocab_size=1000)
# The trainer has a host, two engines share one, and the third has its own.
TRAINERS, ENGINES, HOSTS = (0, 1), ((2, 3), (4, 5), (6, 7)), (0, 0, 1, 1, 1, 1, 2, 2)
# The others live throughout, so that a leak would show.
MORTAL = (1, 2, 3, 7)
STORE_PORT, TIMEOUT = 29400, 2


class Mixed(Stepping):
    def checkpoint(self, version):
        """Now and then everything changes, so that faults also hit whole transfers."""
        return super().checkpoint(version) if version % 9 else make_checkpoint(CONFIG, version)


def usage():
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))


def bindings(rank, switch, **side):
    """A new executor each time that the last has failed."""
    while True:
        try:
            store = dist.TCPStore(SWITCH_ADDRESS, STORE_PORT, timeout=timedelta(seconds=TIMEOUT))
            executor = reshard.Executor(
                switch.plan, **side, store=store, rank=rank, timeout=TIMEOUT
            )
        except (reshard.Error, dist.DistError):
            continue
        with executor:
            yield executor


def train(rank, switch, control, note):
    tensors = switch.source(rank, 0)
    for executor in bindings(rank, switch, train=tensors):
        version = control.add("version", 0)
        with contextlib.suppress(reshard.Error):
            while True:
                version += 1
                assign(tensors, switch.source(rank, version))
                pending = executor.start(version)
                if rank == 0:
                    control.add("version", 1)
                pending.commit()
                note(executor)


def serve(rank, switch, control, note):
    tensors, draw = switch.tensors(rank)[1], random.Random(rank // 2)
    expected, held = functools.lru_cache(2)(lambda v: switch.expected(rank, v)), None
    for executor in bindings(rank, switch, rollout=tensors):
        while not executor._native.has_failed:
            pending = executor.start()
            time.sleep(draw.choice([0, 0, 0, 0.1]))
            if held is not None:
                assert_same(tensors, expected(held))
            try:
                pending.commit()
                held = executor.version
                note(executor)
            except reshard.Error as error:
                assert error.kind in ("peer", "timeout"), repr(error)
                # Only the loss of its own other rank, in the midst of writing, can do this.
                if not error.weights_intact:
                    assert executor._native.has_failed and error.peers == [rank ^ 1]
                    held = None
            if held is not None:
                assert_same(tensors, expected(held))


def take_part(rank, switch, hosts):
    control = connect_store()  # Made outside the namespaces, so no fault touches it.
    hosts.enter(HOSTS[rank])
    gc.freeze()

    def note(executor):
        entry = [executor._native.key_prefix, executor.version, *usage()]
        control.append(f"log {rank}", json.dumps(entry) + "\n")

    (train if rank in TRAINERS else serve)(rank, switch, control, note)


class Conductor:
    def __init__(self, launch, hosts):
        self.launch, self.hosts = launch, hosts
        self.draw = random.Random(int(os.environ.get("RESHARD_FAULT_SEED", 0)))

    def log(self, rank):
        self.launch.store.append(f"log {rank}", "")
        return [json.loads(line) for line in self.launch.store.get(f"log {rank}").splitlines()]

    def wait_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            self.launch.check()
            assert time.monotonic() < deadline, "the versions have stopped"
            time.sleep(0.02)

    def version(self):
        return self.launch.store.add("version", 0)

    def await_all(self, version):
        ranks = range(len(HOSTS))
        self.wait_until(lambda: all(any(e[1] >= version for e in self.log(r)) for r in ranks))

    def strike(self, fault):
        """Freezes and cuts last from a moment to well past the timeout."""
        time.sleep(self.draw.uniform(0, 0.2))
        seconds = self.draw.choice([0.2, 0.6, 1.5]) * TIMEOUT
        if fault == "kill":
            self.launch.restart(self.draw.choice(MORTAL))
        elif fault == "freeze":
            pid = self.launch.processes[self.draw.randrange(len(HOSTS))].pid
            os.kill(pid, signal.SIGSTOP)
            time.sleep(seconds)
            os.kill(pid, signal.SIGCONT)
        else:
            self.hosts.cut(host := self.draw.choice(HOSTS))
            time.sleep(seconds)
            self.hosts.mend(host)

    def run(self):
        self.await_all(3)
        faults = []
        while self.version() < VERSIONS or len(faults) < 3:
            faults.append(("kill", "freeze", "cut")[len(faults) % 3])
            self.strike(faults[-1])
            due = self.version() + self.draw.randint(1, 3)
            self.wait_until(lambda due=due: self.version() >= due)
        self.await_all(self.version() + 3)
        return faults


def assert_in_step(first, second):
    """Within each binding, but for the last commit that a rank was killed in or failed."""
    for prefix in {entry[0] for entry in first + second}:
        one, other = ([e[1] for e in log if e[0] == prefix] for log in (first, second))
        assert one == sorted(one) and abs(len(one) - len(other)) <= 1
        assert all(a == b for a, b in zip(one, other, strict=False))


def open_store(hosts):
    hosts.enter("switch")
    return dist.TCPStore(SWITCH_ADDRESS, STORE_PORT, is_master=True, wait_for_workers=False)


@pytest.mark.timeout(300 + 3 * VERSIONS)
def test_each_engine_always_holds_one_version(monkeypatch):
    switch = Mixed(CONFIG, "fsdp2:dp=2", "vllm:tp=2,replicas=3")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # `enter` changes it for the whole process.
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(make_hosts(3, bytes_per_second=20e6))
        except Unavailable as reason:
            pytest.skip(str(reason))
        with ThreadPoolExecutor(1) as thread:
            store = thread.submit(open_store, hosts).result()
        launch = stack.enter_context(Launch(take_part, len(HOSTS), switch, hosts, group=False))
        conductor = Conductor(launch, hosts)
        faults = conductor.run()
        logs = [conductor.log(rank) for rank in range(len(HOSTS))]
    del store

    for first, second in ENGINES:
        assert_in_step(logs[first], logs[second])
    growth = []
    for rank in set(range(len(HOSTS))) - set(MORTAL):
        # Connections come and go, so the least of a few counts.
        early, late = (
            [min(column) for column in zip(*(entry[2:] for entry in entries), strict=True)]
            for entries in (logs[rank][2:6], logs[rank][-3:])
        )
        growth.append([after - before for before, after in zip(early, late, strict=True)])
    memory, descriptors, threads = map(max, zip(*growth, strict=True))
    print(
        f"{logs[0][-1][1]} versions, {len(faults)} faults; the engines committed "
        f"{[len(logs[first]) for first, _ in ENGINES]}; growth of at most "
        f"{memory / 2**20:.1f} MiB, {descriptors} descriptors and {threads} threads"
    )
    assert memory < 16 * 2**20 and descriptors <= 6 and threads <= 6
