"""A real SGLang server generates an FSDP2 trainer's greedy tokens, and survives its faults."""

import contextlib
import http.server
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import real_models
import requests
import reshard
import torch
import torch.distributed as dist
from launcher import run_ranks
from sglang_serving import KEY, call, generate, serve

pytestmark = pytest.mark.timeout(600)

PROMPT, COUNT = [5, 17, 3, 40, 9], 6
SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2}
# On a CPU, SGLang pads an MLP's width for tensor parallelism.
SIZES |= {"intermediate_size": 128, "max_position_embeddings": 2048}
EXPERTS = {"moe_intermediate_size": 64}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}
CHANGES = {
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "olmo2": {},
    "qwen3_moe": EXPERTS | {"head_dim": 16},
    "glm4_moe": EXPERTS | {"head_dim": 16, "num_nextn_predict_layers": 1},
    "deepseek_v3": EXPERTS | {"moe_layer_freq": 1, "rope_parameters": YARN | {"rope_theta": 1e4}},
}
# The key for generating, where a server has one.
USER = "user-key"


def build(family, seed=0, **changes):
    return real_models.build(family, seed, **SIZES | CHANGES[family] | changes)


@contextlib.contextmanager
def serving(folder, family, flags, **options):
    build(family).save_pretrained(folder)
    with serve(folder, flags, **options) as (url, _):
        yield url


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    flags = f"--tp 2 --enable-memory-saver --api-key {USER}"
    with serving(tmp_path_factory.mktemp("dense"), "qwen3", flags) as url:
        yield url


def on_trainer(function, *arguments):
    return run_ranks(function, 2, *arguments, timeout=280)


def connect(model, url, **options):
    return reshard.connect(model, url, api_key=KEY, timeout=60, **options)


def greedy(model):
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        for _ in range(COUNT):
            tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[0, len(PROMPT) :].tolist()


def served(url, **options):
    """Both ranks ask, so the second is likely to find the prompt in the cache."""
    dist.barrier()
    tokens = generate(url, PROMPT, COUNT, key=USER, **options)["output_ids"]
    dist.barrier()
    return tokens


def version_of(url):
    return call(url, "/model_info", key=USER)["weight_version"]


def step(model, seed):
    """Large enough to change the tokens."""
    tokens = torch.randint(128, (2, 8), generator=torch.Generator().manual_seed(seed))
    model(tokens, labels=tokens).loss.backward()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    optimizer.step()
    optimizer.zero_grad()


def train_and_sync(model, executor, url):
    last = served(url)
    for version in (1, 2, 3):
        step(model, version)
        expected = greedy(model)
        assert served(url) == last != expected
        executor.run(version=version, verify=True)
        assert (last := served(url)) == expected
        assert version_of(url) == str(version)


def follow(rank, url, family, delta=False):
    model = real_models.shard(build(family))
    assert served(url) == greedy(model)
    with connect(model, url, delta=delta) as executor:
        executor.audit()
        assert served(url) == greedy(model)
        train_and_sync(model, executor, url)
        step(model, 4)
        with executor.rollout(version=4):
            assert served(url) == greedy(model)
        assert served(url) == greedy(model)


def test_a_dense_model_follows_its_trainer(dense):
    on_trainer(follow, dense, "qwen3")


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("olmo2", "--tp 2 --dp-size 2"),
        ("qwen3_moe", "--tp 2 --attn-dp-size 2"),
    ],
)
def test_other_models_and_meshes_follow_their_trainer(tmp_path, family, flags):
    with serving(tmp_path, family, flags) as url:
        on_trainer(follow, url, family)


def test_deltas_arrive_in_the_background(tmp_path):
    with serving(tmp_path, "deepseek_v3", "--tp 2 --enable-memory-saver") as url:
        on_trainer(follow, url, "deepseek_v3", True)


