"""A plan's peaks against the bytes that all processes take from the emulated driver."""

import json
from pathlib import Path

import emulator
import pytest
import reshard
import torch
from launcher import connect_store, run_ranks
from oracle import tiny_config
from reshard._native import _C
from reshard.commands._pieces import local_tensors
from switching import refusal
from unmapping import UnmappingEngine

pytestmark = pytest.mark.emulated

MIB = 2**20
GPU = torch.device("cuda", 0)
QWEN = json.loads((Path(__file__).parents[1] / "models/Qwen2.5-0.5B.json").read_text())
# Its matrices of 1 to 10 MiB share torch's segments, as those of the whole model do.
SMALL = QWEN | {"num_hidden_layers": 3, "vocab_size": 16384}
LARGE_HEAD = SMALL | {"vocab_size": 65536}
CACHE, CAPACITY = 64 * MIB, 1536 * MIB


def compile_plan(config=SMALL, **flags):
    return reshard.compile(config, "hf", "vllm", **{"staging": "16MiB"} | flags)


def make_side(plan, side, device=GPU):
    tensors = local_tensors(_C.Plan(plan.data), side, 0)
    return {each.name: torch.empty(each.shape, dtype=each.dtype, device=device) for each in tensors}


def take(size):
    return torch.empty(size, dtype=torch.uint8, device=GPU)


class Engine:
    """Has no memory until it wakes, and then a KV cache from torch."""

    def __init__(self, plan, cache=CACHE):
        self.cache_size, self.cache, self.woken, self.mapping = cache, None, [], None
        if _C.Plan(plan.data).managed:
            self.weights = make_side(plan, "rollout")
            for tensor in self.weights.values():
                tensor.untyped_storage().resize_(0)
            torch.cuda.empty_cache()
        else:
            self.mapping = UnmappingEngine(make_side(plan, "rollout", "meta"), GPU)
            self.weights = self.mapping.weights

    def wake_weights(self):
        self.woken.append("weights")
        if self.mapping:
            self.mapping.wake_weights()

    def wake_cache(self):
        self.woken.append("cache")
        self.cache = take(self.cache_size)

    def sleep(self):
        self.cache = None
        if self.mapping:
            self.mapping.sleep()


def make_trainer(plan, with_state):
    train, optimizer = make_side(plan, "train"), None
    if with_state:
        optimizer = torch.optim.SGD(train.values())
        for weight in train.values():
            optimizer.state[weight] = {name: torch.empty_like(weight) for name in ("m", "v")}
    return train, optimizer


def fill(side, version):
    for tensor in side.values():
        tensor.fill_(version)


def holds(side, version):
    ends = (tensor.view(-1)[index] for tensor in side.values() for index in (0, -1))
    return all(each.item() == version for each in ends)


def _cycle(process, plan, sides, with_state):
    """Returns the bytes in use when bound, and for each switch its peak and what rollout held."""
    store, arguments = connect_store(), {}
    if "rollout" in sides[process]:
        engine = Engine(plan)
        arguments |= {"rollout": engine.weights, "hooks": engine}
        store.set("asleep", "")
    if "train" in sides[process]:
        store.wait(["asleep"])
        arguments["train"], arguments["optimizer"] = make_trainer(plan, with_state)
    executor = reshard.Executor(plan, **arguments, store=store, rank=0, timeout=60)
    start, switches = emulator.bytes_in_use(), []
    for version in (1, 2, 3):
        fill(arguments.get("train", {}), version)
        if process == 0:
            emulator.reset_peak()
        with executor.rollout(verify=version == 3):
            assert holds(arguments.get("rollout", {}), version)
            during = emulator.bytes_in_use()
            store.set(f"read/{version}/{process}", "")
            store.wait([f"read/{version}/{each}" for each in range(len(sides))])
        assert holds(arguments.get("train", {}), version)
        switches.append((emulator.peak_bytes(), during - CACHE))
    return start, switches


ONE_PROCESS, TWO_PROCESSES = [("train", "rollout")], [("train",), ("rollout",)]


def check_cycles(plan, sides, with_state=False):
    report = plan.explain()
    assert report["device"] == "cuda"
    with emulator.machine(gpus=1, memory=CAPACITY):
        start, switches = run_ranks(_cycle, len(sides), plan, sides, with_state, group=False)[0]
    peak, beside_cache = report["peak_device_bytes"], report["rollout_device_bytes"]
    # Before the first switch, the trainer's tensors lie as the job has laid them out.
    for (measured, held), bound in zip(switches, (max(start, peak), peak, peak), strict=True):
        assert measured <= bound
        promised, left = CAPACITY - beside_cache, CAPACITY - held
        assert promised <= left <= 1.02 * promised and left - promised <= 4 * MIB
    return start, [measured for measured, _ in switches]


