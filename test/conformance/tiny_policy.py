"""A checkpoint and a task that are small enough for RL frameworks to train on a CPU."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MODELS = Path(__file__).parents[1] / "models"
PROMPTS = [f"{a}+{b}=" for a in range(4) for b in range(8)]


def save_checkpoint(folder, shape=None):
    """Random weights, and a tokenizer with a token for each byte. `shape` is one of test/models."""
    alphabet = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=alphabet[0],
        pad_token=alphabet[0],
        chat_template="{% for message in messages %}{{ message['content'] }}{% endfor %}",
    ).save_pretrained(folder)
    config = transformers.Qwen2Config(
        vocab_size=len(alphabet),
        hidden_size=128,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.1,
        eos_token_id=0,
        pad_token_id=0,
    )
    if shape:
        config = transformers.AutoConfig.from_pretrained(MODELS / f"{shape}.json")
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def score(text):
    """Differs between any two answers, so that every step has a gradient."""
    return sum(text.encode()) % 101 / 100