def sleep_with_a_frozen_layer(rank, url):
    model = real_models.shard(build("deepseek_v3"))
    model.model.layers[0].self_attn.kv_b_proj.weight.requires_grad_(False)
    with connect(model, url, placement="colocated", exclude=["*.0.*kv_b_proj*"]) as executor:
        for seed in (1, 2):
            step(model, seed)
            with executor.rollout():
                assert served(url) == greedy(model)


def test_latent_attention_keeps_its_derived_tensors(tmp_path):
    with serving(tmp_path, "deepseek_v3", "--tp 2 --enable-memory-saver") as url:
        on_trainer(follow, url, "deepseek_v3")
        call(url, "/update_weights_from_disk", {"model_path": str(tmp_path)})
        on_trainer(sleep_with_a_frozen_layer, url)


def sleep_and_wake(rank, url):
    model = real_models.shard(build("qwen3"))
    with connect(model, url) as executor:
        executor.run()
    model.model.norm.weight.requires_grad_(False)
    options = {"placement": "colocated", "exclude": ["model.norm.weight"]}
    for version in (1, 2):  # The second connects to a server that sleeps.
        with connect(model, url, **options) as executor:
            for seed in (1, 2):
                step(model, seed)
                with executor.rollout(version=version):
                    assert served(url) == greedy(model)
            with pytest.raises(reshard.Error, match="asleep"):
                executor.run()
    with pytest.raises(reshard.Error, match=r"lost the values of .*input_layernorm"):
        connect(model, url, exclude=["*norm.weight"])
    with connect(model, url) as executor, ThreadPoolExecutor() as pool:
        early = pool.submit(generate, url, PROMPT, COUNT, key=USER)
        step(model, 3)
        assert not early.done()
        with executor.rollout():
            assert early.result()["output_ids"] == greedy(model)
        # Another client may put it to sleep too.
        dist.barrier()
        if rank == 0:
            call(url, "/release_memory_occupation", {})
        step(model, 4)
        with executor.rollout():
            assert served(url) == greedy(model)
        step(model, 5)
        if rank == 0:
            call(url, "/release_memory_occupation", {})
            call(url, "/resume_memory_occupation", {"tags": ["weights"]})
        executor.run()
        if rank == 0:
            call(url, "/resume_memory_occupation", {})
        assert served(url) == greedy(model)
    if rank == 0:
        call(url, "/release_memory_occupation", {})
    with pytest.raises(reshard.Error, match=r"lost the values of model\.norm"):
        connect(model, url, **options)
    with connect(model, url) as executor, executor.rollout():
        assert served(url) == greedy(model)


def test_a_server_sleeps_between_rollouts(dense):
    on_trainer(sleep_and_wake, dense)


def sync_during_a_request(rank, url, in_flight):
    model = real_models.shard(build("qwen3", seed=1))
    with connect(model, url, in_flight=in_flight) as executor, ThreadPoolExecutor() as pool:
        executor.run(version=1)
        before = greedy(model)
        step(model, 1)
        if rank == 0:
            request = pool.submit(generate, url, PROMPT, 400, key=USER)
            while not call(url, "/v1/loads", key=USER)["loads"][0]["num_running_reqs"]:
                time.sleep(0.02)
        executor.run(version=2)
        assert served(url) == greedy(model)
        if rank == 0:
            tokens, facts = request.result()["output_ids"], request.result()["meta_info"]
            assert tokens[:COUNT] == before[: len(tokens)]
            return len(tokens) == 400, facts["weight_version"], facts["num_retractions"]


@pytest.mark.parametrize(
    ("in_flight", "expected"),
    [("wait", (True, "1", 0)), ("keep", (True, "2", 1)), ("abort", (False, "1", 0))],
)
def test_requests_in_flight(dense, in_flight, expected):
    assert on_trainer(sync_during_a_request, dense, in_flight)[0] == expected


