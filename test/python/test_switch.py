"""enter_rollout and exit_rollout, with trainer and engine in one process or two."""

import itertools
import json
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import reshard
import torch
import torch.distributed as dist
from devices import device_type, on_cuda
from launcher import connect_store, run_ranks
from oracle import Layout, assert_same, assign, make_checkpoint, poison, tiny_config
from reshard.commands._bench_memory import switch_peak
from test_offload import limit_address_space
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

pytestmark = pytest.mark.any_device

CONFIG = tiny_config(dtype="float32", vocab_size=51)
TRAIN, ROLLOUT = "fsdp2:dp=2", "vllm:tp=2"
EVERYTHING = "grads,master,optimizer,weights"
MODES = ["resident", "engine", "managed"]
TRANSPORTS = ["auto", "collective"]
# On the CPU, a generator's state passes through the same allocator as the weights.
RANDOM_STATE = torch.get_rng_state().nbytes


def compile_plan(mode, offload=EVERYTHING, config=CONFIG, rollout=ROLLOUT, staging=2048, **flags):
    return reshard.compile(
        config, TRAIN, rollout, offload=offload, rollout_memory=mode, staging=staging, **flags
    )


def shard(layout, seed, rank):
    return Layout(layout, CONFIG).shard(make_checkpoint(CONFIG, seed), rank)


def draw():
    return torch.rand(1, device=device_type()).item()


def random_states():
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if on_cuda() else [])]
    return [state.tolist() for state in states]


def count_away(tensors):
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors)
    return sum(tensor.untyped_storage().nbytes() == 0 for tensor in local)


class Engine:
    """Sleeps and wakes its own weights if the mode is `engine`, and records its hooks' calls."""

    def __init__(self, mode, rank, config=CONFIG):
        self.weights = poison(Layout(ROLLOUT, config).shard(make_checkpoint(config, 0), rank))
        self.sizes = [each.untyped_storage().nbytes() for each in self.weights.values()]
        self.mode, self.calls, self.on_call = mode, [], lambda name: None
        self._resize(0, always=mode == "managed" and rank == 1)  # It may start out empty.

    def _resize(self, share, always=False):
        if always or self.mode == "engine":
            for tensor, size in zip(self.weights.values(), self.sizes, strict=True):
                tensor.untyped_storage().resize_(size * share)

    def _note(self, name):
        self.calls.append(name)
        self.on_call(name)

    def wake_weights(self):
        self._note("wake_weights")
        self._resize(1)

    def after_update(self):
        self._note("after_update")

    def wake_cache(self):
        self._note("wake_cache")
        draw()

    def sleep(self):
        self._note("sleep")
        self._resize(0)


class TinyModel(torch.nn.Module):
    """Has the checkpoint's names, and a loss that uses every weight and the random state."""

    def __init__(self):
        super().__init__()
        for name, value in make_checkpoint(CONFIG, 1).items():
            *path, leaf = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, torch.nn.Module())
                module = getattr(module, part)
            module.register_parameter(leaf, torch.nn.Parameter(value))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, _):
        return sum((p * torch.rand_like(p)).square().mean() for p in self.parameters()) * self.scale


def _train(rank, mode, plan, transport):
    torch.manual_seed(10 + rank)
    model = fully_shard(TinyModel(), mesh=init_device_mesh(device_type(), (2,)))
    optimizer, engine = torch.optim.AdamW(model.parameters(), lr=0.1), Engine(mode, rank)
    executor = plan and reshard.Executor(
        plan,
        train=model,
        rollout=engine.weights,
        optimizer=optimizer,
        hooks=engine,
        transport=transport,
    )
    history, rollout_draws = [], []
    for step in range(3):
        loss = model(None)
        loss.backward()
        optimizer.step()
        whole = {name: p.full_tensor().detach() for name, p in model.named_parameters()}
        model(None)  # With no backward, it stays unsharded.
        if executor:
            with executor.rollout(version=step, verify=step == 1):
                assert_same(engine.weights, Layout(ROLLOUT, CONFIG).shard(whole, rank))
                state = [t for p in model.parameters() for t in (p, p.grad)] + [model.scale]
                state += [each["exp_avg"] for each in optimizer.state.values()]
                assert count_away(state) == len(state) and executor.version == step
                rollout_draws.append(draw())
            assert count_away(engine.weights.values()) == (mode != "resident") * len(engine.sizes)
            assert not any(p.grad.to_local().any() for p in model.parameters())
        optimizer.zero_grad(set_to_none=step == 1)
        history.append((loss.item(), draw(), [w.tolist() for w in whole.values()]))
    return history, rollout_draws, engine.calls


