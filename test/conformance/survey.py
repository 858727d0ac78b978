"""Syncs architectures from transformers under FSDP2 into vLLM, and compares with vLLM's loader.

survey.py [ARCHITECTURE ...]   the given ones, by their class in transformers
survey.py --table              all that both libraries have, as the table of docs/models.md
"""

import argparse
import contextlib
import json
import logging
import multiprocessing
import re
import sys
import tempfile
import textwrap
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import architectures
import reshard
import torch
import torch.distributed as dist
import transformers
import vllm_on_cpu
from reshard.layouts._conversions import as_released
from safetensors.torch import load_file, save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.conversion_mapping import get_model_conversion_mapping
from vllm import ModelRegistry

transformers.logging.disable_progress_bar()
RANKS = 2
NOTES = {"replayed": "some tensors replayed", "by_loader": "some tensors by the loader"}
MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


class Verdict(NamedTuple):
    # `exact`, `refused`, `wrong` or `crashed`; or `untried` where there is nothing to compare with.
    word: str
    detail: str = ""


class NoTruthError(Exception):
    pass


def save_random(model, seed, folder, released):
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        noise = torch.rand(tensor.shape, generator=generator)
        tensor.copy_(noise - 0.5 if tensor.is_floating_point() else noise * 4)
    model.save_pretrained(folder)
    if dist.get_rank() == 0:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(updated(config, released)))
        weights = as_released(model.config.model_type, load_file(folder / "model.safetensors"))
        (folder / "model.safetensors").write_bytes(save(weights))
    dist.barrier()


def updated(config, changes):
    for key, value in changes.items():
        if value is None:
            config.pop(key, None)
        else:
            config[key] = updated(config[key], value) if isinstance(value, dict) else value
    return config


def load(engine, folder):
    engine.load_weights(iter(load_file(folder / "model.safetensors").items()))


def contents(engine):
    """The bytes of every tensor, plain attributes too."""
    found = {}
    for path, module in engine.named_modules():
        for name, value in (vars(module) | module._buffers | module._parameters).items():
            if isinstance(value, torch.Tensor) and not value.is_meta:
                found[f"{path}.{name}"] = value.detach().flatten().clone().view(torch.uint8)
    return found


