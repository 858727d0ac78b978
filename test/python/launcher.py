"""Runs a function on several ranks, each in a process of its own.

    def worker(rank, plan):  # at the top level of a module, so that a child can import it
        return rank

    assert run_ranks(worker, 2, plan) == [0, 1]

Ranks are forked from a server that has imported torch, so a launch costs milliseconds.
"""

import multiprocessing
import os
import pickle
import socket
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import devices
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch.distributed.fsdp", "torch.distributed.tensor"])
_store_port = None


class RankFailure(AssertionError):
    pass


def connect_store():
    """In a rank: a new connection to the store that this launch shares."""
    return dist.TCPStore("127.0.0.1", _store_port, timeout=timedelta(seconds=60))


def run_ranks(function, count, *args, timeout=120, group=True, doomed=(), per_gpu=1):
    """Returns [function(rank, *args) for each rank], or raises the first failure.

    With `group`, the ranks form the default process group. Ranks in `doomed` may die or freeze:
    nothing waits for them, and their result is None. If the test runs on CUDA, `per_gpu`
    consecutive processes have the same current GPU. No child outlives the call.
    """
    with Launch(function, count, *args, group=group, per_gpu=per_gpu) as launch:
        return _collect(launch.processes, launch.pipes, doomed, timeout)


class Launch:
    """The processes of `run_ranks`, for a test that acts on them while they run."""

    def __init__(self, function, count, *args, group=True, per_gpu=1):
        listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self._setting = (count if group else None, per_gpu, port, dict(os.environ))
        self._work, self._count = (function, args), count
        self.processes, self.pipes = [], []

    def __enter__(self):
        try:
            for rank in range(self._count):
                process, pipe = self._start(rank)
                self.processes.append(process)
                self.pipes.append(pipe)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._end(range(len(self.processes)))
        del self.store

    def restart(self, rank):
        self._end([rank])
        self.processes[rank], self.pipes[rank] = self._start(rank)

    def check(self):
        """For ranks that are meant to go on for ever: raises the first failure."""
        if wait(self.pipes, 0):
            _collect(self.processes, self.pipes, (), 0)

    def _start(self, rank):
        pipe, child_pipe = _context.Pipe()
        arguments = (child_pipe, (rank, *self._setting), *self._work)
        process = _context.Process(target=_main, args=arguments)
        process.start()
        child_pipe.close()
        return process, pipe

    def _end(self, ranks):
        for rank in ranks:
            self.processes[rank].kill()
        for rank in ranks:
            self.processes[rank].join()
            self.pipes[rank].close()


def _collect(processes, pipes, doomed, timeout):
    deadline = time.monotonic() + timeout
    results = [None] * len(pipes)
    pending = {pipe: rank for rank, pipe in enumerate(pipes) if rank not in doomed}
    while pending:
        ready = wait(pending, max(0, deadline - time.monotonic()))
        if not ready:
            raise RankFailure(f"ranks {sorted(pending.values())} still ran after {timeout} s")
        failures = []
        for pipe in ready:
            rank = pending.pop(pipe)
            try:
                failed_at, results[rank] = pickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join()
                failures.append((0, f"rank {rank} died with exit code {processes[rank].exitcode}"))
                continue
            if failed_at is not None:
                failures.append((failed_at, f"rank {rank} failed:\n{results[rank]}"))
        if failures:
            raise RankFailure(min(failures)[1])
    return results


def _main(pipe, setting, function, args):
    global _store_port
    rank, group_size, per_gpu, _store_port, environment = setting
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        if devices.on_cuda():
            torch.cuda.set_device(devices.gpu_of(rank // per_gpu))
        if group_size:
            backend = "cpu:gloo,cuda:nccl" if devices.on_cuda() else "gloo"
            store = dist.PrefixStore("group", connect_store())
            dist.init_process_group(backend, store=store, rank=rank, world_size=group_size)
        # Plain pickle copies tensors; the pipe's own pickler would share their memory.
        report = pickle.dumps((None, function(rank, *args)))
    except BaseException:
        report = pickle.dumps((time.monotonic(), traceback.format_exc()))
    pipe.send_bytes(report)
    # Stay until the parent ends the launch: a rank that left early would look dead to its peers.
    pipe.poll(None)
