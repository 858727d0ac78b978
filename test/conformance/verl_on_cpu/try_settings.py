"""Makes verl's adapter and replica for each set of overrides, and notes what refuses them.

usage: try_settings.py FOLDER "OVERRIDES"...
"""

import os
import sys
from unittest import mock

import job
import ray
import reshard
import tiny_policy
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class


def outcome(folder, overrides):
    policy = job.configure(folder, overrides).actor_rollout_ref
    policy.model.external_lib = "reshard.verl"
    model = omega_conf_to_dataclass(policy.model)
    try:
        get_rollout_class("vllm")(policy.rollout, model, device_mesh=None)
        get_rollout_replica_class("vllm")(0, policy.rollout, model)
    except reshard.Error as error:
        return str(error)
    return "accepted"


def main(folder, *cases):
    tiny_policy.save_checkpoint(folder)
    os.environ.update(RANK="0", RAY_LOCAL_WORLD_SIZE="2")
    with mock.patch.object(ray, "get_runtime_context"):  # It would start Ray.
        for case in cases:
            job.note(folder, outcome(folder, case.split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
