"""Plans and IR from earlier releases, and IR written by hand, still run.

Never regenerate the files in test/fixtures: a new format version adds a folder.
"""

from pathlib import Path

import pytest
import reshard
import torch
from launcher import run_ranks
from oracle import tiny_config
from switching import Switch, sync_twice

ROOT = Path(__file__).parents[2]
SAVED = sorted((ROOT / "test/fixtures").glob("v*/*"))


def test_every_version_has_a_plan_and_ir():
    assert {path.name for path in SAVED} == {"switch.rplan", "imported.mlir", "lowered.mlir"}


@pytest.mark.parametrize("route", ["pulls", "hosts"])
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_saved_files_run(path, route):
    plan = reshard.Plan.load(path) if path.suffix == ".rplan" else reshard.compile(path)
    placement = "separate" if plan.explain()["background"] else "colocated"
    layouts = "fsdp2:dp=6,dtype=float32", "vllm:tp=2,replicas=3"
    switch = Switch(tiny_config(), *layouts, route, placement=placement)
    switch.plan = plan
    switch.plan.verify()
    switch.launch(sync_twice)


def relay(rank, plan, transport):
    weights = {"w": torch.zeros(10, 8, dtype=torch.bfloat16 if rank else torch.float32)}
    side = {"rollout" if rank else "train": weights}
    with reshard.Executor(plan, transport=transport, **side) as executor:
        for version in (1, 2):
            values = torch.arange(80.0).reshape(10, 8) / 3 * version
            weights["w"][:] = torch.nan if rank else values
            stats = executor.run(version)
            assert torch.equal(weights["w"], values.to(weights["w"].dtype))
    return stats.bytes_received


@pytest.mark.parametrize(
    ("name", "transport"), [("relay", "auto"), ("relay", "collective"), ("background", "auto")]
)
def test_hand_written_rounds_run(name, transport):
    plan = reshard.compile(ROOT / f"docs/examples/{name}.mlir")
    # With deltas, each of the two streams has a header too.
    size = 160 if name == "relay" else 160 + 2 * 12
    assert run_ranks(relay, 3, plan, transport) == [0, size, size]
