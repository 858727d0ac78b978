"""GRPO with the trainer and the engines on the same ranks, switched by reshard at every step.

torchrun --standalone --nproc-per-node 3 with_torchrun.py
"""

import argparse
import os

import reshard
import torch
import torch.distributed as dist
from engine import Engine
from task import parse_options
from trainer import Trainer, share_of


def train(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks, tp = dist.get_rank(), dist.get_world_size(), options.tp
    trainer, engine = Trainer(options, device), Engine(options, rank // tp, device)
    plan = reshard.compile(
        engine.config,
        train=f"fsdp2:dp={ranks},dtype=fp32",
        rollout=f"vllm:tp={tp},replicas={ranks // tp},dtype=fp32",
        offload="optimizer",
    )
    with reshard.Executor(
        plan, train=trainer.policy, optimizer=trainer.optimizer, rollout=engine.weights
    ) as executor:
        for step in range(options.steps):
            if step == 0 or options.sync:
                with executor.rollout(version=step):
                    group = executor.process_group("tp")
                    batch = engine.roll_out(step, group)
            else:
                batch = engine.roll_out(step, group)
            outcome = trainer.learn(share_of(batch, rank % tp, tp))
            if rank == 0:
                print(f"step {step:2}  {outcome}", flush=True)
            outcome.check()


def main() -> None:
    ranks = int(os.environ.get("WORLD_SIZE", 0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=ranks, help="ranks in an engine; all by default")
    parser.add_argument(
        "--no-sync",
        dest="sync",
        action="store_false",
        help="leave the engines at their first weights, to see the check fail",
    )
    options = parse_options(parser)
    if not ranks or options.tp < 1 or ranks % options.tp:
        parser.error("run this under torchrun, on a multiple of --tp ranks")
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        train(options, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
