"""reshard.connect to vLLM's `LLM` and `AsyncLLM`, its trainer interface, adapters and drafts."""

import asyncio
import json
import os
import warnings

import pytest
import real_models
import reshard
import serving
import torch
from launcher import run_ranks
from serving import BACKEND, NEW_TOKENS, PROMPTS, server_tokens, trainer_tokens

CONFIG = {"weight_transfer_config": {"backend": "reshard"}}
REQUESTS = [{"prompt_token_ids": prompt} for prompt in PROMPTS]


def greedy():
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False)


def llm_tokens(llm):
    return [each.outputs[0].token_ids for each in llm.generate(REQUESTS, greedy(), use_tqdm=False)]


def trainer(folder):
    model = serving.build("dense")
    model.config.save_pretrained(folder)
    return model, torch.optim.AdamW(model.parameters(), 0.02)


def test_an_llm_with_workers_of_its_own(tmp_path):
    import vllm_generation

    model, optimizer = trainer(tmp_path)
    llm = vllm_generation.start(tmp_path, **CONFIG)
    try:
        with reshard.connect(model, llm, timeout=60) as executor:
            for version in range(2):
                serving.step(model, optimizer)
                executor.run(version)
                assert llm_tokens(llm) == trainer_tokens(model)
                assert llm.get_weight_version() == str(version)
    finally:
        llm.llm_engine.engine_core.shutdown()


