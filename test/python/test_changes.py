"""Jobs that leave what the plan was proved for, when binding or later."""

import itertools
import os
import subprocess
import sys

import pytest
import reshard
import torch
import torch.distributed as dist
from devices import device_type
from launcher import connect_store, run_ranks
from oracle import EMBEDDING, FINAL_NORM, HEAD, assert_same, assign, moved, poison, tiny_config
from reshard._native import _C
from switching import Switch, assert_untouched, refusal
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DeviceMesh

DOWN = "model.layers.1.mlp.down_proj.weight"
any_device = pytest.mark.any_device


def bind_alone(switch, train, rollout, **options):
    return reshard.Executor(switch.plan, train=train, rollout=rollout, **options)


@any_device
def test_a_head_must_stay_the_embedding():
    switch = Switch(tiny_config(tie_word_embeddings=True), "hf", "vllm", offload="weights")
    train, rollout = switch.tensors(0)
    train[HEAD] = train["a.name.of.its.own"] = train[EMBEDDING]
    executor = bind_alone(switch, train, rollout)
    for name, call in itertools.product((HEAD, "a.name.of.its.own"), ("run", "enter_rollout")):
        train[name] = train[EMBEDDING].clone()
        getattr(executor, call)()
        executor.exit_rollout()
        poison(rollout)
        train[name].copy_(train[name].cpu() + 1)
        error = refusal(getattr(executor, call))
        assert name in str(error) and "separate copies" in str(error) and error.weights_intact
        assert name in str(refusal(bind_alone, switch, train, rollout))
        train[name] = train[EMBEDDING].clone().requires_grad_()
        assert "separate copies" in str(refusal(getattr(executor, call)))
        assert_untouched(rollout)
        train[name] = train[EMBEDDING]


@any_device
def test_an_engine_that_ties_its_head_later_is_refused():
    switch = Switch(tiny_config(), "hf", "vllm")
    train, rollout = switch.tensors(0)
    executor = bind_alone(switch, train, rollout)
    head = rollout[HEAD].data
    rollout[HEAD].data = rollout[EMBEDDING]
    for _ in range(2):
        assert "share memory" in str(refusal(executor.run))
    assert_untouched(rollout)
    rollout[HEAD].data = head
    switch.sync(executor, train, rollout, 1)


@any_device
def test_the_sides_may_share_only_what_is_the_same():
    switch = Switch(tiny_config(), "megatron", "vllm")
    train, rollout = switch.tensors(0)
    qkv = "model.layers.0.self_attn.qkv_proj.weight"
    interleaved = train["decoder.layers.0.self_attention.linear_qkv.weight"]
    same = {DOWN: train["decoder.layers.1.mlp.linear_fc2.weight"]}
    assert "would corrupt both" in str(
        refusal(bind_alone, switch, train, rollout | {qkv: interleaved})
    )

    bound = rollout | same
    executor = bind_alone(switch, train, bound)
    executor.run(verify=True)
    assert_same(bound, switch.expected(0, 0))
    bound[qkv] = interleaved
    error = refusal(executor.run)
    assert qkv in str(error) and "linear_qkv" in str(error) and error.weights_intact
    assert_same(train, switch.source(0, 0))


def test_views_of_one_matrix_share_memory_only_where_they_meet():
    layout = reshard.layout_of({"a": torch.empty(4, 2), "b": torch.empty(4, 2)})
    plan, matrix = reshard.compile(train=layout, rollout=layout), torch.arange(32.0).view(4, 8)
    train = {"a": matrix[:, :2], "b": matrix[:, 2:4]}
    reshard.Executor(plan, train=train, rollout={"a": matrix[:, 4:6], "b": matrix[:, 6:]}).run()
    assert torch.equal(matrix[:, 4:], torch.arange(32.0).view(4, 8)[:, :4])
    for first in (3, 5):
        rollout = {"a": matrix[:, first : first + 2], "b": matrix[:, 6:]}
        assert "memory" in str(refusal(reshard.Executor, plan, train=train, rollout=rollout))


