"""Packed segments for the tests of attention without a cache, and what PyTorch makes of them."""

import itertools

import numpy as np
import torch
from torch.nn import functional

SCALE = 0.2


def random_segments(lengths, heads, kv_heads, head_dim, *, padding=0, seed=0):
    """Return q, k, v and the segments' starts. The padding is NaN, and two empty segments end the list."""
    starts = np.cumsum([0, *lengths, 0, 0], dtype=np.int32)
    random = np.random.default_rng(seed)
    arrays = [
        random.standard_normal((starts[-1] + padding, count, head_dim), np.float32)
        for count in (heads, kv_heads, kv_heads)
    ]
    for array in arrays:
        array[starts[-1] :] = np.nan
    return *arrays, starts


def attend_in_torch(q, k, v, starts, window=None):
    """Return the real tokens' outputs in float64."""
    outputs = []
    for start, end in itertools.pairwise(starts):
        inputs = [torch.from_numpy(x[start:end].astype(np.float64)).transpose(0, 1) for x in (q, k, v)]
        places = torch.arange(end - start)
        mask = (places[:, None] - places).abs() < window if window else None
        output = functional.scaled_dot_product_attention(*inputs, mask, scale=SCALE, enable_gqa=True)
        outputs.append(output.transpose(0, 1).numpy())
    return np.concatenate(outputs)