def refuse_syncs(rank, url):
    model = real_models.shard(build("qwen3", seed=2))
    with connect(model, url) as executor:
        executor.run(version=1)
        before = greedy(model)
        step(model, 1)

        @contextlib.contextmanager
        def refused(match):
            with pytest.raises(reshard.Error, match=match) as caught:
                yield
            assert caught.value.weights_intact
            assert (served(url), version_of(url)) == (before, "1")

        with refused("version"):
            executor.run(version=2 + rank)
        with refused("would change"):
            executor.audit()
        if rank == 0:
            call(url, "/begin_weight_update", {})
        with refused("another weight update is open"):
            executor.run(version=2)
        if rank == 0:
            call(url, "/end_weight_update", {})
        with refused("another model"):
            connect(build("qwen3", num_hidden_layers=3), url)
        executor.run(version=2)
        assert served(url) == greedy(model) != before


def test_a_refused_sync_leaves_the_server_serving(dense):
    on_trainer(refuse_syncs, dense)


def sync_packed(rank, url):
    model = real_models.shard(build("qwen3_moe"))
    before = greedy(model)
    with pytest.raises(reshard.Error, match=r"w2_weight.*packs that layer as a whole"):
        connect(model, url, exclude=["*.experts.*down_proj*"])
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.requires_grad_(False)
    with connect(model, url, exclude=["*.o_proj.weight"]) as executor:
        assert served(url) == before
        with pytest.raises(reshard.Error, match="qkv_proj") as caught:
            executor.audit()  # It sees what stays packed, but not what SGLang can unpack.
        assert "experts" not in str(caught.value)
        with pytest.raises(reshard.Error, match="version"):
            executor.run(version=rank)
        assert served(url) == before
        train_and_sync(model, executor, url)

        weight = model.model.layers[0].mlp.gate.weight.detach().to_local()
        values = weight.clone()
        weight.fill_(torch.inf)
        with pytest.raises(reshard.Error, match="cannot pack") as caught:
            executor.run(version=4)
        assert not caught.value.weights_intact
        with pytest.raises(requests.Timeout):
            generate(url, PROMPT, COUNT, timeout=2)
        weight.copy_(values)
        executor.run(version=5)
        assert served(url) == greedy(model)
    model.model.layers[0].mlp.experts.requires_grad_(False)
    options = {"placement": "colocated", "exclude": ["*.o_proj.weight", "*.0.mlp.experts.*"]}
    for seed in (5, 6):
        connect(model, url, **options).close()
        with connect(model, url, **options) as executor:
            step(model, seed)
            with executor.rollout():
                assert served(url) == greedy(model)
    with connect(model, url, **options) as executor:
        weight.zero_()
        with pytest.raises(reshard.Error, match=r"moved .*mlp.gate.weight.*CUDA graphs") as caught:
            executor.enter_rollout()
        assert not caught.value.weights_intact


def test_weights_are_packed_once_for_each_sync(tmp_path):
    with serving(tmp_path, "qwen3_moe", "--tp 2 --enable-memory-saver", pack=True) as url:
        on_trainer(sync_packed, url)


def with_draft(seed):
    """transformers has no multi-token-prediction layer, so this adds one, by its saved names."""
    model = build("glm4_moe", seed, num_hidden_layers=3)
    model.config.num_hidden_layers = 2
    layer, norm = model.model.layers[2], lambda: torch.nn.RMSNorm(64)
    layer.enorm, layer.hnorm = norm(), norm()
    layer.shared_head = torch.nn.ModuleDict({"norm": norm()})
    layer.eh_proj = torch.nn.Linear(128, 64, bias=False)
    generator = torch.Generator().manual_seed(seed)
    for tensor in layer.state_dict().values():
        tensor.normal_(generator=generator)
    return model


def checksums(url):
    """For each worker, those of the model's tensors and those of its draft's."""
    dist.barrier()
    ranks = call(url, "/weights_checker", {"action": "checksum"})["ranks"]
    dist.barrier()
    return [
        [
            {k: v for k, v in rank["checksums"].items() if k.startswith("draft.") == is_draft}
            for rank in ranks
        ]
        for is_draft in (False, True)
    ]