def pass_versions(rank, switch):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout) as executor:
        for odd, call in itertools.product((0, 3), (executor.run, executor.enter_rollout)):
            error = refusal(call, 7 + (rank == odd))
            assert f"rank {odd}: version is 8" in str(error) and error.weights_intact
        assert "version is 1" in str(refusal(executor.run, rank // 2))
        assert_untouched(rollout)
        for giver in (0, 3):
            executor.run(-giver if rank == giver else None)
            assert executor.version == -giver
        executor.run()
        assert executor.version is None
        call = executor.audit if rank else executor.enter_rollout
        assert "same call everywhere" in str(refusal(call))
        assert "same call everywhere" in str(refusal(executor.audit if rank else executor.run))
        executor.audit()


@pytest.mark.parametrize("route", ["pulls", "hosts"])
def test_all_ranks_agree_on_the_version(route):
    Switch(tiny_config(), "fsdp2:dp=4", "vllm:tp=2,replicas=2", route).launch(pass_versions)


def leave_an_engine_out(rank, switch):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout, replicas=[0]) as executor:
        executor.run(5)
        return executor.version


def test_an_engine_that_is_left_out_gets_no_version():
    assert Switch(tiny_config(), "fsdp2:dp=2", "vllm:replicas=2").launch(leave_an_engine_out) == [
        5,
        None,
    ]


def let_replicas_drift(rank, switch, name):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 1, verify=True)
        poison(rollout)
        if rank == 1:
            train[name].copy_(train[name].cpu() + 1)
        for call in (lambda: executor.run(verify=True), executor.audit):
            error = refusal(call)
            assert error.kind == "mismatch" and error.weights_intact and error.peers == [0, 1]
        assert_untouched(rollout)
        switch.sync(executor, train, rollout, 2, verify=True)
    return str(error)


@any_device
@pytest.mark.parametrize(
    ("train", "name", "named"),
    [
        ("hf:replicas=2", DOWN, DOWN),
        ("megatron:tp=2", "decoder.final_layernorm.weight", FINAL_NORM),
        ("megatron:pp=2", "output_layer.weight", EMBEDDING),
    ],
)
def test_verify_compares_the_trainers_replicas(train, name, named):
    switch = Switch(tiny_config(tie_word_embeddings=True), train, "vllm:tp=2")
    for message in switch.launch(let_replicas_drift, name):
        assert f"replicas differ, among ranks 0-1, in {named}." in message


def audit_each_tensor(rank, switch):
    train, rollout = switch.source(rank, 0), switch.expected(rank, 0)
    with switch.bind(rank, train, rollout) as executor:
        executor.audit()
        if rank == 1:
            poison({name: rollout[name] for name in (DOWN, FINAL_NORM)})
        before = {name: (tensor._version, tensor.clone()) for name, tensor in rollout.items()}
        error = refusal(executor.audit)
        assert error.kind == "mismatch" and error.peers == [1] and error.weights_intact
        assert f"2 of the engine's tensors, on rank 1: {DOWN} and {FINAL_NORM}." in str(error)
        for name, (version, values) in before.items():
            assert rollout[name]._version == version
            assert torch.equal(*(t.cpu().view(torch.uint8) for t in (rollout[name], values)))
        switch.sync(executor, train, rollout, 1)


@any_device
@pytest.mark.parametrize("route", ["pulls", "gloo"])
def test_an_audit_names_what_a_run_would_change(route):
    Switch(tiny_config(), "fsdp2:dp=2", "vllm:tp=2", route).launch(audit_each_tensor)