@pytest.mark.parametrize("sides", [ONE_PROCESS, TWO_PROCESSES], ids=["one", "two"])
@pytest.mark.parametrize("memory", ["managed", "engine"])
def test_the_peak_bounds_the_drivers_bytes(memory, sides):
    flags = {"offload": "optimizer,weights", "train_state": "optimizer", "kv_cache": CACHE}
    check_cycles(compile_plan(rollout_memory=memory, **flags), sides, with_state=True)


@pytest.mark.parametrize(
    ("config", "sides"), [(QWEN, ONE_PROCESS), (LARGE_HEAD, TWO_PROCESSES)], ids=["whole", "two"]
)
def test_weights_that_leave_in_the_transfer_reach_the_driver(config, sides):
    flags = {"offload": "weights", "train_state": "none", "kv_cache": CACHE}
    plan = compile_plan(config, rollout_memory="managed", **flags)
    assert plan.explain()["peak_device_moment"] == "during the transfer"
    start, peaks = check_cycles(plan, sides)
    assert start <= plan.explain()["peak_device_bytes"]
    # The first sends from the host, and the later ones have both sides in part.
    assert peaks[0] < peaks[1] == peaks[2]


def _wake_through_torch(_, plan):
    train, rollout = make_side(plan, "train"), make_side(plan, "rollout")
    shapes = {name: tensor.shape for name, tensor in rollout.items()}

    def resize(awake):
        for name, tensor in rollout.items():
            tensor.data = tensor.new_empty(shapes[name] if awake else 0)

    hooks = {"wake_weights": lambda: resize(True), "sleep": lambda: resize(False)}
    executor = reshard.Executor(plan, train=train, rollout=rollout, hooks=hooks)
    resize(False)
    fill(train, 2)
    with executor.rollout():
        assert holds(rollout, 2)
        return emulator.bytes_in_use()


def test_an_engine_that_wakes_through_torch_is_packed_too():
    # Two of its matrices fill two thirds of a usual segment.
    config = SMALL | {"num_hidden_layers": 24, "hidden_size": 1792, "intermediate_size": 2048}
    plan = compile_plan(config, offload="weights", rollout_memory="engine")
    with emulator.machine(gpus=1, memory=4 << 30):
        (held,) = run_ranks(_wake_through_torch, 1, plan, group=False)
    assert held <= plan.explain()["rollout_device_bytes"] + 44 * MIB


