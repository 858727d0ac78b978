"""FP8 quantisation and LoRA merges, against the same arithmetic in torch."""

import pytest
import reshard
import torch
from oracle import make_checkpoint, tiny_config
from switching import Switch, refusal, sync_twice

pytestmark = pytest.mark.any_device

BLOCKY = tiny_config(
    hidden_size=200,
    intermediate_size=768,
    num_hidden_layers=1,
    num_attention_heads=2,
    head_dim=128,
)


def is_projection(name):
    return name.endswith("_proj.weight")


def quantise(weight):
    """FP8 values and their scales, both as fp32."""
    values = weight.float().clone()
    scales = []
    for rows in values.split(128):
        scales.append([])
        for block in rows.split(128, dim=1):
            scales[-1].append(block.abs().max().clamp(min=1e-4) / 448)
            block *= 1 / scales[-1][-1]
    return values.to(torch.float8_e4m3fn).float(), torch.tensor(scales)


class Transformed(Switch):
    """Adapters on the trainer if its layout has `lora`, and FP8 if the rollout has `quant`."""

    def adapters(self, version):
        generator, size = torch.Generator().manual_seed(version), self.train.size("lora")
        # Small integers keep the product exact, in whatever order it is summed.
        return {
            name: [
                torch.randint(-3, 4, shape, generator=generator).float()
                for shape in ((size, weight.shape[1]), (len(weight), size))
            ]
            for name, weight in make_checkpoint(self.config, version).items()
            if is_projection(name) and "lora" in self.train.keys
        }

    def source(self, rank, version):
        tensors = super().source(rank, version)
        for name, factors in self.adapters(version).items() if tensors else ():
            module = name.removesuffix(".weight")
            tensors[f"{module}.base_layer.weight"] = tensors.pop(name)
            whole = {
                f"{module}.lora_{x}.default.weight": f for x, f in zip("AB", factors, strict=True)
            }
            tensors |= {key: t.float() for key, t in self.train.shard(whole, rank).items()}
        return tensors

    def expected(self, rank, version):
        weights = self.train.cast(self.checkpoint(version))
        for name, (a, b) in self.adapters(version).items():
            scale = self.train.size("lora_alpha") / self.train.size("lora")
            weights[name] = weights[name].float() + scale * (b @ a)
        result = self.rollout.shard(weights, rank)
        if "quant" not in self.rollout.keys or result is None:
            return result
        pairs = {name: quantise(w) for name, w in weights.items() if is_projection(name)}
        self.rollout.dtype, dtype = torch.float32, self.rollout.dtype
        values, scales = (
            self.rollout.shard(weights | {name: pair[i] for name, pair in pairs.items()}, rank)
            for i in (0, 1)
        )
        self.rollout.dtype = dtype
        for name in filter(is_projection, values):
            result[name] = values[name].to(torch.float8_e4m3fn)
            result[f"{name}_scale_inv"] = scales[name]
        return result


@pytest.mark.parametrize(("route", "staging"), [("pulls", "1MiB"), ("staged", "64KiB")])
@pytest.mark.parametrize(
    ("train", "rollout"),
    [
        ("fsdp2:dp=4", "vllm:tp=2,quant=fp8"),  # Shards of 192 rows, blocks of 128.
        ("megatron:tp=2,dtype=float32", "vllm:quant=fp8,replicas=2"),
        ("fsdp2:dp=3,lora=1,lora_alpha=1", "vllm:tp=2"),
        ("fsdp2:dp=3,lora=4,lora_alpha=2", "vllm:tp=2,quant=fp8"),
    ],
)
def test_equal_to_torch(train, rollout, route, staging):
    Transformed(BLOCKY, train, rollout, route, staging=staging).launch(sync_twice)


def test_a_cut_inside_a_block_is_refused():
    config = BLOCKY | {"intermediate_size": 384}
    error = refusal(reshard.compile, config, train="fsdp2:dp=2", rollout="vllm:tp=2,quant=fp8")
    assert "block of 128" in str(error)