def audit_transforms(rank, plan):
    train, rollout = (
        {
            name: torch.rand(shape).to(getattr(torch, dtype)).to(device_type())
            for _, name, dtype, shape, _ in _C.Plan(plan.data).local_tensors(side, rank)
        }
        for side in ("train", "rollout")
    )
    with reshard.Executor(plan, train=train, rollout=rollout) as executor:
        executor.run()
        executor.audit()
        factor = next(t for name, t in train.items() if "1.mlp.down_proj.lora_A" in name)
        factor.copy_(factor.cpu() * 2)
        return str(refusal(executor.audit))


@any_device
def test_an_audit_merges_and_quantises_as_a_run_would():
    config = tiny_config(hidden_size=256, intermediate_size=256, head_dim=128)
    train = "fsdp2:dp=2,lora=2,lora_alpha=4,lora_targets=down_proj"
    plan = reshard.compile(config, train=train, rollout="vllm:tp=2,quant=fp8")
    for message in run_ranks(audit_transforms, 2, plan):
        assert f": {DOWN} and {DOWN}_scale_inv." in message


def send_from_the_host(process, switch, split):
    rank = process // 2 if split else process
    train, rollout = switch.tensors(rank)
    train = moved(train, "cpu")
    train[DOWN] = train[DOWN].pin_memory()
    if split:
        train, rollout = (None, rollout) if process % 2 else (train, None)
    with switch.bind(rank, train, rollout, device="cuda") as executor:
        switch.sync(executor, train, rollout, 1)
        switch.sync(executor, train, rollout, 2, verify=True)
        if train:
            assign(train, switch.source(rank, 3))
        with executor.rollout():
            if rollout:
                assert_same(rollout, switch.expected(rank, 3))


@any_device
@pytest.mark.cuda
@pytest.mark.parametrize("split", [False, True])
def test_train_shards_may_be_on_the_host(split):
    switch = Switch(tiny_config(), "fsdp2:dp=2", "vllm:tp=2", offload="weights")
    switch.launch(send_from_the_host, split, extra=2 * split, per_gpu=1 + split)


def offload_with_fsdp(rank, pinned):
    def make():
        torch.manual_seed(0)
        return torch.nn.Linear(8, 8, device="cpu")

    model, served = make(), poison(moved(make().state_dict(), "cuda"))
    fully_shard(model, mesh=DeviceMesh("cuda", [0, 1]), offload_policy=CPUOffloadPolicy(pinned))
    model(torch.ones(8, device="cuda"))
    plan = reshard.compile(train=reshard.layout_of(model), rollout=reshard.layout_of(served))
    with reshard.Executor(plan, train=model, rollout=served) as executor:
        assert model.weight.to_local().is_cpu
        executor.run(verify=True)
    assert_same(served, make().state_dict())


@any_device
@pytest.mark.cuda
@pytest.mark.parametrize("pinned", [True, False])
def test_fsdp_may_offload_to_the_cpu(pinned):
    run_ranks(offload_with_fsdp, 2, pinned)


def test_frozen_inference_tensors_keep_a_sync():
    switch = Switch(tiny_config(), "hf", "vllm")
    train = switch.source(0, 1)
    with torch.inference_mode():
        rollout = switch.expected(0, 0)
    executor = bind_alone(switch, train, rollout)
    for _ in range(2):
        reshard.offload(rollout, frozen=True)
        reshard.reload(rollout)
        held = {name: tensor.clone() for name, tensor in rollout.items()}
        executor.run()
    assert_same(held, switch.expected(0, 1))


def views(count=16, size=2**16, spare=0):
    flat = torch.rand(count * size + spare)
    return {f"layers.{i}.weight": flat[i * size : (i + 1) * size] for i in range(count)}