def shard(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    scalars = {parameter for parameter in model.parameters() if not parameter.dim()}
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    for layer in [*(layer for layers in reversed(lists) for layer in layers), model]:
        if not isinstance(layer, torch.nn.ModuleList | torch.nn.ModuleDict):
            fully_shard(layer, mesh=mesh, ignored_params=scalars)


def by_connect(trainer, engine, folder):
    unused = architectures.UNUSED.get(type(trainer).__name__.removeprefix("FSDP"))
    return reshard.connect(trainer, engine, timeout=30, exclude=unused)


def by_folder(trainer, engine, folder):
    plan = reshard.compile(folder, reshard.layout_of(trainer), reshard.trace_layout(engine, folder))
    return reshard.Executor(plan, train=trainer, rollout=engine, timeout=30)


def by_layout(trainer, engine, folder):
    train = reshard.layout_of(trainer)
    plan = reshard.compile(folder, train, reshard.trace_layout(engine, train))
    return reshard.Executor(plan, train=trainer, rollout=engine, timeout=30)


@contextlib.contextmanager
def setting_up():
    try:
        yield
    except Exception as error:
        raise NoTruthError(f"{type(error).__name__}: {error}") from error


def examine(architecture, root, routes):
    """Raises unless every route is exact. Returns how the weights arrived."""
    old, new = root / "old", root / "new"
    with setting_up():
        trainer = architectures.small_model(architecture)
        if architecture in architectures.PREFIXED:
            trainer._weight_conversions = get_model_conversion_mapping(trainer, add_legacy=False)
        for seed, folder in enumerate((old, new)):
            save_random(trainer, seed, folder, architectures.RELEASED.get(architecture, {}))
        vars(trainer).pop("_weight_conversions", None)
        shard(trainer)
    unused = architectures.UNUSED.get(architecture, ())
    notes = {f"with `exclude={unused}`"} if unused else set()
    has_experts = any("expert" in name for name, _ in trainer.named_parameters())
    for ep in (1, RANKS)[: 1 + has_experts]:
        with contextlib.ExitStack() as stack:
            with setting_up():
                engine = stack.enter_context(vllm_on_cpu.engine_in(new, tp=RANKS, ep=ep))
                for parameter in engine.parameters():
                    parameter.fill_(3)
                load(engine, new)
                expected = contents(engine)
                idle = {n: p for n, p in engine.named_parameters() if p.numel() and (p == 3).all()}
            for route in routes:
                load(engine, old)
                before = contents(engine)
                with route(trainer, engine, new) as executor:
                    compare(contents(engine), before, "before the sync")
                    executor.run(verify=True)
                    if filled := [n for n, p in idle.items() if (p != 3).any()]:
                        raise NoTruthError(f"the saved checkpoint lacks {filled[0]}")
                    compare(contents(engine), expected, f"with ep={ep}, {route.__name__}")
                    executor.audit()
                    report = executor.plan.explain()
                    notes |= {
                        NOTES[key] for key in NOTES if report[key]["tensors"] or report[key]["into"]
                    }
    return ", ".join(["experts"] * has_experts + sorted(notes))


class WrongError(Exception):
    pass


def compare(got, expected, when):
    if wrong := [name for name, value in expected.items() if not torch.equal(got[name], value)]:
        raise WrongError(f"{len(wrong)} tensors differ {when}: {', '.join(wrong[:3])}")


def _rank(rank, pipe, architecture, root, routes):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    # The loader would agree, but the two libraries have then built different models.
    warnings.filterwarnings("error", "the engines take only a part")
    logging.disable(logging.ERROR)
    store, timeout = dist.FileStore(str(root / "store"), RANKS), timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    try:
        with torch.no_grad():
            verdict = Verdict("exact", examine(architecture, root, routes))
    except Exception as error:
        words = {NoTruthError: "untried", WrongError: "wrong", reshard.Error: "refused"}
        word = words.get(type(error), "crashed")
        verdict = Verdict(word, traceback.format_exc() if word == "crashed" else str(error))
    pipe.send(verdict)
    pipe.poll(None)


def judge(architecture, routes=(by_connect,)):
    """Forks the ranks, since importing vLLM takes far longer than the rest."""
    name = architecture.split()[0]
    with contextlib.suppress(Exception):  # The ranks will say why.
        getattr(transformers, name)
        ModelRegistry._try_load_model_cls(_in_vllm(name))
    context, ranks = multiprocessing.get_context("fork"), {}
    with tempfile.TemporaryDirectory() as root:
        try:
            for rank in range(RANKS):
                pipe, end = context.Pipe()
                arguments = (rank, end, architecture, Path(root), routes)
                ranks[pipe] = context.Process(target=_rank, args=arguments)
                ranks[pipe].start()
                end.close()
            pending = set(ranks)
            while pending and (ready := wait(pending, 120)):
                verdict = ready[0].recv()
                pending.remove(ready[0])
                if verdict.word != "exact" or not pending:
                    return verdict
            return Verdict("crashed", "a rank hangs")
        except EOFError:
            return Verdict("crashed", "a rank has died")
        finally:
            for process in ranks.values():
                process.kill()
                process.join()


def _in_vllm(name):
    return architectures.RELEASED.get(name, {}).get("architectures", [name])[0]


def in_both_libraries():
    """Those that generate, and whose config shrinks to a small model."""
    known = set(ModelRegistry.get_supported_archs())
    names = [n for n in dir(transformers) if _in_vllm(n) in known]
    return [n for n in names if n.endswith(("CausalLM", "ConditionalGeneration", "LMHeadModel"))]


def write_table(verdicts):
    """Architectures that have no new verdict keep their rows."""
    head, _, old = MANUAL.read_text().partition("| Architecture |")
    rows = {
        name: Verdict("untried")
        for name in re.findall(r"`(\w+)`[,.]", old.partition("Not tried")[2])
    }
    for name, *verdict in re.findall(r"^\| `(\w+)` \| (\w+) \| (.*) \|$", old, re.M):
        rows[name] = Verdict(*verdict)
    rows = dict(sorted((rows | verdicts).items()))
    lines = ["| Architecture | Result | Notes |", "|---|---|---|"]
    for name, (word, detail) in rows.items():
        if word != "untried":
            cause = " ".join(detail.split()).partition(";")[0][:200]
            lines.append(f"| `{name}` | {word} | {cause} |")
    untried = ", ".join(f"`{name}`" for name, verdict in rows.items() if verdict.word == "untried")
    MANUAL.write_text(
        head + "\n".join([*lines, "", textwrap.fill(f"Not tried: {untried}.", 105), ""])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("architectures", nargs="*")
    parser.add_argument("--table", action="store_true")
    parser.add_argument("--every-route", action="store_true", help="also by trace_layout")
    options = parser.parse_args()
    routes = (by_connect, by_folder, by_layout)[: 3 if options.every_route else 1]
    verdicts = {}
    for name in options.architectures or in_both_libraries():
        verdicts[name] = judge(name, routes)
        print(name, *verdicts[name], file=sys.stderr, flush=True)
    if options.table:
        write_table(verdicts)
    return any(verdict.word in ("wrong", "crashed") for verdict in verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