def _train_every_way(rank, plans):
    ways = {(mode, way): plans[mode] for mode in MODES for way in TRANSPORTS} | {(None, None): None}
    return {(mode, way): _train(rank, mode, plan, way) for (mode, way), plan in ways.items()}


@pytest.fixture(scope="module")
def trainings():
    # One launch for all, since the first step of an optimizer imports for seconds.
    return run_ranks(_train_every_way, 2, {mode: compile_plan(mode) for mode in MODES})


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("mode", MODES)
def test_training_with_a_switch_after_every_step_is_unchanged(mode, transport, trainings):
    histories, draws, calls = zip(*(rank[mode, transport] for rank in trainings), strict=True)
    assert list(histories) == [rank[None, None][0] for rank in trainings]
    assert draws[0] == draws[1] and len(set(draws[0])) == 3
    assert calls[0] == ["wake_weights", "after_update", "wake_cache", "sleep"] * 3


def _two_processes(process, log, mode, plan, transport):
    rank, is_engine = divmod(process, 2)
    reshard.set_memory_log(log, rank)
    store, meeting = connect_store(), {"rank": rank, "transport": transport, "timeout": 30}
    if is_engine:
        engine = Engine(mode, rank)
        executor = reshard.Executor(
            plan, rollout=engine.weights, hooks=engine, store=store, **meeting
        )
        for version in (1, 2):
            with executor.rollout():
                assert_same(engine.weights, shard(ROLLOUT, version, rank))
                time.sleep(0.1)
        return
    train = shard(TRAIN, 0, rank)
    executor = reshard.Executor(plan, train=train, store=store, **meeting)
    for version in (1, 2):
        assign(train, shard(TRAIN, version, rank))
        time.sleep(0.1)
        with executor.rollout():
            assert count_away(train.values()) == len(train)
        assert_same(train, shard(TRAIN, version, rank))


@pytest.mark.parametrize(
    ("mode", "transport"), [("engine", "auto"), ("managed", "auto"), ("managed", "collective")]
)
def test_two_processes_take_turns_on_the_device(mode, transport, tmp_path):
    run_ranks(
        _two_processes, 4, tmp_path, mode, compile_plan(mode), transport, group=False, per_gpu=2
    )
    for rank in range(2):
        lines = (tmp_path / f"memory-rank{rank}.jsonl").read_text().splitlines()
        order = ["offload_weights", "wake_cache", "sleep", "reload_weights"]
        tags = [tag for line in lines if (tag := json.loads(line)["tag"]) in order]
        # On CUDA, weights may leave both before the transfer and after it.
        assert [tag for tag, _ in itertools.groupby(tags)] == order * 2


def _run_while_offloaded(rank, plan, transport):
    train, rollout = shard(TRAIN, 1, rank), poison(shard(ROLLOUT, 0, rank))
    addresses, calls = [each.data_ptr() for each in rollout.values()], []
    reshard.offload(train)
    hooks = {
        name: lambda name=name: calls.append(name) for name in ("wake_weights", "after_update")
    }
    executor = reshard.Executor(
        plan, train=train, rollout=rollout, hooks=hooks, transport=transport
    )
    for version in (1, 2):
        with reshard.resident(train):
            assign(train, shard(TRAIN, version, rank))
        executor.run(verify=True)
        assert_same(rollout, shard(ROLLOUT, version, rank))
    assert calls == ["after_update"] * 2
    with executor.rollout():
        assert [each.data_ptr() for each in rollout.values()] == addresses
    assert count_away(train.values()) == len(train)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_run_from_an_offloaded_trainer_keeps_engine_addresses(transport):
    run_ranks(_run_while_offloaded, 2, compile_plan("resident"), transport)


def _run_into_a_sleeping_engine(rank, plan):
    train, rollout = shard(TRAIN, 1, rank), shard(ROLLOUT, 2, rank)
    executor = reshard.Executor(plan, train=train, rollout=rollout)
    if rank == 1:
        reshard.offload(rollout)
    with pytest.raises(reshard.Error, match=r"released|asleep") as caught:
        executor.run()
    reshard.reload(rollout)
    assert_same(rollout, shard(ROLLOUT, 2, rank))
    with executor.rollout():
        assert_same(rollout, shard(ROLLOUT, 1, rank))
    with pytest.raises(reshard.Error, match=r"released|asleep"):
        executor.run()
    with pytest.raises(reshard.Error, match="call enter_rollout"):
        reshard.reload(rollout)
    return caught.value.weights_intact


def test_a_run_into_released_memory_is_refused_on_all_ranks():
    assert run_ranks(_run_into_a_sleeping_engine, 2, compile_plan("managed")) == [True, True]