def fill_cache(leave=0):
    take((torch.cuda.mem_get_info()[0] - leave) // (2 * MIB) * 2 * MIB)
    assert torch.cuda.mem_get_info()[0] < leave + 2 * MIB


def _wake_beside_dead_activations(process, plan):
    store = connect_store()
    if process == 1:
        engine = Engine(plan)
        store.set("asleep", "")
        executor = reshard.Executor(plan, rollout=engine.weights, hooks=engine, store=store, rank=0)
    else:
        store.wait(["asleep"])
        executor = reshard.Executor(plan, train=make_side(plan, "train"), store=store, rank=0)
    for step in range(2):
        if process == 0:
            fill_cache()
        with executor.rollout():
            pass
        store.set(f"back/{step}/{process}", "")
        store.wait([f"back/{step}/{each}" for each in range(2)])


def test_the_trainers_cache_is_returned_though_nothing_is_offloaded():
    flags = {"offload": "auto", "train_state": "none", "kv_cache": CACHE, "device_memory": "1GiB"}
    plan = compile_plan(rollout_memory="engine", **flags)
    assert plan.explain()["exit"] == ["sleep"]
    with emulator.machine(gpus=1, memory=1 << 30):
        run_ranks(_wake_beside_dead_activations, 2, plan, group=False)


def _bind_and_verify_with_a_full_cache(_, plan):
    train, rollout = make_side(plan, "train"), make_side(plan, "rollout")
    fill(train, 3)
    fill_cache()
    executor = reshard.Executor(plan, train=train, rollout=rollout)
    fill_cache()
    executor.run(verify=True)
    assert holds(rollout, 3)
    # Memory that is in use cannot be had, but the executor outlives that.
    torch.cuda.empty_cache()
    everything = take(torch.cuda.mem_get_info()[0])
    assert refusal(executor.run, verify=True).kind == "memory"
    del everything
    executor.run(verify=True)


def test_binding_and_verifying_take_memory_from_torchs_cache():
    plan = compile_plan(tiny_config(vocab_size=64))
    with emulator.machine(gpus=1, memory=128 * MIB):
        run_ranks(_bind_and_verify_with_a_full_cache, 1, plan, group=False)


def _crowd_the_engine(_, plan, crowd, settings):
    torch._C._accelerator_setAllocatorSettings(settings)
    engine, train = Engine(plan, cache=200 * MIB), make_side(plan, "train")
    fill(train, 5)
    executor = reshard.Executor(plan, train=train, rollout=engine.weights, hooks=engine)
    if crowd == "fragments":
        # A small tensor that is cut from a dead activation's segment keeps all of that.
        take(200 * MIB)
        kept = take(22 * MIB)
    else:
        kept = take(crowd)
    try:
        with executor.rollout():
            assert holds(engine.weights, 5)
    except reshard.Error as error:
        assert executor.phase == "train" and holds(train, 5) and kept.numel()
        return error.kind, str(error), engine.woken
    return None


def crowded(crowd, settings="expandable_segments:False", offload="weights"):
    flags = {"offload": offload, "train_state": "none", "kv_cache": 200 * MIB}
    plan = compile_plan(rollout_memory="engine", **flags)
    with emulator.machine(gpus=1, memory=plan.explain()["peak_device_bytes"] + 100 * MIB):
        return run_ranks(_crowd_the_engine, 1, plan, crowd, settings, group=False)[0]


def test_fragmentation_is_named_before_the_wake_with_a_remedy_that_works():
    kind, message, woken = crowded("fragments", offload="none")
    assert kind == "memory" and woken == ["weights"]
    assert "for the KV cache, which needs 200 MiB" in message
    assert "fragmented" in message and "expandable_segments:True" in message
    assert crowded("fragments", "expandable_segments:True", offload="none") is None


def test_memory_that_the_plan_does_not_count_is_named_before_the_wake():
    kind, message, woken = crowded(340 * MIB, offload="none")
    assert kind == "memory" and woken == []
    assert "for the engine's weights" in message and "more in `reserve`" in message
    # Weights that may leave make room for the engine's, but then nothing is left to go.
    kind, message, woken = crowded(230 * MIB)
    assert kind == "memory" and woken == ["weights"]
    assert "for the KV cache" in message and "more in `reserve`" in message


def _switch_when_crowded(process, plan):
    store, engine = connect_store(), Engine(plan) if process == 1 else None
    sides = {"rollout": engine.weights} if engine else {}
    store.set(f"ready/{process}", "")
    store.wait(["ready/1"])
    sides = sides or {"train": make_side(plan, "train")}
    executor, crowd = reshard.Executor(plan, **sides, store=store, rank=0, timeout=60), None
    for version in (1, 2):
        fill(sides.get("train", {}), version)
        with executor.rollout():
            assert holds(sides.get("rollout", {}), version)
        if not engine and crowd is None:
            crowd = take(torch.cuda.mem_get_info()[0] - 50 * MIB)


def test_a_trainer_in_another_process_sends_from_the_host_when_room_is_short():
    plan = compile_plan(LARGE_HEAD, offload="weights", rollout_memory="managed")
    with emulator.machine(gpus=1, memory=512 * MIB):
        run_ranks(_switch_when_crowded, 2, plan, group=False)


def _wake_all_at_once(_, plan):
    engine = Engine(plan, cache=200 * MIB)
    hooks = {"wake_weights": lambda: (engine.wake_weights(), engine.wake_cache())}
    hooks |= {"wake_cache": lambda: None, "sleep": engine.sleep}
    train = make_side(plan, "train")
    executor = reshard.Executor(plan, train=train, rollout=engine.weights, hooks=hooks)
    for _ in range(2):
        with executor.rollout():
            assert torch.cuda.mem_get_info()[0] < engine.cache.numel()


def test_a_cache_that_woke_with_the_weights_needs_no_more_room():
    plan = compile_plan(rollout_memory="engine", train_state="none", kv_cache=200 * MIB)
    with emulator.machine(gpus=1, memory=plan.explain()["peak_device_bytes"] + 40 * MIB):
        run_ranks(_wake_all_at_once, 1, plan, group=False)


def _switch_and_allocate(_, plan):
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
    engine = Engine(plan)
    executor = reshard.Executor(plan, train=make_side(plan, "train"), rollout=engine.weights)
    with executor.rollout():
        pass
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings["expandable_segments"], settings["max_split_size"]


def test_the_jobs_allocator_settings_are_left_as_they_were():
    plan = compile_plan(offload="weights", rollout_memory="managed")
    assert run_ranks(_switch_and_allocate, 1, plan, group=False) == [(False, 64 * MIB)]


def _bind(_, plan):
    with pytest.warns(match="proved for a CPU"):
        reshard.Executor(plan, train=make_side(plan, "train"), rollout=make_side(plan, "rollout"))


def test_a_limit_that_was_proved_for_a_cpu_is_pointed_out():
    run_ranks(
        _bind, 1, compile_plan(tiny_config(), device="cpu", device_memory="1GiB"), group=False
    )
