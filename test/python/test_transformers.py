"""Real transformers models under real FSDP2, against what save_pretrained writes."""

import copy

import oracle
import real_models
import reshard
import torch
from launcher import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def check_both_sources(rank, model, preset, checkpoint, ranks):
    """The preset and layout_of each deliver the checkpoint, from the same pieces."""
    plans = []
    for layout in (preset, reshard.layout_of(model)):
        result = real_models.blank_like(checkpoint)
        plans.append(real_models.sync(model, layout, model, f"hf:replicas={ranks}", result))
        oracle.assert_same(result, checkpoint)
    real_models.assert_same_pieces(*plans, "train", rank)


def every_family(rank):
    for family in real_models.FAMILIES:
        with real_models.naming(family):
            model = real_models.build(family)
            checkpoint = real_models.checkpoint_of(model)
            # Three ranks cut most tensors unevenly, and leave one without experts.
            check_both_sources(rank, real_models.shard(model), "fsdp2:dp=3", checkpoint, 3)

    model = real_models.build("deepseek_v3", seed=1)
    checkpoint = real_models.checkpoint_of(model)
    target = real_models.shard(real_models.build("deepseek_v3", seed=2))
    real_models.sync(model, "hf:replicas=3", checkpoint, "fsdp2:dp=3", target)
    for name, tensor in target.named_parameters():
        assert torch.equal(tensor.full_tensor(), model.get_parameter(name)), name

    empty = real_models.shard(real_models.build("deepseek_v3").to("meta"))
    assert reshard.layout_of(empty) == reshard.layout_of(target)

    check_nested_tie_flags()


def check_nested_tie_flags():
    import transformers

    saved = real_models.build("qwen2_5_vl").config.to_dict()
    for outer, inner in ((False, False), (True, False), (False, True), (None, True)):
        config = copy.deepcopy(saved)
        config["text_config"]["tie_word_embeddings"] = inner
        config["tie_word_embeddings"] = outer
        if outer is None:
            del config["tie_word_embeddings"]
        model = transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig.from_dict(copy.deepcopy(config))
        )
        tied = model.lm_head.weight is model.get_input_embeddings().weight
        assert tied == (outer or inner)
        engine = real_models.blank_like(real_models.checkpoint_of(model))
        assert ("lm_head.weight" in engine) != tied
        real_models.sync(config, "hf:replicas=3,experts=fused", model, "hf:replicas=3", engine)
        assert not any(tensor.isnan().any() for tensor in engine.values())


def test_every_family_under_fsdp2():
    run_ranks(every_family, 3)


def tensor_parallel(model, mesh):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(),
    }
    for name, _ in model.named_modules():
        if name.endswith("_proj"):
            rowwise = name.endswith(("o_proj", "down_proj"))
            plan[name] = RowwiseParallel() if rowwise else ColwiseParallel()
    return parallelize_module(model, mesh, plan)


def two_axes(rank):
    for axes, preset in (
        (("dp", "tp"), "fsdp2:dp=2,tp=2"),
        (("replicas", "dp"), "fsdp2:dp=2,replicas=2"),
    ):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=axes)
        # Over TP, six rows become 2, 1, 2 and 1, where a plain cut gives 2, 2, 2 and 0.
        model = real_models.build("llama", intermediate_size=6)
        checkpoint = real_models.checkpoint_of(model)
        if "tp" in axes:
            model, mesh = tensor_parallel(model, mesh["tp"]), mesh["dp"]
        check_both_sources(rank, real_models.shard(model, mesh), preset, checkpoint, 4)


def test_fsdp2_over_tensor_parallelism_and_hsdp():
    run_ranks(two_axes, 4)
