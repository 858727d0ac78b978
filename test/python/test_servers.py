"""The core that drives servers, on a toy engine. test/conformance has the real ones."""

import functools
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading

import emulator
import pytest
import reshard
import torch
import torch.distributed as dist
from launcher import run_ranks
from reshard._native import _C
from reshard.engines import _find, _store
from reshard.engines._releases import require
from reshard.layouts._checkpoints import checkpoints_of
from reshard.layouts._transit import encode_checkpoints
from toy_servers import COLS, ROWS, ToyServer, ToyWorker, device, launch, weights

MIB = 2**20
KEEP = {"exclude": "frozen", "timeout": 20, "staging": "1MiB"}


class Trainer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.decay = (torch.nn.Linear(COLS, ROWS, False, device()) for _ in range(2))
        self.become(0)

    def become(self, version):
        self.load_state_dict(weights(version))
        return version


def on_first(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def assert_serve(servers, version):
    def check():
        assert [server.serves(version) for server in servers] == [True] * len(servers)

    on_first(check)


def failure(call, *arguments, match):
    with pytest.raises(reshard.Error, match=match) as caught:
        call(*arguments)
    return caught.value


def syncs(rank, one, two):
    model = Trainer()
    # Each rank drives one of the servers.
    with reshard.connect(model, [one, two][rank], **KEEP) as executor:
        assert executor.servers == ["one", "two"]
        executor.audit()
        stats = executor.run(model.become(1), verify=True)
        assert stats.seconds == pytest.approx(sum(stats.phases.values()), rel=0.05)
        assert_serve([one, two], 1)
        with executor.rollout(model.become(2)):
            assert_serve([one, two], 2)
        assert_serve([one, two], 2)

        model.become(3)
        assert failure(executor.audit, match="up").kind == "mismatch"
        assert failure(executor.run, "x" if rank else 3, match="version is 'x'").weights_intact
        on_first(two.refuse_next_pause)
        error = failure(executor.run, 3, match="two: .*will not pause")
        assert error.weights_intact and executor.failed == ["two"] and error.peers == [4]
        assert executor.version == 2
        assert_serve([one, two], 2)

        for call in (executor.run, executor.enter_rollout):
            on_first(lambda: one.call("fault", "raise"))
            assert not failure(call, 3, match="no room to repack").weights_intact
            assert one.is_paused and two.is_paused and executor.failed == ["one"]
            assert not failure(executor.drop, "four", match="none of the servers").weights_intact
            assert executor.version is None and executor.phase == "train"
            executor.run(3)
            assert_serve([one, two], 3)
            assert executor.failed == []

        # With the runtime left waiting, these would each take the whole timeout.
        on_first(lambda: one.lose_next("sync"))
        error = failure(executor.run, model.become(4), match="one: .*was lost")
        assert error.weights_intact and error.kind == "peer" and executor.failed == ["one"]
        assert_serve([one, two], 3)
        on_first(lambda: two.lose_next("join"))
        assert failure(executor.run, match="two: .*was lost").kind == "peer"
        on_first(lambda: two.lose_next("exit_rollout"))
        for version in (4, 5):
            with executor.rollout(model.become(version)):
                assert_serve([one, two], version)
        executor.run()
        assert one.label == two.label == "None"
        failure(executor.add, None if rank else "ftp://server", match="no server's URL")

        on_first(lambda: two.call("restart"))
        executor.run(model.become(4))
        assert_serve([one, two], 4)
        with reshard.connect(model, one, **KEEP):
            assert failure(executor.run, match="one: another trainer").weights_intact
    failure(executor.run, match="closed")


@pytest.mark.any_device
def test_servers_are_synced_and_failures_leave_them_whole_or_paused():
    launch(syncs, {"one": 2, "two": 1})


def deaths(rank, one, two, three, four):
    model = Trainer()
    with reshard.connect(model, [one, two, three, four], **KEEP | {"timeout": 8}) as executor:
        executor.run(0)
        on_first(lambda: two.call("fault", "die"))
        error = failure(executor.enter_rollout, model.become(1), match="two: .*died")
        assert not error.weights_intact and executor.failed == ["two"]
        assert one.is_paused and one.label == "1"
        on_first(lambda: os.kill(four.pids()[0], signal.SIGKILL))
        failure(executor.drop, None if rank else two, match="four: .*died")
        executor.drop(executor.failed)
        executor.run(1)
        assert_serve([one, three], 1)

        on_first(lambda: os.kill(three.pids()[0], signal.SIGSTOP))
        error = failure(executor.run, model.become(2), match="three: it has not answered")
        assert error.weights_intact and error.kind == "timeout" and executor.failed == ["three"]
        assert_serve([one], 1)
        on_first(lambda: os.kill(three.pids()[0], signal.SIGCONT))
        executor.drop(executor.failed)
        assert executor.servers == ["one"] and executor.version == 1
        executor.add(three)
        executor.run(model.become(3))
        assert_serve([one, three], 3)


def test_dead_and_frozen_servers_are_dropped_and_rejoin():
    launch(deaths, dict.fromkeys(["one", "two", "three", "four"], 1))


def lost_ranks(rank, one, two):
    model = Trainer()
    with reshard.connect(model, [one, two][rank], **KEEP | {"timeout": 3}) as executor:
        for turn in range(2):
            if rank == turn:
                assert failure(executor.run, match=r"ranks \[1\] did not make").peers == [1]
            assert_serve([one, two], 0)
        executor.run(model.become(1))

        def interrupt(*_):
            raise KeyboardInterrupt

        if rank:
            executor._job.refresh = interrupt
            with pytest.raises(KeyboardInterrupt):
                executor.run()
        else:
            error = failure(executor.run, model.become(2), match="rank 1 was interrupted")
            assert error.weights_intact
        assert_serve([one, two], 1)


def test_a_late_or_interrupted_rank_leaves_no_server_paused():
    launch(lost_ranks, {"one": 1, "two": 1})


def names_on_two_hosts(rank):
    _find._host = lambda: rank
    return list(_find.Names(None).of(["localhost:8000/v1", "http://192.0.2.1"]))


def test_a_loopback_url_is_another_server_on_each_host():
    (own, shared), (other, same) = run_ranks(names_on_two_hosts, 2)
    assert own != other and shared == same


def shared_gpus(rank, one):
    model, gpu = Trainer(), torch.cuda.current_device()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.state[model.up.weight]["exp_avg"] = torch.ones(50 * MIB, device=device())
    options = KEEP | {"offload": "optimizer,weights"}
    with reshard.connect(model, one, optimizer, **options) as executor:
        assert _C.Plan(executor.plan.data).rollout.ranks in ([0, 1], [1, 0])
        executor.exit_rollout()
        for version in (1, 2):
            training = emulator.bytes_in_use(gpu)
            failure(executor.run, match="asleep")
            with executor.rollout(model.become(version)):
                assert_serve([one], version)
                # The cache's 256 MiB have come, and the optimizer's 200 have gone.
                assert 20 * MIB < emulator.bytes_in_use(gpu) - training < 70 * MIB
            assert one.is_paused and emulator.bytes_in_use(gpu) < training + 10 * MIB
        with pytest.raises(KeyError), executor.rollout(model.become(3)):
            raise KeyError
        assert one.is_paused and torch.equal(model.up.weight.cpu(), weights(3)["up.weight"])
    failure(lambda: reshard.connect(model, one, placement="separate"), match="shares the device")


def defaults(rank, one):
    model = Trainer()
    with reshard.connect(model, one, torch.optim.AdamW(model.parameters()), **KEEP) as executor:
        assert not _C.Plan(executor.plan.data).offloaded, "all fits"
        for version in (1, 2):
            with executor.rollout(model.become(version)):
                assert_serve([one], version)
            assert one.is_paused


@pytest.mark.emulated
@pytest.mark.any_device
@pytest.mark.parametrize("trainer", [shared_gpus, defaults])
def test_workers_on_the_trainers_gpus_sleep_between_rollouts(trainer):
    launch(
        trainer,
        {"one": 2},
        gpus=[0, 1, 1, 0],
        make=functools.partial(ToyWorker, cache_bytes=256 * MIB),
    )


class Deaf(ToyServer):
    """Its workers never see a command."""

    def __init__(self):
        self.name = "deaf"

    def send(self, command):
        pass


def test_workers_that_cannot_reach_the_store_are_named():
    error = failure(reshard.connect, Trainer(), Deaf(), match="deaf: .*127.0.0.1.*store_host=")
    assert error.weights_intact


def test_the_store_listens_on_one_address_and_takes_large_documents():
    assert _store.address_towards(["localhost", "0.0.0.0"]) == "127.0.0.1"
    store = _store.host_store("127.0.0.1", 10)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", store.port))
    data = os.urandom(9 * MIB)
    _store.put_bytes(store, "large", data)
    assert _store.get_bytes(_store.join_store("127.0.0.1", store.port, 10), "large") == data


def test_a_checkpoint_that_is_computed_is_not_sent_as_code():
    forms = checkpoints_of({"a": torch.ones(2)}, [lambda tensors: {"b": tensors["a"].exp()}])
    failure(encode_checkpoints, forms, match="computes b")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.path == "/version"
        self.send_response(200 if is_known else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"version": "0.10.2"} if is_known else {}).encode())

    def log_message(self, *_):
        pass


def test_urls_that_are_not_a_ready_server_are_named():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for engine, message in (
            (url, "vLLM 0.10.2 has no routes for weights; .*VLLM_SERVER_DEV_MODE=1"),
            (f"{url}/app", "neither vLLM nor SGLang"),
            ("http://127.0.0.1:port", "no server's URL"),
            ([url, Trainer()], "a Trainer beside servers"),
            ([], "expected a server's URL"),
        ):
            failure(reshard.connect, Trainer(), engine, match=message)
        server.shutdown()
    failure(reshard.connect, Trainer(), url, match=f"{url}: cannot reach it")


def test_an_adapter_names_what_its_package_lacks():
    with pytest.raises(ImportError, match="needs no_such_package, which is missing"):
        require("no_such_package", "1.0")
    with pytest.raises(reshard.Error, match=r"torch\.nn\.Absent, which torch 2.*torch==9"):
        require("torch", "9", "torch.nn:Absent")


def test_the_entry_point_that_every_vllm_process_loads_imports_no_torch():
    script = """if True:
        import importlib.metadata, sys
        (point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="reshard")
        point.load()()
        assert "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)
