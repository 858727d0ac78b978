"""After a sync, an engine holds what its own loader gives, whatever that loader does."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import devices
import pytest
import real_models
import reshard
import torch
from launcher import run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.any_device
LAYERS = 3


def parameter(*shape, dtype=torch.bfloat16, fill=7):
    return nn.Parameter(torch.full(shape, fill, dtype=dtype), requires_grad=False)


class Trainer(nn.Module):
    def __init__(self, size=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Module() for _ in range(LAYERS))
        for layer in self.layers:
            for name in "qkv":
                setattr(layer, name, nn.Parameter(torch.empty(size, size)))
            layer.register_buffer("table", torch.empty(6, dtype=torch.int64))

    def randomise(self, seed):
        """Returns the checkpoint."""
        generator, checkpoint = torch.Generator().manual_seed(seed), {}
        for name, tensor in self.state_dict().items():
            whole = (torch.randn(tensor.shape, generator=generator) * 3).to(tensor.dtype)
            checkpoint[name] = whole.to(tensor.device)
            if hasattr(tensor, "to_local"):
                mesh = tensor.device_mesh
                tensor, whole = tensor.to_local(), whole.chunk(mesh.size())[mesh.get_local_rank()]
            tensor.copy_(whole)
        return checkpoint


class Engine(nn.Module):
    """Each layer has half the rows of q, k and v in one weight. `take` loads one of the three."""

    def __init__(self, half=0, size=8):
        super().__init__()
        self.half = half
        self.layers = nn.ModuleList(nn.Module() for _ in range(LAYERS))
        for layer in self.layers:
            layer.qkv = parameter(3, size // 2, size)
            layer.register_buffer("table", torch.zeros(6, dtype=torch.int32))
            self.extend(layer)

    def extend(self, layer):
        pass

    def mine(self, tensor):
        return tensor.chunk(2)[self.half]

    def take(self, layer, index, tensor):
        layer.qkv.data[index].copy_(self.mine(tensor))

    def finish(self, layer):
        pass

    def load_weights(self, weights):
        for name, tensor in weights:
            _, number, key = name.split(".")
            if key == "table":
                self.layers[int(number)].table.copy_(tensor)
            else:
                self.take(self.layers[int(number)], "qkv".index(key), tensor)
        for layer in self.layers:
            self.finish(layer)


class Computes(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, index, -torch.exp(tensor.float()) if index == 1 else tensor)


class ComputesInPlace(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, index, tensor)
        layer.qkv.data[index, :, :3] += 1


class RoundsOnTheWay(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, index, tensor.half())


class Shuffles(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, index, tensor.flatten().roll(5).view_as(tensor).flip(0))


class NeedsAllThree(Engine):
    def load_weights(self, weights):
        weights = dict(weights)
        for number, layer in enumerate(self.layers):
            parts = [self.mine(weights[f"layers.{number}.{key}"]) for key in "qkv"]
            layer.qkv.data = torch.stack(parts).to(layer.qkv)
            layer.table.copy_(weights[f"layers.{number}.table"])


class UsesATemporary(Engine):
    def take(self, layer, index, tensor):
        temporary = torch.ones(tensor.shape[1], tensor.shape[0] // 2, device=tensor.device)
        temporary[1:] = self.mine(tensor).T[1:]
        layer.qkv.data[index] = temporary.T


class Pads(Engine):
    """One padding is never written, one is cleared and one is filled."""

    def extend(self, layer):
        layer.sinks = parameter(3, 12, fill=-torch.inf)

    def take(self, layer, index, tensor):
        super().take(layer, index, tensor)
        if index:
            layer.sinks.data[index].fill_(index - 1)
        layer.sinks.data[index, 2:10] = tensor[0]


class Derives(Engine):
    def extend(self, layer):
        layer.summed = None
        layer.register_buffer("view", layer.qkv.data[0], persistent=False)

    def finish(self, layer):
        layer.summed = layer.qkv.sum(1)
        layer.again = {"turned": layer.summed.T.contiguous() * 2}


class DerivesFromComputed(Derives, Computes):
    pass


class ReplacesParameters(Engine):
    def extend(self, layer):
        layer.whole = parameter(8, 8)

    def take(self, layer, index, tensor):
        super().take(layer, index, tensor)
        if index == 2:
            layer.whole = nn.Parameter(tensor.bfloat16(), requires_grad=False)


class HasColumnMajorWeights(Engine):
    def extend(self, layer):
        layer.qkv.data = layer.qkv.data.transpose(1, 2).contiguous().transpose(1, 2)


class UsesThreads(Engine):
    def take(self, *arguments):
        with ThreadPoolExecutor() as pool:
            pool.submit(super().take, *arguments).result()


class LooksAtValues(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, index, tensor / tensor.abs().max().item() if index == 1 else tensor)


class CarriesANumber(Engine):
    """What it has seen in the first layer goes into the last one's weights."""

    def load_weights(self, weights):
        self.factor = 1.0
        super().load_weights(weights)

    def take(self, layer, index, tensor):
        if layer is self.layers[0] and index == 0:
            self.factor = tensor[0, 0].item()
        super().take(layer, index, tensor * self.factor if layer is self.layers[-1] else tensor)