def _fail_each_hook(rank, plan):
    train, engine = shard(TRAIN, 1, rank), Engine("engine", rank)
    executor = reshard.Executor(plan, train=train, rollout=engine.weights, hooks=engine)
    before = random_states()

    def fail_once_in(hook):
        def on_call(name):
            if name == hook:
                engine.on_call = lambda name: None
                raise torch.OutOfMemoryError("no room")

        engine.on_call = on_call

    def assert_training():
        assert executor.phase == "train" and random_states() == before
        assert_same(train, shard(TRAIN, 1, rank))

    for hook in ("wake_weights", "after_update", "wake_cache"):
        fail_once_in(hook if rank == 1 else None)
        with pytest.raises(reshard.Error, match=f"hook {hook} failed on rank 1.*no room") as caught:
            executor.enter_rollout()
        assert (caught.value.kind, caught.value.peers) == ("memory", [1])
        assert_training()
    with pytest.raises(KeyError), executor.rollout():
        with pytest.raises(reshard.Error, match="already in a rollout"):
            executor.enter_rollout()
        raise KeyError
    assert_training()

    executor.enter_rollout()
    fail_once_in("sleep")
    with pytest.raises(reshard.Error, match="hook sleep"):
        executor.exit_rollout()
    assert count_away(train.values()) == len(train)
    executor.close()
    engine.calls.clear()
    for _ in range(2):
        executor.exit_rollout()
    assert engine.calls == ["sleep"]
    assert_training()


def test_failures_lead_back_to_training_and_exit_can_be_retried():
    run_ranks(_fail_each_hook, 2, compile_plan("engine"))


def _lose_a_peer(rank, plan):
    train, rollout = shard(TRAIN, 1, rank), shard(ROLLOUT, 0, rank)
    executor = reshard.Executor(plan, train=train, rollout=rollout, timeout=2)
    reshard.offload(train)
    if rank == 1:
        os._exit(0)
    with pytest.raises(reshard.Error):
        executor.run()
    executor.close()
    del executor
    reshard.reload(train)
    assert_same(train, shard(TRAIN, 1, rank))


def test_the_only_copy_outlives_a_failed_executor():
    run_ranks(_lose_a_peer, 2, compile_plan("resident"), doomed=[1])


