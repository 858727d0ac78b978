"""The loop with the engines on ranks of their own, a step behind the trainer.

The engines generate a batch while the trainer learns from the one before, and meanwhile the next
version travels, as a delta.
"""

import argparse

import reshard
import torch
import torch.distributed as dist
from engine import Engine
from task import load_config
from trainer import Trainer, share_of


def run(options: argparse.Namespace, device: torch.device) -> None:
    rank, ranks, trainers, tp = dist.get_rank(), dist.get_world_size(), options.trainers, options.tp
    plan = reshard.compile(
        load_config(options.model),
        train=f"fsdp2:dp={trainers},dtype=fp32",
        rollout=f"vllm:tp={tp},replicas={(ranks - trainers) // tp},dtype=bf16",
        placement="separate",
        delta=True,
    )
    engines = [list(range(first, first + tp)) for first in range(trainers, ranks, tp)]
    team, _ = dist.new_subgroups_by_enumeration([list(range(trainers)), *engines])
    everyone = dist.new_group(backend="gloo")

    def exchange(own: object) -> dict[str, torch.Tensor]:
        """All engines' rows. The first rank of each gives them."""
        batches: list = [None] * ranks
        dist.all_gather_object(batches, own, everyone)
        return {name: torch.cat([b[name] for b in batches[trainers::tp]]) for name in batches[-1]}

    if rank < trainers:
        trainer = Trainer(options, device, team, is_ahead=True)
        with reshard.Executor(plan, train=trainer.policy) as executor:
            for step in range(options.steps):
                pending = executor.start(version=step)
                outcome = trainer.learn(share_of(exchange(None), rank, trainers))
                sent = pending.commit().bytes_sent
                if rank == 0:
                    print(f"step {step:2}  {outcome}  sent {sent / 1e6:.2f} MB", flush=True)
                outcome.check()
        return

    engine = Engine(options, (rank - trainers) // tp, device, torch.bfloat16)
    with reshard.Executor(plan, rollout=engine.weights) as executor:
        for step in range(options.steps):
            pending = executor.start(version=step)
            if step == 0:  # There is no version before to generate with.
                pending.commit()
            exchange(engine.roll_out(step, team))
            pending.commit()