class UsesNumpy(Engine):
    def extend(self, layer):
        layer.ranked = parameter(8, 8, dtype=torch.float32)

    def take(self, layer, index, tensor):
        super().take(layer, index, tensor)
        if index == 0 and tensor.is_cpu:
            layer.ranked.data.numpy()[:] = tensor.numpy().argsort()
        elif index == 0:
            layer.ranked.data.copy_(torch.from_numpy(tensor.cpu().numpy().argsort()))


class LooksAndDerives(Derives, LooksAtValues):
    pass


class Accumulates(Engine):
    def take(self, layer, index, tensor):
        layer.qkv.data[index].add_(self.mine(tensor))


MOVED = [Engine, NeedsAllThree, ReplacesParameters, HasColumnMajorWeights, UsesThreads]
REPLAYED = [Computes, ComputesInPlace, RoundsOnTheWay, Shuffles, UsesATemporary, Pads]
REPLAYED += [Derives, DerivesFromComputed]
LOADED = [LooksAtValues, CarriesANumber, UsesNumpy, LooksAndDerives, Accumulates]


def tensors_of(engine):
    found = dict(engine.named_parameters()) | dict(engine.named_buffers())
    for number, layer in enumerate(engine.layers):
        own = vars(layer) | getattr(layer, "again", {})
        found |= {f"{number}.{key}": t for key, t in own.items() if isinstance(t, torch.Tensor)}
    return found


def assert_equal(engine, expected):
    torch.testing.assert_close(tensors_of(engine), tensors_of(expected), rtol=0, atol=0)


def built(cls, *arguments):
    with torch.device(devices.device_type()):
        return cls(*arguments)


def sharded_trainer(size=8):
    mesh = init_device_mesh(devices.device_type(), (2,))
    return fully_shard(built(Trainer, size), mesh=mesh)


@torch.no_grad()
def follow_the_loader(rank, kinds, loaded_first):
    trainer = sharded_trainer()
    for kind in kinds:
        engine, expected = built(kind, rank), built(kind, rank)
        checkpoint = trainer.randomise(0)
        for each in (engine, expected) if loaded_first else ():
            each.load_weights(copy.deepcopy(checkpoint).items())
        with reshard.connect(trainer, engine, timeout=30) as executor:
            assert_equal(engine, expected)
            if loaded_first and kind is not Accumulates:
                executor.audit()
            addresses = {name: tensor.data_ptr() for name, tensor in tensors_of(engine).items()}
            for step in (1, 2):
                expected.load_weights(trainer.randomise(step).items())
                with pytest.raises(reshard.Error, match=r"layers\.2\.qkv"):
                    executor.audit()
                executor.run(verify=True)
                assert_equal(engine, expected)
            assert all(tensors_of(engine)[n].data_ptr() == at for n, at in addresses.items()), kind
            report = executor.plan.explain()
            assert bool(report["by_loader"]["tensors"]) == (kind in LOADED), kind
            assert kind not in MOVED or not report["replayed"]["tensors"], kind


@pytest.mark.parametrize("loaded_first", [True, False])
@pytest.mark.parametrize("kinds", [MOVED, REPLAYED, LOADED], ids=["moved", "replayed", "loaded"])
def test_a_sync_equals_the_loader(kinds, loaded_first):
    run_ranks(follow_the_loader, 2, kinds, loaded_first)


def test_values_for_the_loader_arrive_a_few_at_a_time():
    layout = reshard.trace_layout(LooksAtValues(0, 512), Trainer(512).state_dict())
    inboxes = [buffer for buffer in layout._document["buffers"] if "batch" in buffer]
    assert len(inboxes) == 3 * LAYERS
    assert len({inbox["batch"] for inbox in inboxes}) == 3 * LAYERS


@pytest.mark.filterwarnings("ignore:the engines take only a part")
def test_a_loader_is_recorded_on_the_meta_device_at_any_size():
    size = 1 << 18
    with torch.device("meta"):
        trainer, engine = Trainer(size), DerivesFromComputed(1, size)
    train = reshard.layout_of(trainer)
    plan = reshard.compile(None, train, reshard.trace_layout(engine, train), staging="64GiB")
    assert "layers.{layer}.qkv" in plan.summary()


@torch.no_grad()
def seeds_and_meshes(rank):
    device = devices.device_type()
    trainer = fully_shard(built(Trainer), mesh=init_device_mesh(device, (4,)))
    checkpoint = trainer.randomise(0)
    with torch.inference_mode():
        engine, expected = built(Computes, rank % 2), built(Computes, rank % 2)
        expected.load_weights(checkpoint.items())
    with reshard.connect(trainer, engine, rollout_memory="managed") as executor, executor.rollout():
        assert_equal(engine, expected)
        ranks = torch.distributed.get_process_group_ranks(executor.process_group("tp"))
        assert len(ranks) == 2
        return torch.rand((), device=device).item()


