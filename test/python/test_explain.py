"""`reshard explain` and `reshard suggest`."""

import json
import re
import shutil
import subprocess

import pytest
import reshard
from test_compiler import LARGE, MODELS, SMALL, command

HOSTILE = "</script><img src=x onerror=alert(1)><!--"


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan"
    options = {"offload": "grads,optimizer,weights", "rollout_memory": "managed"}
    reshard.compile(SMALL, "megatron:pp=2,dp=2", "vllm:tp=2,replicas=2", **options).save(path)
    return path


def test_the_summary_answers_at_a_glance(plan):
    text = command("explain", plan)
    for answer in (r"Fits +yes", r"Time .*\(simulated\)", r"gather .*x this plan", "Bottleneck"):
        assert re.search(answer, text)
    assert "transfer while offloading weights" in text


def test_a_plan_that_would_not_fit_says_so():
    assert "Fits        NO" in reshard.compile(MODELS / "Qwen2.5-72B.json", "hf", "vllm").summary()


@pytest.mark.parametrize("name", ["mlp.gate_up_proj.weight", "mlp.up_proj.weight"])
def test_param_and_rank_say_where_a_piece_comes_from(plan, name):
    flags = ("--param", f"model.layers.13.{name}", "--rank", 1)
    assert {
        "target": "model.layers.13.mlp.gate_up_proj.weight",
        "ranks": "1",
        "tensor": "model.layers.13.mlp.up_proj.weight",
        "box": "layers 13:14 [2432:4864, 0:896]",
        "source": "decoder.layers.1.mlp.linear_fc1.weight",
    }.items() <= json.loads(command("explain", plan, "--json", *flags))[-1].items()
    assert re.search(r"on rank 1 from rank [23]", command("explain", plan, *flags))


def test_unknown_names_and_ranks_are_refused(plan):
    assert "is named 'nonsense'" in command("explain", plan, "--param", "nonsense", status=1)
    assert "from 0 to 3" in command("explain", plan, "--rank", 4, status=1)


def test_the_trace_ends_when_the_plan_does(plan, tmp_path):
    report = json.loads(command("explain", plan, "--json", "--trace", tmp_path / "trace"))
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    assert {event["tid"] for event in events} == {"pack", "wire", "unpack"}
    end = max(event["ts"] + event["dur"] for event in events)
    assert end == pytest.approx(report["estimated_seconds"] * 1e6, abs=0.1)


def render(plan, folder):
    """The page's DOM, after a real browser has run its script."""
    if not shutil.which("chromium"):
        pytest.skip("needs chromium, which tools/dev test installs")
    command("explain", plan, "--html", page := folder / "page.html")
    assert not re.search(r"""(src|href)=["']?(http|//)""", page.read_text())
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking"]
    browser = ["chromium", *flags, f"--user-data-dir={folder}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(browser, capture_output=True, text=True, check=True, timeout=120).stdout
    return dom[: dom.index('<script id="data"')]


def test_the_page_draws_everything_and_keeps_names_as_text(tmp_path):
    ir = command("compile", SMALL, "--train=fsdp2:dp=4", "--rollout=hf", "--emit=mlir")
    (path := tmp_path / "in.mlir").write_text(ir.replace("embed_tokens.weight", HOSTILE))
    reshard.compile(path).save(tmp_path / "plan")
    dom = render(tmp_path / "plan", tmp_path)
    assert dom.count('class="cell"') == 3
    assert '<th class="detail">bound</th>' in dom and 'class="bound"' in dom
    assert 'class="span"' in dom and "<polygon" in dom and "NaN" not in dom
    assert "<td>model.&lt;/script&gt;&lt;img" in dom and "<img" not in dom


def test_the_page_stays_readable_at_1024_ranks(tmp_path):
    model, train, rollout, _ = LARGE[-1]
    reshard.compile(MODELS / f"{model}.json", train, rollout).save(tmp_path / "plan")
    dom = render(tmp_path / "plan", tmp_path)
    assert "By rank, 8 to a cell" in dom and "NaN" not in dom
    assert 128 < dom.count('class="cell"') <= 2 * 128 * 128


def test_suggestions_compile_fit_and_are_ranked():
    model, options = MODELS / "Qwen3-32B.json", {"offload": "grads,optimizer"}
    flags = ("--train=fsdp2:dp=8", "--offload=grads,optimizer", "--json")
    found = json.loads(command("suggest", model, *flags))
    seconds = [entry["switch_seconds"] for entry in found]
    assert len(found) > 5 and seconds == sorted(seconds)
    assert any("order=" in entry["rollout"] for entry in found)
    assert "vllm:replicas=8" not in {entry["rollout"] for entry in found}

    best = found[0]
    options |= {"device_memory": "80GB", "rollout": best["rollout"]}
    plan = reshard.compile(model, "fsdp2:dp=8", kv_cache=best["kv_cache_bytes"], **options)
    # A slower plan with fewer peers could spare NCCL's memory, but no more.
    beyond = best["kv_cache_bytes"] + 1 + plan.explain()["peak_device_parts"]["connections"]
    with pytest.raises(reshard.Error, match="during rollout"):
        reshard.compile(model, "fsdp2:dp=8", kv_cache=beyond, **options)


def test_suggest_says_when_nothing_fits():
    arguments = ("suggest", MODELS / "Llama-3.1-405B.json", "--train=fsdp2:dp=2")
    assert "layouts fits; for example" in command(*arguments, status=1)
