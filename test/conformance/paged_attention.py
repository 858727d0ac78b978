"""Stands in for the attention kernels of vLLM's CPU platform."""

import torch
from torch.nn import functional


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.size(2)
    key_cache[slots // block_size, :, slots % block_size] = key
    value_cache[slots // block_size, :, slots % block_size] = value


def attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    for request, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[request : request + 2].tolist()
        key, value = (
            cache[block_table[request]].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)
        output[start:end] = functional.scaled_dot_product_attention(
            queries, key, value, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)
