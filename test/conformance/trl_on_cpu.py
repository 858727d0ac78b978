"""Takes GRPO steps with TRL on CPU ranks that already have a process group."""

import functools
import os

import vllm_generation as stand_ins  # First, since Triton reads its settings as it is imported.

# isort: split
import datasets
import peft
import tiny_policy
import torch.distributed as dist
import trl
import vllm
from trl.generation import vllm_generation

GAP = "sampling/sampling_logp_difference/max"


def engine(**options):
    """TRL passes no further arguments to vLLM."""
    vllm.distributed.destroy_model_parallel()  # The last trainer's.
    return vllm.LLM(**stand_ins.SETTINGS | options)


vllm_generation.LLM = engine


def reward(completions, **_):
    return [tiny_policy.score(text) for text in completions]


def make_trainer(kind, model, output, lora=None, keywords=(), **settings):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    config = functools.partial(
        trl.GRPOConfig,
        use_cpu=True,
        bf16=False,
        use_vllm=True,
        vllm_max_model_length=32,
        max_steps=3,
        learning_rate=1e-2,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        num_generations=2 * dist.get_world_size(),
        max_completion_length=3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    return kind(
        model,
        reward,
        config(str(output), **settings),
        datasets.Dataset.from_dict({"prompt": tiny_policy.PROMPTS}),
        peft_config=lora and peft.LoraConfig(r=4, **lora),
        **dict(keywords),
    )


def gaps(trainer):
    """How far vLLM's log-probabilities are from the trainer's: at each step, and after the last."""
    trainer.train()
    steps = [entry[GAP] for entry in trainer.state.log_history if GAP in entry]
    return [*steps, trainer.evaluate(trainer.train_dataset.select([0]))[f"eval_{GAP}"]]
