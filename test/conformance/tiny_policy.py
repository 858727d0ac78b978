"""A checkpoint and a task that are small enough for RL frameworks to train on a CPU."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MODELS = Path(__file__).parents[1] / "models"
SIZES = {
    "vocab_size": 257,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
TINY = {
    "dense": {"model_type": "qwen2"},
    "experts": {
        "model_type": "mixtral",
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
}
PROMPTS = [f"{a}+{b}=" for a in range(4) for b in range(8)]


def save_checkpoint(folder, model="dense"):
    """Random weights for one of `TINY` or of test/models, and a token for each byte."""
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
    if model in TINY:
        config = transformers.AutoConfig.for_model(**SIZES, **TINY[model])
    else:
        config = transformers.AutoConfig.from_pretrained(MODELS / f"{model}.json")
    torch.manual_seed(0)
    policy = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    policy.save_pretrained(folder)


def score(text):
    """Differs between any two answers, so that every step has a gradient."""
    return sum(text.encode()) % 101 / 100
