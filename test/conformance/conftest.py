"""Ranks and vLLM's workers are forked, so what a test imports or starts here reaches later ones."""

import os

# Triton reads this only when it is imported, which transformers may do.
os.environ["TRITON_INTERPRET"] = "1"

import launcher  # noqa: F401
import torch

# A child that was forked from a process with OpenMP's threads would wait for them for ever.
torch.set_num_threads(1)
