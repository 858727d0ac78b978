"""A small engine behind the core's two interfaces. Its commands go through the launch's store."""

import json
import os
import signal
import time
import traceback

import devices
import torch
import torch.distributed as dist
from launcher import connect_store, run_ranks
from reshard.engines._receiver import Receiver
from reshard.engines._server import Server
from reshard.engines._worker import CACHE, WEIGHTS, Facts, Worker
from unmapping import UnmappingEngine

ROWS, COLS = 1024, 512
TRAINERS = 2


def device():
    return torch.device("cuda", torch.cuda.current_device()) if devices.on_cuda() else "cpu"


def weights(version):
    values = torch.randn(2, ROWS, COLS, generator=torch.Generator().manual_seed(version))
    return {"up.weight": values[0], "decay.weight": values[1]}


def expected(version, index, count):
    """What a worker holds. No sync writes `frozen`."""
    whole = weights(version)
    return {
        "up": whole["up.weight"].chunk(count)[index],
        "decay": whole["decay.weight"].neg(),
        "frozen": torch.full((4,), 7.0),
    }


class ToyWorker(Worker):
    def __init__(self, index, count, cache_bytes=0):
        super().__init__(index, count, torch.device(device()))
        first, self.cache_bytes, self.faults = expected(0, index, count), cache_bytes, []
        self.memory = {}
        if cache_bytes:
            cache = {"cache": torch.empty(cache_bytes, dtype=torch.uint8, device="meta")}
            for part, like in ((WEIGHTS, first), (CACHE, cache)):
                self.memory[part] = UnmappingEngine(like, self.device)
                self.memory[part].wake_weights()
            self.side = self.memory[WEIGHTS].weights
        else:
            self.side = {name: tensor.to(self.device).clone() for name, tensor in first.items()}
        self._restore(first)

    def facts(self):
        size = sum(tensor.nbytes for tensor in self.side.values())
        return Facts("toy", {}, bool(self.memory), size, self.cache_bytes)

    def load(self, pairs):
        for name, tensor in pairs:
            if name == "up.weight":
                self.side["up"].copy_(tensor.chunk(self.count)[self.index])
            elif name == "decay.weight":
                self.side["decay"].copy_(-tensor)

    def after_update(self):
        if self.faults and (fault := self.faults.pop()):
            if fault == "raise":
                raise ValueError("no room to repack")
            os.kill(os.getpid(), signal.SIGKILL)

    def wake(self, part):
        self.memory[part].wake_weights()
        self.asleep.remove(part)
        if part == WEIGHTS and self.whole:
            self._restore(self.saved)

    def sleep(self):
        if self.whole and WEIGHTS not in self.asleep:
            self.saved = {name: tensor.cpu() for name, tensor in self.side.items()}
        for part in self.memory.keys() - self.asleep:
            self.memory[part].sleep()
        self.asleep = {WEIGHTS, CACHE}

    def _restore(self, values):
        for name, tensor in values.items():
            self.side[name].copy_(tensor)

    def holds(self, version):
        wanted = expected(version, self.index, self.count)
        return all(torch.equal(self.side[name].cpu(), wanted[name]) for name in wanted)


def serve(name, index, count, make):
    store = connect_store()
    store.set(f"{name}/pid/{index}", str(os.getpid()))
    receiver = Receiver(make(index, count))
    for number in range(1, 1 << 30):
        while not store.check([f"{name}/{number}"]):
            time.sleep(0.002)
        call, argument = json.loads(store.get(f"{name}/{number}"))
        result = None
        if call == "command":
            receiver.handle(argument)
        elif call == "holds":
            result = receiver.worker.holds(argument)
        elif call == "fault" and index == count - 1:
            receiver.worker.faults.append(argument)
        elif call == "restart":
            receiver.close()
            receiver = Receiver(make(index, count))
        store.set(f"{name}/{number}/{index}", json.dumps(result))


class ToyServer(Server):
    def __init__(self, name, count):
        self.name, self._count, self._store = name, count, connect_store()

    def call(self, call, argument=None):
        store = connect_store()
        key = f"{self.name}/{store.add(f'{self.name}/calls', 1)}"
        store.set(key, json.dumps([call, argument]))
        keys = [f"{key}/{index}" for index in range(self._count)]
        while not store.check(keys):
            if any(_is_dead(pid) for pid in self.pids()):
                raise ConnectionError("a worker has died")
            time.sleep(0.002)
        return [json.loads(store.get(each)) for each in keys]

    def pids(self):
        return [int(self._store.get(f"{self.name}/pid/{i}")) for i in range(self._count)]

    def send(self, command):
        if self._store.delete_key(f"{self.name}/lose/{command['command']}"):
            raise ConnectionError("the request was lost")
        self.call("command", command)

    def lose_next(self, command):
        self._store.set(f"{self.name}/lose/{command}", "")

    def set_version(self, version):
        self._store.set(f"{self.name}/label", str(version))

    @property
    def label(self):
        return self._store.get(f"{self.name}/label").decode()

    def pause(self, in_flight):
        if self._store.delete_key(f"{self.name}/busy"):
            raise RuntimeError("it will not pause")
        self._store.set(f"{self.name}/paused", "")

    def resume(self):
        self._store.delete_key(f"{self.name}/paused")

    def refuse_next_pause(self):
        self._store.set(f"{self.name}/busy", "")

    @property
    def is_paused(self):
        return self._store.check([f"{self.name}/paused"])

    def serves(self, version):
        return not self.is_paused and all(self.call("holds", version))


def _is_dead(pid):
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def _process(rank, trainer, sizes, gpus, make):
    if devices.on_cuda():
        torch.cuda.set_device(gpus[rank] if gpus else rank)
    if rank >= TRAINERS:
        places = [(name, index, count) for name, count in sizes.items() for index in range(count)]
        try:
            serve(*places[rank - TRAINERS], make)
        finally:  # Nothing else waits for a worker, so it has to die where the trainer sees it.
            traceback.print_exc()
            os._exit(1)
    store = dist.PrefixStore("group", connect_store())
    dist.init_process_group("gloo", store=store, rank=rank, world_size=TRAINERS)
    return trainer(rank, *(ToyServer(name, count) for name, count in sizes.items()))


def launch(trainer, sizes, gpus=None, make=ToyWorker, timeout=120):
    """Runs `trainer(rank, *servers)` on two ranks. `sizes` has each server's number of workers."""
    count = TRAINERS + sum(sizes.values())
    arguments = (trainer, sizes, gpus, make)
    return run_ranks(
        _process, count, *arguments, group=False, doomed=range(TRAINERS, count), timeout=timeout
    )
