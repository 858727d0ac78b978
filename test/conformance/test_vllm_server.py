"""reshard.connect to a real `vllm serve`, from two FSDP2 ranks."""

import contextlib
import multiprocessing
import os
import re
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest
import real_models
import reshard
import serving
import torch
import torch.distributed as dist
from launcher import run_ranks
from serving import BACKEND, call, server_tokens, trainer_tokens

TP2 = ("--tensor-parallel-size", 2)
# Every test starts new trainers, which would each spend seconds on imports.
multiprocessing.set_forkserver_preload(
    ["pytest", "torch.distributed.fsdp", "transformers.models.qwen2.modeling_qwen2"]
)


def trainer(kind="dense", **changes):
    model = real_models.shard(serving.build(kind, **changes))
    return model, torch.optim.AdamW(model.parameters(), 0.02)


def on_first(work):
    """The other ranks wait, so that none starts a sync meanwhile."""
    result = [work() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(result)
    return result[0]


def assert_serves(url, model, version=None):
    tokens = on_first(lambda: server_tokens(url))
    assert tokens == trainer_tokens(model)
    if version is not None:
        assert on_first(lambda: call(url, "/weight_info")) == {"weight_version": str(version)}
    return tokens


def rpc(url, method):
    return on_first(lambda: call(url, "/collective_rpc", {"method": method})["results"])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    with serving.serve_tiny("dense", folder, *BACKEND, *TP2, "--enable-sleep-mode") as (url, _):
        yield url


def three_steps(rank, url, kind, audits):
    model, optimizer = trainer(kind)
    with reshard.connect(model, url, timeout=60) as executor:
        assert isinstance(executor, reshard.Executor) and executor.servers == [url]
        if audits:
            executor.audit()
        else:
            with pytest.raises(reshard.Error, match="repacked weights, which an audit cannot"):
                executor.audit()
        served = [assert_serves(url, model)]
        for version in range(3):
            serving.step(model, optimizer)
            assert executor.run(version, verify=True).bytes_sent > 0
            assert executor.version == version
            served.append(assert_serves(url, model, version))
        assert len(set(map(str, served))) == 4, "a stale server would have passed"
        if audits:
            serving.step(model, optimizer)
            with pytest.raises(reshard.Error, match="o_proj") as mismatch:
                executor.audit()
            assert mismatch.value.kind == "mismatch"


@pytest.mark.quick
def test_greedy_tokens_equal_the_trainers_after_each_step(url):
    run_ranks(three_steps, 2, url, "dense", True)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("no_preset", ("--pipeline-parallel-size", 2)),
        ("experts", TP2),
        ("experts", (*TP2, "--enable-expert-parallel")),
        ("dense", ("--data-parallel-size", 2, "--api-server-count", 1)),
    ],
    ids=["no_preset-pp", "experts-tp", "experts-ep", "dense-dp"],
)
def test_other_models_and_meshes(kind, flags, tmp_path):
    with serving.serve_tiny(kind, tmp_path, *BACKEND, *flags) as (url, _):
        run_ranks(three_steps, 2, url, kind, kind != "experts", timeout=200)


def one_step_behind(rank, url, kind):
    model, optimizer = trainer(kind)
    with reshard.connect(model, url, timeout=60, delta=True) as executor:
        whole = executor.run(0).bytes_sent
        served = assert_serves(url, model, 0)
        serving.step(model, optimizer)
        for version in (1, 2):
            expected, pending = trainer_tokens(model), executor.start(version, verify=True)
            serving.step(model, optimizer)
            assert on_first(lambda: server_tokens(url)) == served != expected
            pending.commit()
            assert (served := on_first(lambda: server_tokens(url))) == expected
        executor.run(3)
        with torch.no_grad():
            for weight in model.parameters():
                weight.to_local().view(-1)[::500] *= 1.01
        assert 0 < executor.run(4, verify=True).bytes_sent < whole / 20
        assert_serves(url, model, 4)


