"""The Ray example of docs/rl-loop.md."""

import re

from grpo_runs import run_example


def test_an_engine_is_restarted_while_the_others_are_updated():
    process, steps = run_example("with_ray.py --steps 6")
    assert process.returncode == 0, process.stderr
    everyone, survivors = "[0, 1, 2]", "[0, 2]"
    assert [step.engines for step in steps] == [everyone] * 2 + [survivors] * 2 + [everyone] * 2
    # reshard tells the trainer which rank it has lost.
    assert re.search(r"step  2  failed: .*rank 3\b", process.stdout), process.stdout
    # The trainer changes at every step, and a new engine starts with NaNs.
    assert max(step.gap for step in steps) < 1e-4
