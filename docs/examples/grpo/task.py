"""The toy task, adding two small numbers, and the model that learns it."""

import argparse
import re
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer, LlamaConfig, PreTrainedConfig

SUMS = [(a, b) for a in (1, 2, 3) for b in (3, 5)]
ANSWER_TOKENS = 2
TINY_ALPHABET = "0123456789+= .,\n"


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the options that both loops take."""
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Llama checkpoint, by folder or hub id, or `tiny` for small random weights",
    )
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--samples", type=int, default=8, help="for each prompt, engine and step")
    parser.add_argument("--lr", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    return options


def load_config(model: str) -> PreTrainedConfig:
    if model != "tiny":
        return AutoConfig.from_pretrained(model)
    return LlamaConfig(
        vocab_size=len(TINY_ALPHABET),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )


class Task:
    def __init__(self, model: str) -> None:
        self.tokenizer = None if model == "tiny" else AutoTokenizer.from_pretrained(model)

    def prompt(self, a: int, b: int) -> list[int]:
        """Every prompt has the same length, so nothing needs padding."""
        text = f"{a}+{b}="
        if self.tokenizer is None:
            return [TINY_ALPHABET.index(letter) for letter in text]
        return self.tokenizer.encode(text)

    def reward(self, a: int, b: int, answer: list[int]) -> float:
        """1 if the answer starts with the sum, and else 0."""
        if self.tokenizer is None:
            text = "".join(TINY_ALPHABET[token] for token in answer)
        else:
            text = self.tokenizer.decode(answer)
        return float(re.match(rf"\s*{a + b}(?!\d)", text) is not None)