@pytest.mark.quick
def test_deltas_travel_while_it_generates(url):
    run_ranks(one_step_behind, 2, url, "dense")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("experts", TP2), ("dense", ("--data-parallel-size", 2, "--api-server-count", 1))],
    ids=["repacked-experts", "dense-dp"],
)
def test_deltas_reach_other_models_and_meshes(kind, flags, tmp_path):
    with serving.serve_tiny(kind, tmp_path, *BACKEND, *flags) as (url, _):
        run_ranks(one_step_behind, 2, url, kind, timeout=200)


def failures(rank, url):
    model, optimizer = trainer()
    with reshard.connect(model, url, timeout=60) as executor:
        executor.run(0)
        before = assert_serves(url, model, 0)
        serving.step(model, optimizer)
        with pytest.raises(reshard.Error, match="version") as refusal:
            executor.run(1 + rank)
        assert refusal.value.weights_intact and executor.version == 0 and not executor.failed
        assert on_first(lambda: server_tokens(url)) == before

        rpc(url, "fail_once")
        with pytest.raises(reshard.Error, match=f"{url}: .*no room to repack") as failure:
            executor.run(1)
        assert not failure.value.weights_intact and executor.version is None
        assert executor.failed == [url] and call(url, "/is_paused") == {"is_paused": True}
        assert call(url, "/weight_info") == {"weight_version": "0"}
        with pytest.raises(urllib.error.HTTPError, match="503"):
            server_tokens(url)
        dist.barrier()
        executor.run(2)
        assert_serves(url, model, 2)


@pytest.mark.quick
def test_failures_say_truly_whether_the_weights_are_intact(url):
    run_ranks(failures, 2, url)


def rollouts(rank, url):
    model, optimizer = trainer()
    on_first(lambda: call(url, "/sleep?level=2", {}))
    options = {"placement": "colocated", "offload": "optimizer,weights", "timeout": 60}
    with reshard.connect(model, url, optimizer, **options) as executor:
        with pytest.raises(reshard.Error, match="asleep"):
            executor.run()
        rpc(url, "take_calls")
        for version in range(2):
            serving.step(model, optimizer)
            expected = trainer_tokens(model)
            with executor.rollout(version):
                assert call(url, "/is_sleeping") == {"is_sleeping": False}
                assert server_tokens(url) == expected
                assert model.lm_head.weight._local_tensor.untyped_storage().nbytes() == 0
            assert call(url, "/is_sleeping") == {"is_sleeping": True}
            assert rpc(url, "take_calls") == [["wake weights", "wake kv_cache", "sleep 2"]] * 2
    # Another connection, as a separate server, wakes it and leaves it awake.
    with reshard.connect(model, url, timeout=60) as executor:
        with executor.rollout(2):
            pass
        assert_serves(url, model, 2)


@pytest.mark.quick
def test_a_colocated_server_sleeps_between_rollouts(url):
    run_ranks(rollouts, 2, url)


def in_lockstep(rank, url):
    model, optimizer = trainer("experts")
    with ThreadPoolExecutor() as pool:
        request = pool.submit(serving.complete, url, [[5, 70, 129]], 24)
        with reshard.connect(model, url, placement="colocated", timeout=100) as executor:
            assert request.result()[0]["finish_reason"] == "length"
            for version in range(2):
                serving.step(model, optimizer)
                with executor.rollout(version):
                    assert_serves(url, model, version)


def test_data_parallel_experts_connect_while_they_generate_and_sleep(tmp_path):
    flags = ("-dp", 2, "--api-server-count", 1, "--enable-expert-parallel", "--enable-sleep-mode")
    with serving.serve_tiny("experts", tmp_path, *BACKEND, *flags) as (url, _):
        run_ranks(in_lockstep, 2, url, timeout=250)


def in_flight(rank, url):
    model, _ = trainer()
    outcomes = {}
    for mode in ("wait", "keep", "abort"):
        with (
            reshard.connect(model, url, in_flight=mode, timeout=100) as executor,
            ThreadPoolExecutor() as pool,
        ):
            executor.run()
            before = generated(url)
            request = pool.submit(serving.complete, url, [[5, 70, 129]], 40)
            while generated(url) == before:
                time.sleep(0.01)
            executor.run()
            was_done = generated(url) == before + 40
            outcomes[mode] = was_done, request.result()[0]["finish_reason"]
    assert outcomes == {
        "wait": (True, "length"),
        "keep": (False, "length"),
        "abort": (False, "abort"),
    }


