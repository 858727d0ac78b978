"""Gives the CUDA build of vLLM 0.24 a CPU platform. Its processes find this by an entry point."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        preload = os.environ.get("LD_PRELOAD", "")
        super().check_and_update_config(config)
        os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork", LD_PRELOAD=preload)
        config.parallel_config.worker_cls = "vllm_kernels.Worker"

    @classmethod
    def import_kernels(cls):
        pass

    def is_sleep_mode_available(self):
        return True


def name():
    return f"{__name__}.Platform"


torch._dynamo.config.disable = True
# vLLM spawns its engine's process under Ray. That one can fork the workers.
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
