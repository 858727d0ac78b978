"""The GRPO example of docs/rl-loop.md, under torchrun."""

from statistics import mean

import pytest
from grpo_runs import run_example

pytestmark = pytest.mark.any_device

TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


@pytest.mark.parametrize("mode", ["", "--one-step-behind"], ids=["in-turn", "one-step-behind"])
def test_the_reward_rises_and_log_probabilities_match(mode):
    process, steps = run_example(f"{TORCHRUN} with_torchrun.py --steps 30 {mode}")
    assert process.returncode == 0, process.stderr
    assert len(steps) == 30
    assert max(step.gap for step in steps) < 1e-4
    rewards = [step.reward for step in steps]
    assert mean(rewards[-5:]) > mean(rewards[:5]) + 0.1


def test_the_check_fails_without_the_sync():
    process, steps = run_example(f"{TORCHRUN} with_torchrun.py --no-sync")
    assert process.returncode != 0
    assert "an engine's weights are not the trainer's" in process.stderr
    fresh, stale = steps
    assert fresh.gap < 1e-4 and stale.gap > 1e-2