def generated(url):
    with serving.direct.open(f"{url}/metrics") as response:
        return float(re.search(rb"^vllm:generation_tokens_total.* (.*)", response.read(), re.M)[1])


def test_requests_in_flight_are_awaited_kept_or_aborted(url):
    run_ranks(in_flight, 1, url, timeout=280)


def refusals(rank, url):
    model, _ = trainer()
    for engine, options, message in (
        (f"127.0.0.1:{serving.free_port()}", {}, "cannot reach it"),
        (f"{url}/elsewhere", {}, "neither vLLM nor SGLang"),
        ("ftp://127.0.0.1", {}, "no server's URL"),
        (url, {"in_flight": "drain"}, "expected 'wait', 'abort' or 'keep'"),
        (url, {"rollout_memory": "managed"}, "would move a server's"),
        (url, {"adapter": "policy"}, "needs a model with PEFT's LoRA layers"),
    ):
        with pytest.raises(reshard.Error, match=message):
            reshard.connect(model, engine, timeout=60, **options)
    for changes, message in (
        ({"num_attention_heads": 8, "num_key_value_heads": 4}, "serves another model, .*heads=4"),
        ({"intermediate_size": 32}, f"{url}: .*mlp"),
    ):
        with pytest.raises(reshard.Error, match=message):
            reshard.connect(trainer(**changes)[0], url, timeout=60)
    with reshard.connect(model, url + "/v1/", timeout=60) as executor:
        executor.run()
    assert_serves(url, model)


@pytest.mark.quick
def test_mistakes_are_named_and_leave_the_server_usable(url):
    run_ranks(refusals, 2, url)


def refused_and_serving(rank, url, options, message):
    model, _ = trainer()
    with pytest.raises(reshard.Error, match=message):
        reshard.connect(model, url, timeout=60, **options)
    if "api_key" not in options:
        assert_serves(url, model)


@pytest.mark.parametrize(
    ("flags", "environment", "options", "message"),
    [
        (TP2, {}, {}, "no weight-transfer back end; .*--weight-transfer-config"),
        (BACKEND, {"VLLM_SERVER_DEV_MODE": "0"}, {}, "VLLM_SERVER_DEV_MODE=1"),
        (BACKEND, {"VLLM_RELOAD_MODE": "layerwise"}, {}, "VLLM_RELOAD_MODE=layerwise forces"),
        ((*BACKEND, "--api-key", "right"), {}, {"api_key": "wrong"}, "refuses the key"),
    ],
    ids=["no_backend", "no_dev_mode", "layerwise", "wrong_key"],
)
def test_a_server_that_is_not_set_up_is_named(flags, environment, options, message, tmp_path):
    with serving.serve_tiny("dense", tmp_path, *flags, **environment) as (url, _):
        run_ranks(refused_and_serving, 1, url, options, message)


def restart(rank, url, folder, port):
    model, optimizer = trainer()
    other = f"http://127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:

        def start():
            return stack.enter_context(serving.serve_tiny("dense", folder, *BACKEND, port=port))[1]

        pid = on_first(lambda: start().pid)
        executor = stack.enter_context(reshard.connect(model, [url, other], timeout=60))
        executor.run(0)
        on_first(lambda: (os.killpg(pid, signal.SIGKILL), os.waitid(os.P_PID, pid, os.WEXITED)))
        before = trainer_tokens(model)
        serving.step(model, optimizer)
        with pytest.raises(reshard.Error, match=f"{other}: cannot reach") as failure:
            executor.run(1)
        assert failure.value.weights_intact and executor.failed == [other]
        assert on_first(lambda: server_tokens(url)) == before
        executor.drop(executor.failed)
        executor.run(1)
        assert_serves(url, model, 1)
        on_first(lambda: start().pid)
        executor.add(other)
        executor.run(2)
        for each in (url, other):
            assert_serves(each, model, 2)


def test_a_dead_server_is_dropped_and_rejoins(url, tmp_path):
    run_ranks(restart, 2, url, tmp_path, serving.free_port(), timeout=280)
