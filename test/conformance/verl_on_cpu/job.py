"""Runs verl's PPO loop on a local Ray, and compares the engines with the trainer after each sync.

usage: job.py FOLDER MODEL OVERRIDES...

FOLDER gets results.jsonl, and a checkpoint of MODEL. OVERRIDES are those of verl.trainer.main_ppo.
"""

import json
import sys
import uuid
from pathlib import Path

import datasets
import hydra
import ray
import tiny_policy
import torch
from local_ray import start_local_ray
from verl.checkpoint_engine import CheckpointEngineManager
from verl.trainer import main_ppo

PROMPT = [5, 6, 7]


def settings(folder):
    """What a job needs to be small and to run on a CPU."""
    return f"""
        algorithm.adv_estimator=grpo
        data.train_files={folder}/prompts.parquet data.val_files={folder}/prompts.parquet
        data.train_batch_size=2 data.max_prompt_length=8 data.max_response_length=8
        data.dataloader_num_workers=0
        reward.custom_reward_function.path={__file__} reward.num_workers=1
        trainer.device=cpu trainer.nnodes=1 trainer.n_gpus_per_node=2 trainer.logger=[console]
        trainer.val_before_train=False trainer.total_training_steps=2 trainer.resume_mode=disable
        transfer_queue.backend.SimpleStorage.num_data_storage_units=1
        @model.path={folder} @model.use_remove_padding=False
        +@model.override_config.attn_implementation=eager
        @actor.ppo_mini_batch_size=2 @actor.ppo_micro_batch_size_per_gpu=4 @actor.optim.lr=1e-2
        @actor.use_torch_compile=False @actor.fsdp_config.use_torch_compile=False
        +@actor.fsdp_config.mixed_precision.param_dtype=fp32
        @rollout.name=vllm @rollout.n=4 @rollout.dtype=float32 @rollout.enforce_eager=True
        @rollout.max_num_seqs=8 @rollout.max_num_batched_tokens=64 @rollout.max_model_len=32
        @rollout.log_prob_micro_batch_size_per_gpu=4 @rollout.agent.num_workers=1
        +@rollout.engine_kwargs.vllm.kv_cache_memory_bytes={1 << 24}
        +@rollout.engine_kwargs.vllm.compilation_config='{{"custom_ops":["none"]}}'
    """.replace("@", "actor_rollout_ref.").split()


def configure(folder, overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", [*settings(folder), *overrides])


def note(folder, result):
    with open(Path(folder, "results.jsonl"), "a") as results:
        print(json.dumps(result), file=results)


def compute_score(solution_str, **_):
    return tiny_policy.score(solution_str)


def trainer_logprobs(worker, tokens):
    (actor,) = worker.worker_dict.values()
    with actor.actor.engine.eval_mode(), torch.no_grad():
        logits = actor.actor.engine.module(torch.tensor([tokens]), use_cache=False).logits
    # verl has vLLM mask the tokens that the tokenizer lacks.
    return logits[0, len(PROMPT) - 1 : -1, : tiny_policy.SIZES["vocab_size"]].log_softmax(-1)


def forbid_gathers(_):
    from verl.workers.engine.fsdp import FSDPEngine

    def gather(*_, **__):
        raise AssertionError("verl gathered the weights")

    FSDPEngine.get_per_tensor_param = gather


def on_actors(manager, function, *arguments):
    calls = [actor.__ray_call__.remote(function, *arguments) for actor in manager.actor_wg.workers]
    return ray.get(calls)


def compare(manager, replica):
    greedy = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
    answer = ray.get(replica.server_handle.generate.remote(PROMPT, greedy, uuid.uuid4().hex))
    expected = on_actors(manager, trainer_logprobs, PROMPT + answer.token_ids)[0].max(-1)
    return {
        "version": answer.extra_fields["global_steps"],
        "tokens": answer.token_ids,
        "trainer_tokens": expected.indices.tolist(),
        "logprob": sum(answer.log_probs),
        "gap": (expected.values - torch.tensor(answer.log_probs)).abs().max().item(),
    }


@ray.remote
class TaskRunner(main_ppo.TaskRunnerV1.__ray_actor_class__):
    def run(self, config):
        policy = config.actor_rollout_ref
        update_weights = CheckpointEngineManager.update_weights

        def update_and_compare(manager, step):
            if policy.model.external_lib:
                on_actors(manager, forbid_gathers)
            metrics = update_weights(manager, step)
            sync = {"step": step, "backend": manager.backend}
            sync["replicas"] = [compare(manager, replica) for replica in manager.replicas]
            note(policy.model.path, sync)
            return metrics

        CheckpointEngineManager.update_weights = update_and_compare
        super().run(config)


def prepare(folder):
    """Writes the prompts, and starts Ray."""
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": prompt}],
            "reward_model": {"ground_truth": ""},
        }
        for prompt in tiny_policy.PROMPTS
    ]
    datasets.Dataset.from_list(rows).to_parquet(f"{folder}/prompts.parquet")
    start_local_ray(num_cpus=32, num_gpus=4)


def main(folder, model, *overrides):
    tiny_policy.save_checkpoint(folder, model)
    prepare(folder)
    main_ppo.run_ppo(configure(folder, overrides), TaskRunner)


if __name__ == "__main__":
    main(*sys.argv[1:])
