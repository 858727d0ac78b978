"""A small rollout engine: a tensor-parallel Llama over weights in vLLM's layout."""

import argparse
import random

import torch
import torch.distributed as dist
from task import ANSWER_TOKENS, SUMS, Task, load_config
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

# By row: `tokens` of prompt and answer, the answer's `log_probs`, `reward` and `advantage`.
Batch = dict[str, Tensor]
# By layer: the keys and values so far.
Cache = dict[int, tuple[Tensor, Tensor]]


def weight_shapes(config: PreTrainedConfig, tp: int) -> dict[str, tuple[int, ...]]:
    """The tensors of one rank of `vllm:tp=...`."""
    hidden, mlp = config.hidden_size, config.intermediate_size // tp
    query = config.num_attention_heads // tp * config.head_dim
    key = max(1, config.num_key_value_heads // tp) * config.head_dim
    words = (config.vocab_size + -config.vocab_size % 64) // tp
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.qkv_proj": (query + 2 * key, hidden),
        "self_attn.o_proj": (hidden, query),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_up_proj": (2 * mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    shapes = {"model.embed_tokens.weight": (words, hidden), "model.norm.weight": (hidden,)}
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = (words, hidden)
    for index in range(config.num_hidden_layers):
        shapes |= {f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()}
    return shapes


class Engine:
    """One rank of an engine. It reads no checkpoint: its weights are NaN until the first sync.

    It computes in fp32, whatever `dtype` it keeps them in.
    """

    def __init__(
        self,
        options: argparse.Namespace,
        replica: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.options, self.replica, self.device = options, replica, device
        self.config, self.task = load_config(options.model), Task(options.model)
        self.rotary = LlamaRotaryEmbedding(self.config).to(device)
        self.weights = {
            name: torch.full(shape, torch.nan, dtype=dtype, device=device)
            for name, shape in weight_shapes(self.config, options.tp).items()
        }

    def roll_out(self, step: int, group: dist.ProcessGroup) -> Batch:
        """Samples and scores answers. All ranks of the tensor-parallel `group` return the same."""
        seed = random.Random(f"{self.options.seed}/{step}/{self.replica}").getrandbits(63)
        prompts = torch.tensor([self.task.prompt(a, b) for a, b in SUMS], device=self.device)
        noise = torch.Generator(self.device).manual_seed(seed)
        tokens, log_probs = self._generate(prompts, noise, group)

        samples, answers = self.options.samples, enumerate(tokens[:, -ANSWER_TOKENS:].tolist())
        reward = torch.tensor([self.task.reward(*SUMS[i // samples], each) for i, each in answers])
        # GRPO has no critic: an answer is measured against the others to the same prompt.
        peers = reward.view(-1, samples)
        advantage = (peers - peers.mean(1, keepdim=True)) / (peers.std(1, keepdim=True) + 1e-4)
        return {
            "tokens": tokens.cpu(),
            "log_probs": log_probs.cpu(),
            "reward": reward,
            "advantage": advantage.flatten(),
        }

    def _generate(
        self, prompts: Tensor, noise: torch.Generator, group: dist.ProcessGroup
    ) -> tuple[Tensor, Tensor]:
        def for_each_sample(rows: Tensor) -> Tensor:
            return rows.repeat_interleave(self.options.samples, 0)

        cache: Cache = {}
        scores = for_each_sample(self._forward(prompts, cache, group))
        cache = {index: (for_each_sample(k), for_each_sample(v)) for index, (k, v) in cache.items()}
        tokens, log_probs = [for_each_sample(prompts)], []
        for position in range(ANSWER_TOKENS):
            if position > 0:
                scores = self._forward(tokens[-1], cache, group)
            tokens.append(torch.multinomial(scores.exp(), 1, generator=noise))
            log_probs.append(scores.gather(1, tokens[-1]))
        return torch.cat(tokens, 1), torch.cat(log_probs, 1)

    def _forward(self, tokens: Tensor, cache: Cache, group: dist.ProcessGroup) -> Tensor:
        """Log-probabilities of the next token, after whole prompts or one more token each."""

        def summed(part: Tensor) -> Tensor:
            dist.all_reduce(part, group=group)
            return part

        words = self._weight("model.embed_tokens")
        own = tokens // len(words) == group.rank()
        x = summed(words[tokens % len(words)] * own.unsqueeze(-1))
        for index in range(self.config.num_hidden_layers):
            x = x + summed(self._attention(x, index, cache))
            x = x + summed(self._mlp(x, index))
        head = words if self.config.tie_word_embeddings else self._weight("lm_head")
        logits = self._norm(x[:, -1], "model.norm") @ head.T
        parts = [torch.empty_like(logits) for _ in range(group.size())]
        dist.all_gather(parts, logits, group=group)
        return torch.cat(parts, 1)[:, : self.config.vocab_size].log_softmax(1)

    def _attention(self, x: Tensor, index: int, cache: Cache) -> Tensor:
        layer = f"model.layers.{index}"
        qkv = self._linear(self._norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn.qkv_proj")
        heads = qkv.unflatten(2, (-1, self.config.head_dim)).transpose(1, 2)
        queries = self.config.num_attention_heads // self.options.tp
        q, (k, v) = heads[:, :queries], heads[:, queries:].chunk(2, 1)
        past = cache[index][0].size(2) if index in cache else 0
        positions = torch.arange(past, past + x.size(1), device=self.device)
        q, k = apply_rotary_pos_emb(q, k, *self.rotary(x, positions[None]))
        if past:
            k, v = torch.cat([cache[index][0], k], 2), torch.cat([cache[index][1], v], 2)
        cache[index] = k, v
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=not past, enable_gqa=True)
        return self._linear(y.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")

    def _mlp(self, x: Tensor, index: int) -> Tensor:
        layer = f"model.layers.{index}"
        x = self._norm(x, f"{layer}.post_attention_layernorm")
        gate, up = self._linear(x, f"{layer}.mlp.gate_up_proj").chunk(2, -1)
        return self._linear(functional.silu(gate) * up, f"{layer}.mlp.down_proj")

    def _weight(self, name: str) -> Tensor:
        return self.weights[f"{name}.weight"].float()

    def _linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self._weight(name))

    def _norm(self, x: Tensor, name: str) -> Tensor:
        weight = self._weight(name)
        return functional.rms_norm(x, weight.shape, weight, self.config.rms_norm_eps)
