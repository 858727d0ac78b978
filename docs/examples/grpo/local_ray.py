"""Starts a Ray instance that talks to nothing but this host."""

import os
from unittest import mock

import ray
from ray._private import ray_constants
from ray._private.node import Node


def start_local_ray(num_cpus: int = 1, num_gpus: int | None = None) -> None:
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo"
    )
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the first variable as it was imported.
    # Even with the dashboard and usage statistics off, Ray starts a process that asks the cloud
    # providers' metadata services where it runs. No option turns that off.
    with mock.patch.object(Node, "start_api_server"):
        ray.init(address="local", include_dashboard=False, num_cpus=num_cpus, num_gpus=num_gpus)
