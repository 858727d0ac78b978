"""The GRPO trainer: FSDP2, AdamW and a frozen reference model."""

import argparse
import copy
import sys
from dataclasses import dataclass

import reshard
import torch
import torch.distributed as dist
from engine import Batch
from task import ANSWER_TOKENS, load_config
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

CLIP = 0.2
KL_WEIGHT = 0.02
# Both sides compute in fp32, so only the order of sums separates their log-probabilities.
TOLERANCE = 1e-3


@dataclass
class Outcome:
    """One step, over all trainer ranks."""

    reward: float
    # The largest difference between the engines' log-probabilities and the trainer's.
    gap: float

    def __str__(self) -> str:
        return f"reward {self.reward:.3f}  log-prob gap {self.gap:.1e}"

    def check(self) -> None:
        if not self.gap <= TOLERANCE:
            sys.exit(f"an engine's weights are not the trainer's: the gap is above {TOLERANCE}")


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    if options.model == "tiny":
        torch.manual_seed(options.seed)
        return AutoModelForCausalLM.from_config(load_config("tiny"))
    disable_progress_bar()
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)


@torch.no_grad()
def spread_within_bf16(model: torch.nn.Module, seed: int) -> None:
    """Moves each weight to any fp32 value that rounds to the same bf16, as a long run does.

    A bf16 checkpoint's lie in the middle, so the engines would see little of the first steps.
    """
    draw = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        bits = weight.bfloat16().float().view(torch.int32)
        bits += torch.randint(-0x7FFF, 0x8000, bits.shape, generator=draw, dtype=torch.int32)
        weight.copy_(bits.view(torch.float32).where(weight != 0, 0))


def log_probs_of(model: torch.nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens[:, :-1], logits_to_keep=ANSWER_TOKENS, use_cache=False).logits
    return logits.log_softmax(2).gather(2, tokens[:, -ANSWER_TOKENS:, None]).squeeze(2)


def grpo_loss(current: Tensor, sampled: Tensor, reference: Tensor, advantage: Tensor) -> Tensor:
    """From the answers' log-probabilities under the policy, the engine and the reference."""
    ratio, advantage = (current - sampled).exp(), advantage[:, None]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    divergence = (reference - current).exp() - (reference - current) - 1
    return (KL_WEIGHT * divergence - gain).mean()


class Trainer:
    """One rank of the trainer, which spans `group` or else the default process group.

    If it `is_ahead`, batches come from the weights of the step before, rounded to bf16.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        device: torch.device,
        group: dist.ProcessGroup | None = None,
        is_ahead: bool = False,
    ) -> None:
        self.device, self.group = device, group or dist.group.WORLD
        self.policy = load_model(options)
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)
        # What the engines should have sampled from. It serves only to check them.
        self.served = copy.deepcopy(self.reference) if is_ahead else None
        if is_ahead:
            spread_within_bf16(self.policy, options.seed)
        mesh = DeviceMesh.from_group(self.group, device.type)
        for model in filter(None, (self.policy, self.reference, self.served)):
            for module in [*model.model.layers, model]:
                fully_shard(module, mesh=mesh, reshard_after_forward=model is not self.policy)
        self._note_served()
        reshard.offload(self.reference, frozen=True)
        self.optimizer = torch.optim.AdamW(self.policy.parameters(), options.lr, fused=True)

    def learn(self, batch: Batch) -> Outcome:
        """Takes one step on this rank's rows."""
        batch = {name: rows.to(self.device) for name, rows in batch.items()}
        with reshard.resident(self.reference), torch.no_grad():
            reference = log_probs_of(self.reference, batch["tokens"])
        with torch.no_grad():
            expected = log_probs_of(self.served, batch["tokens"]) if self.served else None
        self._note_served()
        current = log_probs_of(self.policy, batch["tokens"])
        grpo_loss(current, batch["log_probs"], reference, batch["advantage"]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

        reward = batch["reward"].mean() / self.group.size()
        expected = current.detach() if expected is None else expected
        gap = (expected - batch["log_probs"]).abs().nan_to_num(torch.inf).max()
        dist.all_reduce(reward, group=self.group)
        dist.all_reduce(gap, dist.ReduceOp.MAX, self.group)
        return Outcome(reward.item(), gap.item())

    @torch.no_grad()
    def _note_served(self) -> None:
        if self.served:
            for served, own in zip(self.served.parameters(), self.policy.parameters(), strict=True):
                served.copy_(own.bfloat16())


def share_of(batch: Batch, index: int, count: int) -> Batch:
    return {name: rows.tensor_split(count)[index] for name, rows in batch.items()}