def test_each_of_two_engines_gets_a_seed_of_its_own():
    first, second, third, fourth = run_ranks(seeds_and_meshes, 4)
    assert first == second != third == fourth


@torch.no_grad()
def apart(rank):
    trainer = built(Trainer) if rank == 1 else None
    engine = built(LooksAndDerives, rank // 2) if rank != 1 else None
    checkpoint = (trainer or built(Trainer)).randomise(0)
    with reshard.connect(trainer, engine, placement="separate") as executor:
        executor.run(verify=True)
    if engine:
        expected = built(LooksAndDerives, rank // 2)
        expected.load_weights(checkpoint.items())
        assert_equal(engine, expected)


def test_trainer_and_engine_may_be_on_different_ranks():
    run_ranks(apart, 3)


class SkipsV(Engine):
    def take(self, layer, index, tensor):
        if index < 2:
            super().take(layer, index, tensor)


class Overwrites(Engine):
    def take(self, layer, index, tensor):
        super().take(layer, min(index, 1), tensor)


class Fails(Engine):
    def take(self, layer, index, tensor):
        assert self.half == 0 or layer is not self.layers[1], "no such weight"
        super().take(layer, index, tensor)


class HasMore(Engine):
    def extend(self, layer):
        layer.own = parameter(4)


class IsNarrower(Engine):
    def __init__(self, half):
        super().__init__(half, size=4)

    def mine(self, tensor):
        return super().mine(tensor[:4, :4])


@torch.no_grad()
def refusals(rank):
    trainer, short = sharded_trainer(), built(Trainer)
    del short.layers[2]
    for model, kind, options, message in [
        (trainer, SkipsV, {}, r"layers\.\S+\.v.*exclude"),
        (trainer, Overwrites, {}, r"writes both layers\.0\.k and another .* layers\.0\.qkv"),
        (trainer, Fails, {}, r"rank 1: the loader failed on layers\.1\.[qk] \[8, 8\]: .*no such"),
        (short, Engine, {}, r"nothing that the engine loads into layers\.2\.qkv;"),
        (trainer, Engine, {"stagging": 1}, "has no option stagging"),
        (trainer, Engine, {"staging": "much"}, "much"),
        (trainer, Engine, {"placement": "separate"}, "rank 0 has both"),
    ]:
        engine = built(kind, rank)
        with pytest.raises(reshard.Error, match=message):
            reshard.connect(model, engine, timeout=30, **options)
        assert_equal(engine, built(kind, rank))
    with pytest.raises(reshard.Error, match="rank 1: engine is 7"):
        reshard.connect(trainer, 7 if rank else built(Engine))
    with pytest.raises(reshard.Error, match="servers and others a module"):
        reshard.connect(trainer, "a server" if rank else built(Engine))

    checkpoint, engine = trainer.randomise(0), built(SkipsV, rank)
    with reshard.connect(trainer, engine, exclude=["*.v"]) as executor:
        executor.run()
    expected = built(SkipsV, rank)
    expected.load_weights(checkpoint.items())
    assert_equal(engine, expected)
    with pytest.warns(UserWarning, match=r"no sync will change layers\.0\.own"):
        reshard.connect(trainer, built(HasMore, rank)).close()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reshard.connect(trainer, built(IsNarrower, rank)).close()
    assert rank or any("q (4 x 4 of 8 x 8)" in str(w.message) for w in caught)

    train = reshard.layout_of(trainer)
    plan = reshard.compile(None, train, reshard.trace_layout(built(Computes, rank), train))
    with pytest.raises(reshard.Error, match="replay"):
        reshard.Executor(plan, train=trainer, rollout=built(Computes, rank))


def test_what_would_leave_a_wrong_weight_is_refused_on_all_ranks():
    run_ranks(refusals, 2)


class Checkpoint(nn.Module):
    """An engine that takes just the tensors of a saved checkpoint."""

    def __init__(self, saved):
        super().__init__()
        self.indices = {name: index for index, name in enumerate(saved)}
        self.weights = nn.ParameterList(torch.zeros_like(tensor) for tensor in saved.values())

    def load_weights(self, weights):
        for name, tensor in weights:
            self.weights[self.indices[name]].data.copy_(tensor)


def converts_for_another_rank(rank):
    model = real_models.build("mixtral")
    saved = real_models.checkpoint_of(model)
    engine = Checkpoint(saved) if rank else None
    assert saved.keys() != model.state_dict().keys()
    with reshard.connect(None if rank else model, engine) as executor:
        executor.run()
    assert not rank or all(map(torch.equal, engine.weights, saved.values()))


@pytest.mark.cpu_only
def test_an_engine_on_another_rank_is_recorded_on_the_saved_names():
    run_ranks(converts_for_another_rank, 2)