def in_process(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", VLLM_RELOAD_MODE="direct")
    import vllm_generation

    model = real_models.shard(serving.build("experts"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    llm = vllm_generation.start(
        folder,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        enable_sleep_mode=True,
        seed=0,
    )
    llm.sleep(2)
    with reshard.connect(model, llm, optimizer, offload="optimizer", timeout=60) as executor:
        for version in range(2):
            serving.step(model, optimizer)
            with executor.rollout(version):
                assert llm_tokens(llm) == trainer_tokens(model)
            assert llm.llm_engine.is_sleeping()


def test_an_llm_inside_each_trainer_rank(tmp_path):
    serving.build("experts").config.save_pretrained(tmp_path)
    run_ranks(in_process, 2, tmp_path, timeout=280)


def test_an_async_llm_on_any_event_loop(tmp_path):
    import vllm_generation
    from vllm import AsyncEngineArgs
    from vllm.config import WeightTransferConfig
    from vllm.v1.engine.async_llm import AsyncLLM

    model, optimizer = trainer(tmp_path)
    config = WeightTransferConfig(backend="reshard")
    llm = AsyncLLM.from_engine_args(
        AsyncEngineArgs(str(tmp_path), weight_transfer_config=config, **vllm_generation.TINY)
    )

    async def tokens():
        answers = []
        for number, request in enumerate(REQUESTS):
            outputs = [each async for each in llm.generate(request, greedy(), str(number))]
            answers.append(list(outputs[-1].outputs[0].token_ids))
        return answers

    async def from_the_loop(executor):
        with pytest.raises(reshard.Error, match=r"asyncio\.to_thread"):
            executor.run(2)
        await asyncio.to_thread(executor.run, 2)
        assert await llm.get_weight_version() == "2"
        return await tokens()

    loop = asyncio.new_event_loop()
    try:
        # First before it has a loop, then while its loop stands still, and then while that runs.
        with reshard.connect(model, llm, timeout=60) as executor:
            for version in range(2):
                serving.step(model, optimizer)
                executor.run(version)
                assert loop.run_until_complete(tokens()) == trainer_tokens(model)
            serving.step(model, optimizer)
            assert loop.run_until_complete(from_the_loop(executor)) == trainer_tokens(model)
    finally:
        llm.shutdown()


def trainer_half(rank, url):
    import vllm_on_cpu  # noqa: F401
    from vllm.distributed.weight_transfer import base, clients, factory
    from vllm.plugins import load_general_plugins

    from reshard.vllm import InitInfo  # isort: skip

    load_general_plugins()
    model = real_models.shard(serving.build("dense"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    http = clients.HTTPVLLMWeightSyncClient(url)

    class Other:
        init_weight_transfer_engine = staticmethod(http.init_weight_transfer_engine)

    for client in (http, Other()):
        engine = factory.WeightTransferTrainerFactory.trainer_init(
            InitInfo({"timeout": 60}, rank=rank), client=client, source=base.ModuleSource(model)
        )
        serving.step(model, optimizer)
        engine.send_weights()
        engine.shutdown()
        serving.call(url, "/reset_prefix_cache", {})
        assert server_tokens(url) == trainer_tokens(model)


def test_the_trainer_half_of_the_back_end(tmp_path):
    with serving.serve_tiny("dense", tmp_path, *BACKEND) as (url, _):
        run_ranks(trainer_half, 2, url, timeout=280)


def with_adapter(**changes):
    import peft

    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]}
    options |= {"rank_pattern": {"down_proj": 8}}
    return peft.get_peft_model(serving.build("dense"), peft.LoraConfig(**options | changes))


def factors_alone(rank, url):
    # The server's adapter was saved with other modules and another scale.
    model = real_models.shard(with_adapter(lora_alpha=16, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, base = torch.optim.AdamW(trained, 0.02), trainer_tokens(model)
    with pytest.raises(reshard.Error, match="--enable-lora forces that"):
        reshard.connect(model, url, adapter=False, timeout=60)
    with pytest.raises(reshard.Error, match=r"no adapter 'other', only \['policy'\]"):
        reshard.connect(model, url, adapter="other", timeout=60)
    with reshard.connect(model, url, timeout=60) as executor:
        for version in range(2):
            serving.step(model, optimizer)
            stats = executor.run(version, verify=True)
            assert 0 < stats.bytes_sent <= 2 * sum(each.to_local().nbytes for each in trained)
            assert server_tokens(url, "policy") == trainer_tokens(model) != base
        executor.audit()
        assert server_tokens(url) == base
        model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] = 1.0
        with pytest.raises(reshard.Error, match="scales have changed"):
            executor.run()
    model.base_model.model.model.norm.weight.requires_grad_()
    with pytest.raises(reshard.Error, match=r"trains model\.norm\.weight"):
        reshard.connect(model, url, timeout=60)


def test_a_server_with_lora_gets_the_factors_alone(tmp_path):
    with_adapter().save_pretrained(tmp_path / "adapter")
    flags = ("--enable-lora", "--lora-modules", f"policy={tmp_path / 'adapter'}")
    with serving.serve_tiny("dense", tmp_path, *BACKEND, *flags, "-tp", 2) as (url, _):
        run_ranks(factors_alone, 2, url, timeout=280)


def with_prediction_layer(model):
    """MiMo is Qwen2 with one more layer, which transformers does not have."""
    size = model.config.hidden_size
    layer = type(model.model.layers[0])(model.config, 0)
    layer.input_proj = torch.nn.Linear(2 * size, size, bias=False)
    for name in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
        layer.add_module(name, torch.nn.RMSNorm(size))
    model.model.mtp_layers = torch.nn.ModuleList([layer])
    return model


def drafts(rank, folder):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm_generation

    model = serving.build("dense")
    config = model.config.to_dict() | {"architectures": ["MiMoForCausalLM"]}
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    speculative = {"method": "mtp", "num_speculative_tokens": 1}
    llm = vllm_generation.start(
        folder, speculative_config=speculative, enable_sleep_mode=True, **CONFIG
    )
    draft = llm.llm_engine.model_executor.driver_worker.worker.get_draft_model()
    (served,) = draft.model.mtp_layers.values()
    before = served.input_proj.weight.clone()
    with pytest.warns(UserWarning, match="no sync will change the draft model"):
        executor = reshard.connect(model, llm, timeout=60)
    for _ in range(2):
        with executor.rollout():
            assert torch.equal(served.input_proj.weight, before)

    (own,) = with_prediction_layer(model).model.mtp_layers
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no sync")
        executor = reshard.connect(model, llm, timeout=60)
    with executor.rollout():
        assert torch.equal(served.input_proj.weight, own.input_proj.weight)
        fused = torch.cat([own.mlp.gate_proj.weight, own.mlp.up_proj.weight])
        assert torch.equal(served.mtp_block.mlp.gate_up_proj.weight, fused)
        assert llm_tokens(llm) == trainer_tokens(model)


def test_prediction_layers_reach_the_draft_model(tmp_path):
    run_ranks(drafts, 1, tmp_path, group=False, timeout=280)