def _fail_on_the_way_in(rank, plan, fault):
    train, rollout = shard(TRAIN, 1, rank), shard(ROLLOUT, 0, rank)
    weight = next(iter(train.values()))
    weight.grad = torch.ones_like(weight)
    moments = torch.zeros(2**24, device=device_type())
    optimizer = torch.optim.SGD([weight])
    optimizer.state[weight]["moments"] = moments
    hooks = {"wake_weights": lambda: os._exit(0)} if (rank, fault) == (1, "death") else None
    executor = reshard.Executor(
        plan, train=train, rollout=rollout, optimizer=optimizer, hooks=hooks, timeout=5
    )
    if (rank, fault) == (1, "full host"):
        limit_address_space(moments.nbytes // 2)
    with pytest.raises(reshard.Error) as caught:
        executor.enter_rollout()
    assert_same(train, shard(TRAIN, 1, rank))
    assert executor.phase == "train" and not moments.any()
    return caught.value.kind, caught.value.peers, bool(weight.grad.all())


def test_a_full_host_on_one_rank_stops_all_before_anything_moves():
    results = run_ranks(_fail_on_the_way_in, 2, compile_plan("managed"), "full host")
    assert results == [("memory", [1], True)] * 2


def test_a_death_on_the_way_in_leaves_the_trainer_whole():
    results = run_ranks(_fail_on_the_way_in, 2, compile_plan("managed"), "death", doomed=[1])
    assert results[0][:2] == ("peer", [1])


def _lose_partners(process, plan):
    rank, is_engine = divmod(process, 2)
    name, layout = ("rollout", ROLLOUT) if is_engine else ("train", TRAIN)
    side, store = shard(layout, 1, rank), connect_store()
    executor = reshard.Executor(plan, **{name: side}, store=store, rank=rank, timeout=30)
    executor.enter_rollout()
    store.set(f"entered/{process}", "")
    store.wait([f"entered/{each}" for each in range(4)])
    if process in (0, 3):
        os._exit(0)
    executor.exit_rollout()
    return count_away(side.values()) / len(side)


def test_exit_needs_no_live_peer():
    results = run_ranks(
        _lose_partners, 4, compile_plan("managed"), group=False, doomed=[0, 3], per_gpu=2
    )
    assert results == [None, 1, 0, None]


def _use_groups(rank, plan):
    layout = "vllm:tp=2,replicas=2"
    torch.manual_seed(0)
    executor = reshard.Executor(plan, train=shard(TRAIN, 1, rank), rollout=shard(layout, 0, rank))

    def members(axis):
        ranks = torch.eye(4)[rank].to(device_type())
        dist.all_reduce(ranks, group=executor.process_group(axis))
        return ranks.nonzero().flatten().tolist()

    with executor.rollout():
        found = [members("tp"), members("replicas"), members("pp")]
        group, first = executor.process_group("tp"), torch.tensor(rank, device=device_type())
        dist.broadcast(first, group=group, group_src=0)
        assert (first, dist.get_rank(group)) == (rank - rank % 2, rank % 2)
        drawn = draw()
        with pytest.raises(reshard.Error, match="no axis 'tensor'; choose among"):
            executor.process_group("tensor")
    return found + ([members("dp")] if rank < 2 else []), drawn


def test_groups_and_seeds_follow_the_mesh():
    plan = compile_plan("resident", "none", rollout="vllm:tp=2,replicas=2")
    groups, draws = zip(*run_ranks(_use_groups, 4, plan), strict=True)
    assert groups[1] == [[0, 1], [1, 3], [1], [0, 1]] and groups[2] == [[2, 3], [0, 2], [2]]
    assert draws[0] == draws[1] != draws[2] == draws[3]


def _bind_badly(rank, plan):
    sides = {"train": shard(TRAIN, 1, rank), "rollout": shard(ROLLOUT, 0, rank)}
    for bad, message in [
        ({"hooks": {"wake": print}}, "unknown hook 'wake'"),
        ({"hooks": SimpleNamespace(sleep=3)}, "hook sleep is a int"),
        ({"optimizer": "adam"}, "an optimizer.*got str"),
    ]:
        with pytest.raises(reshard.Error, match=message):
            reshard.Executor(plan, **sides, **(bad if rank == 1 else {}))


def test_bad_hooks_or_optimizer_are_refused_on_all_ranks():
    run_ranks(_bind_badly, 2, compile_plan("resident"))


def planned_for_torch(plan):
    """The peak without the table of copies, which torch's allocator never sees."""
    report = plan.explain()
    return report["peak_device_bytes"] - report["peak_device_parts"]["tables"]


def _measure_peaks(rank, config, plans, transport):
    def bind_weights(plan, mode):
        train, engine = Layout(TRAIN, config).shard(checkpoint, rank), Engine(mode, rank, config)
        return reshard.Executor(
            plan, train=train, rollout=engine.weights, hooks=engine, transport=transport
        )

    checkpoint, cpu = make_checkpoint(config, 1), torch.device("cpu")
    return [switch_peak(partial(bind_weights, *each), cpu) for each in plans]


@pytest.mark.cpu_only
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_the_measured_peak_is_the_plans(transport):
    config = tiny_config(hidden_size=128, intermediate_size=96, num_hidden_layers=8, vocab_size=128)
    flags = {"config": config, "train_state": "none", "staging": 8192, "reserve": RANDOM_STATE}
    plans = [(compile_plan(mode, "weights", **flags), mode) for mode in MODES]
    # With less room than both sides need, an engine's weights are sent from the host.
    limit = plans[1][0].explain()["peak_device_bytes"] - 1
    plans.append((compile_plan("engine", "weights", device_memory=limit, **flags), "engine"))
    by_rank = run_ranks(_measure_peaks, 2, config, plans, transport)
    measured = [max(peaks) for peaks in zip(*by_rank, strict=True)]
    for (plan, _), peak in zip(plans, measured, strict=True):
        assert 0.95 <= peak / planned_for_torch(plan) <= 1
    assert max(measured[2:]) < 0.7 * measured[0]


def _measure_training_peak(rank, plan):
    model = fully_shard(TinyModel(), mesh=init_device_mesh(device_type(), (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(None).backward()
    optimizer.step()
    reshard.offload(model, optimizer)

    def bind():
        reshard.reload(model, optimizer)  # So that the allocator is seen to make the state.
        rollout = shard(ROLLOUT, 0, rank)
        return reshard.Executor(plan, train=model, rollout=rollout, optimizer=optimizer)

    return switch_peak(bind, torch.device("cpu"))


@pytest.mark.cpu_only
def test_the_plan_knows_the_size_of_real_training_state():
    # The reserve is for the model's buffer.
    plan = compile_plan("managed", reserve=4 + RANDOM_STATE)
    peak = max(run_ranks(_measure_training_peak, 2, plan))
    assert 0.95 <= peak / planned_for_torch(plan) <= 1