def separate(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def device_bytes(*sides):
    storages = [tensor.untyped_storage() for side in sides for tensor in side.values()]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("shared", ["train", "rollout"])
def test_views_of_one_buffer_stay_within_the_limit(shared, known):
    sides = {"train": separate(views()), "rollout": separate(views())} | {shared: views()}
    expected = separate(sides["train"])
    layouts = {key: reshard.layout_of(s if known else separate(s)) for key, s in sides.items()}
    limits = {"device_memory": "5MiB", "staging": "256KiB", "train_state": [], "device": "cpu"}
    plan = reshard.compile(**layouts, rollout_memory="managed", offload="weights", **limits)
    assert ("offload weights" in plan.explain()["enter"]) == known
    # Once the trainer's weights have left, the engine's cannot be there beside them.
    held = []
    hooks = {"wake_weights": lambda: held.append(device_bytes(*sides.values()))}
    with reshard.Executor(plan, **sides, hooks=hooks).rollout():
        assert_same(sides["rollout"], expected)
    assert held == [0]


def test_a_storage_for_each_layer_stays_one_family():
    tensors = {}
    for layer in range(4):
        a, b = torch.rand(2, 1024)
        tensors |= {f"layers.{layer}.a": a, f"layers.{layer}.b": b}
    layout = reshard.layout_of(tensors)
    assert layout._document["storages"] == [{"bytes": 8192, "per_layer": True}]
    plan = reshard.compile(train=layout, rollout=layout, device="cpu")
    assert plan.explain()["peak_device_parts"]["train_weights"] == 4 * 8192


@pytest.mark.parametrize("count", [1, 4])
def test_managed_memory_does_not_free_what_it_cannot_refill(count):
    rollout = views(count, 128, spare=8)
    train, flat = separate(rollout), rollout["layers.0.weight"]._base
    before = flat.clone()
    layouts = {"train": reshard.layout_of(train), "rollout": reshard.layout_of(rollout)}
    plan = reshard.compile(**layouts, rollout_memory="managed")
    error = refusal(reshard.Executor(plan, train=train, rollout=rollout).enter_rollout)
    assert "would lose the rest" in str(error) and error.weights_intact
    assert torch.equal(flat, before)


def test_each_cause_is_named_once():
    switch = Switch(tiny_config(), "hf", "vllm")
    train, rollout = switch.tensors(0)
    wide = {name: tensor.float() for name, tensor in train.items()}
    message = str(refusal(bind_alone, switch, wide, rollout))
    assert message.count("float32") == 1 and f"and {len(train) - 4} more" in message


def test_a_trained_tensor_is_no_cache():
    switch = Switch(tiny_config(), "hf", "vllm")
    train, rollout = switch.tensors(0)
    train["model.rotary_emb.inv_freq"] = table = torch.ones(2)
    bind_alone(switch, train, rollout).close()
    table.requires_grad_()
    assert "inv_freq" in str(refusal(bind_alone, switch, train, rollout))


FORKING = """
import os, sys, torch, reshard
model, served = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
layout = reshard.layout_of(model)
plan = reshard.compile(train=layout, rollout=layout, offload="weights", placement="separate")
store = torch.distributed.FileStore(sys.argv[1], -1)
rank = int(os.fork() == 0)
side = {"rollout": served} if rank else {"train": model}
hooks = {"sleep": lambda: print("sleep", flush=True)}
with reshard.Executor(plan, **side, store=store, rank=rank, hooks=hooks, timeout=30) as executor:
    with executor.rollout(1):
        executor.process_group("tp") if rank else None
        if (child := os.fork()) == 0:
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    executor.run(2)
if not rank:
    assert os.wait()[1] == 0
"""


def test_a_forked_child_leaves_the_executor_alone(tmp_path):
    command = [sys.executable, "-c", FORKING, tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert (done.returncode, done.stdout) == (0, "sleep\n"), done.stderr


def interrupt_at(line, work):
    """Raises KeyboardInterrupt at that line of the package's own. False if there are fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals.get("__name__", "").startswith("reshard"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_line_leaves_training_as_it_was():
    model, served = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    layout, weight = reshard.layout_of(model), model.weight.clone()
    plan = reshard.compile(train=layout, rollout=layout, offload="weights")

    def work():
        executor.run()
        with executor.rollout():
            torch.rand(1)

    for line in itertools.count():
        with reshard.Executor(plan, train=model, rollout=served) as executor:
            before = torch.get_rng_state()
            interrupted = interrupt_at(line, work)
            assert executor.phase == "train", line
            assert torch.equal(torch.get_rng_state(), before), line
            assert torch.equal(model.weight, weight)
            model(torch.ones(2))
        if not interrupted and line > 100:
            break


def close_early(rank, switch):
    train, rollout = switch.tensors(rank)
    with switch.bind(rank, train, rollout) as executor:
        executor.run()
        if rank == 0:
            error = refusal(executor.run)
            assert error.kind == "peer" and "rank 1 has closed its executor" in str(error)
            assert error.weights_intact


def test_a_rank_that_closes_on_another_host_is_noticed():
    Switch(tiny_config(), "fsdp2:dp=2", "vllm:tp=2", "gloo").launch(close_early)


def bind_and_close(rank, switch):
    store, (train, rollout) = connect_store(), switch.tensors(rank)
    dist.barrier()
    before = store.num_keys()
    dist.barrier()
    refusal(switch.bind, rank, train | {"stray": torch.ones(1)}, rollout, store=store)
    for version in range(3):
        with switch.bind(rank, train, rollout, store=store) as executor:
            refusal(executor.run, rank)
            with executor.rollout(version, verify=True):
                poison(rollout)
                refusal(executor.audit)
            if version:
                executor.run(version)
    dist.barrier()
    return store.num_keys() - before


@pytest.mark.parametrize("route", ["pulls", "hosts"])
def test_executors_leave_no_keys_in_the_store(route):
    switch = Switch(tiny_config(), "fsdp2:dp=2,replicas=2", "vllm:tp=2,replicas=2", route)
    assert switch.launch(bind_and_close, group=True) == [0] * 4


def without_idle_ends(process, switch, sides_apart):
    rank = process // 2 if sides_apart else process
    train, rollout = switch.tensors(rank)
    if sides_apart:
        train, rollout = (None, rollout) if process % 2 else (train, None)
    with switch.bind(rank, train, rollout) as executor:
        switch.sync(executor, train, rollout, 1, verify=True)
        executor.audit()
        # What is there is still compared, on a rank that lacks something too.
        if rollout and rank == 0:
            rollout[EMBEDDING].copy_(rollout[EMBEDDING].cpu() + 1)
        error = refusal(executor.audit)
        assert "change 1 of" in str(error) and EMBEDDING in str(error) and error.peers == [0]
    for holder, name in ((0, EMBEDDING), (switch.ranks - 1, FINAL_NORM)):
        less = rollout and {n: t for n, t in rollout.items() if (rank, n) != (holder, name)}
        assert f"missing: {name}" in str(refusal(switch.bind, rank, train, less))


@any_device
@pytest.mark.parametrize(
    ("route", "tied", "sides_apart"),
    [("pulls", False, False), ("gloo", True, False), ("staged", False, True)],
)
def test_a_stage_of_vllm_may_lack_the_ends_that_it_never_uses(route, tied, sides_apart):
    experts = {"num_experts": 4, "moe_intermediate_size": 8, "num_hidden_layers": 3}
    config = tiny_config("qwen3_moe", tie_word_embeddings=tied, **experts)
    switch = Switch(config, "fsdp2:dp=3,experts=split", "vllm:pp=3", route, staging="4KiB")
    assert FINAL_NORM not in switch.expected(0, 0)
    assert FINAL_NORM in [t[1] for t in _C.Plan(switch.plan.data).pieces_by_buffer("rollout", 0)]
    apart = {"extra": 3, "per_gpu": 2} if sides_apart else {}
    switch.launch(without_idle_ends, sides_apart, **apart)