def sync_draft(rank, url):
    loaded, draft = checksums(url)
    assert any("eh_proj" in name for name in draft[0])
    with connect(real_models.shard(with_draft(1)), url) as executor:
        executor.run()
    assert all(now != then for now, then in zip(checksums(url), (loaded, draft), strict=True))
    with connect(real_models.shard(with_draft(0)), url) as executor:
        executor.run()
    assert checksums(url) == [loaded, draft]

    with pytest.warns(UserWarning, match="no sync will change SGLang's draft"):
        executor = connect(real_models.shard(build("glm4_moe", 2)), url, placement="colocated")
    with executor:
        for _ in range(2):
            with executor.rollout():
                now = checksums(url)
    assert now[0] != loaded
    changed = {name for name, value in now[1][0].items() if value != draft[0][name]}
    assert changed <= {"draft.model.embed_tokens.weight", "draft.lm_head.weight"}


def test_a_draft_gets_the_weights_that_the_trainer_has(tmp_path):
    with_draft(0).save_pretrained(tmp_path)
    flags = """--tp 2 --enable-memory-saver --speculative-algorithm EAGLE --speculative-num-steps 1
        --speculative-eagle-topk 1 --speculative-num-draft-tokens 2"""
    with serve(tmp_path, flags) as (url, _):
        on_trainer(sync_draft, url)


def refusal(rank, url, key):
    with pytest.raises(reshard.Error) as caught:
        reshard.connect(build("qwen3"), url, api_key=key, timeout=60)
    assert caught.value.weights_intact
    return str(caught.value)


def assert_refused(url, key, text):
    first, second = on_trainer(refusal, url, key)
    assert first == second
    assert first.startswith(url) and text in first and "\n" not in first


@pytest.mark.parametrize(("key", "text"), [(None, "needs a key"), (USER, "refuses the key")])
def test_a_missing_or_wrong_key_is_named(dense, key, text):
    assert_refused(dense, key, text)


def test_other_handlers_are_left_to_sglang(dense):
    with pytest.raises(AssertionError, match="must run between"):
        call(dense, "/plugin_weight_update", {"handler": "another"})


@pytest.mark.parametrize(
    ("flags", "options", "text"),
    [
        ("", {"key": None}, "start it with --admin-api-key"),
        ("", {"SGLANG_PLUGINS": "another"}, "has not loaded reshard's plug-in"),
        ("--pp-size 2", {}, "with --pp-size"),
    ],
)
def test_a_server_that_cannot_sync_is_named_and_still_serves(tmp_path, flags, options, text):
    with serving(tmp_path, "qwen3_moe", flags, **options) as url:
        assert_refused(url, KEY, text)
        assert generate(url, PROMPT, COUNT)["output_ids"] == greedy(build("qwen3_moe"))


class OlderRelease(http.server.BaseHTTPRequestHandler):
    """A mock of SGLang 0.5.12, which has no route for plug-ins."""

    def do_GET(self):
        self.send_response(200 if self.path == "/model_info" else 404)
        self.end_headers()
        self.wfile.write(json.dumps({"is_generation": True}).encode())

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()


def test_an_older_release_is_named():
    with http.server.HTTPServer(("127.0.0.1", 0), OlderRelease) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert_refused(f"http://127.0.0.1:{server.server_port}", KEY, "pip install sglang==1.0.1")
        server.shutdown()


def test_the_plug_in_is_silent_in_a_release_without_its_hooks(tmp_path):
    (tmp_path / "sglang.py").touch()
    program = """import importlib.metadata as m, sys
m.entry_points(group="sglang.srt.plugins")["reshard"].load()()
assert "sglang" in sys.modules and "torch" not in sys.modules"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")
