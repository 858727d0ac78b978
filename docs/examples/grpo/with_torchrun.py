"""GRPO with the trainer and the engines on the same ranks, switched by reshard at every step.

torchrun --standalone --nproc-per-node 3 with_torchrun.py

With --one-step-behind they have ranks of their own; see one_step_behind.py.
"""

import argparse
import os

import one_step_behind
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
    parser.add_argument("--tp", type=int, help="ranks in an engine; by default all that roll out")
    parser.add_argument("--trainers", type=int, default=ranks // 2, help="with --one-step-behind")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--one-step-behind",
        action="store_true",
        help="generate while the trainer learns, and sync deltas in the background",
    )
    modes.add_argument(
        "--no-sync",
        dest="sync",
        action="store_false",
        help="leave the engines at their first weights, to see the check fail",
    )
    options = parse_options(parser)
    if options.one_step_behind and not 0 < options.trainers < ranks:
        parser.error("run this under torchrun, on more ranks than --trainers")
    generating = ranks - options.trainers if options.one_step_behind else ranks
    options.tp = generating if options.tp is None else options.tp
    if options.tp < 1 or not ranks or generating % options.tp:
        parser.error("run this under torchrun, with a multiple of --tp ranks for the engines")
    device = torch.device(options.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        (one_step_behind.run if options.one_step_behind else train)(options, device)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
