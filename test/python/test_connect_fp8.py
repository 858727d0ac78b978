"""An engine with FP8 weights gets what its loader makes of a quantised checkpoint."""

from types import SimpleNamespace

import devices
import pytest
import reshard
import torch
from launcher import run_ranks
from test_encodings import ENCODINGS, FP8, quantised
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

pytestmark = pytest.mark.any_device
EXPERTS, ROWS, COLS = 2, 256, 256


def frozen(tensor):
    return nn.Parameter(tensor, requires_grad=False)


class Engine(nn.Module):
    """Has half the columns of one weight, and half the rows of each expert."""

    def __init__(self, half, block, dtype, suffix="_scale_inv", element=FP8, stated=None):
        super().__init__()
        self.half = half
        self.config = SimpleNamespace(quantization_config=stated or {})
        for name, shape in (("down", (ROWS, COLS // 2)), ("experts", (EXPERTS, ROWS // 2, COLS))):
            blocks = [-(-size // edge) for size, edge in zip(shape[-2:], block, strict=True)]
            setattr(self, name, frozen(torch.zeros(shape).to(element)))
            setattr(self, name + suffix, frozen(torch.ones(*shape[:-2], *blocks).to(dtype)))

    def load_weights(self, weights):
        for name, tensor in weights:
            dim = 1 if tensor.shape[1] > 1 else None
            mine = tensor if dim is None else tensor.chunk(2, dim)[self.half]
            getattr(self, name).data.copy_(mine)


def follow_the_quantiser(rank):
    device = devices.device_type()
    torch.manual_seed(0)
    whole = {"down": torch.randn(ROWS, COLS), "experts": torch.randn(EXPERTS, ROWS, COLS)}
    mesh = init_device_mesh(device, (2,))
    trainer = {n: distribute_tensor(t.to(device), mesh, [Shard(0)]) for n, t in whole.items()}
    for block, scale, dtype, floor, divides in ENCODINGS:
        if block[0] == ROWS:
            continue  # One scale for the whole weight.
        stated = {"scale_fmt": "ue8m0"} if scale == "power_of_two" else {}
        engine, expected = (Engine(rank, block, dtype, stated=stated) for _ in range(2))
        for name, tensor in whole.items():
            pairs = [
                quantised(w, block, scale, floor, divides) for w in tensor.view(-1, ROWS, COLS)
            ]
            values, scales = (torch.stack(parts).squeeze(0) for parts in zip(*pairs, strict=True))
            if scale == "e8m0":
                scales = scales.to(torch.float8_e8m0fnu).view(dtype)
            expected.load_weights([(name, values), (f"{name}_scale_inv", scales)])
        with reshard.connect(trainer, engine.to(device)) as executor:
            executor.run(verify=True)
        for got, wanted in zip(engine.parameters(), expected.parameters(), strict=True):
            assert torch.equal(got.cpu().view(torch.uint8), wanted.view(torch.uint8)), (
                block,
                scale,
            )


def test_the_encoding_follows_from_the_engine():
    run_ranks(follow_the_quantiser, 2)


UE8M0 = {"scale_fmt": "ue8m0"}


@pytest.mark.parametrize(
    "config",
    [
        {"quantization_config": UE8M0},
        SimpleNamespace(quantization_config=SimpleNamespace(**UE8M0)),
        SimpleNamespace(text_config=SimpleNamespace(quantization_config=UE8M0)),
    ],
    ids=["dict", "object", "text_config"],
)
@pytest.mark.filterwarnings("ignore:the engines take only a part")
def test_powers_of_two_are_found_in_any_form_of_config(config):
    device = devices.device_type()
    engine = Engine(0, (128, 128), torch.float32).to(device)
    engine.config = config
    trainer = {"down": torch.randn(ROWS, COLS), "experts": torch.randn(EXPERTS, ROWS, COLS)}
    with reshard.connect({n: t.to(device) for n, t in trainer.items()}, engine) as executor:
        executor.run()
    _, scales = quantised(trainer["down"], (128, 128), "power_of_two", 1e-4, False)
    assert torch.equal(engine.down_scale_inv.cpu(), scales[:, :1])


def test_other_quantised_weights_are_refused_by_name():
    shapes = {"down": (ROWS, COLS), "experts": (EXPERTS, ROWS, COLS)}
    per_tensor = Engine(0, (128, 128), torch.float32)
    per_tensor.down_scale_inv = frozen(torch.ones(()))
    groups = {"group_0": {"weights": {"num_bits": 4, "type": "int"}}}

    def packed(**stated):
        engine = Engine(0, (128, 128), torch.float32, stated=stated)
        engine.down = frozen(torch.zeros(ROWS, COLS // 16, dtype=torch.int32))
        return engine

    for engine, message in [
        (per_tensor, r"down \[256, 128\] has scales of \[\]; expected one for each block"),
        (Engine(0, (128, 128), torch.float32, element=torch.int8), "integer and 4-bit"),
        (packed(quant_method="awq"), "the engine's awq has 4-bit weights"),
        (packed(quant_method="modelopt", quant_algo="NVFP4"), "NVFP4 has 4-bit"),
        (packed(quant_method="bitsandbytes", load_in_4bit=True), "bitsandbytes has 4-bit"),
        (packed(quant_method="compressed-tensors", config_groups=groups), "int4 has 4-bit"),
    ]:
        with pytest.raises(reshard.Error, match=message):
            reshard.trace_layout(engine, shapes)


def test_blocks_that_cut_across_the_trainers_are_refused():
    engine = Engine(0, (128, 128), torch.float32)
    train = reshard.layout_of({"down": torch.ones(ROWS + 8, COLS)})
    train.conversions = [lambda tensors: {"down": tensors["down"][8:]}]
    with pytest.raises(reshard.Error, match=r"FP8 blocks of down \[256, 256\] are not blocks"):
        reshard.trace_layout(engine, train)
