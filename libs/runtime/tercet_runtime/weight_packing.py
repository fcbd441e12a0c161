"""Packs one tensor shard of a matrix into what the platform's kernels read."""

from typing import Any, NamedTuple

import numpy as np

from tercet_platform import Platform, Quantized

type HostArray = np.ndarray[Any, Any]
type HostWeight = HostArray | Quantized


class LatentSplit(NamedTuple):
    """How MLA's `kv_b_proj` [heads * (key_dim + value_dim), latent] divides into keys and values."""

    key_dim: int
    value_dim: int


class GroupSplit(NamedTuple):
    """A matrix [groups * num_outputs, K] in which each group of inputs has its own rows."""

    num_outputs: int


type Split = LatentSplit | GroupSplit


def pack(weight: HostWeight, split: Split | None, platform: Platform) -> Any:
    """Pack a matrix [N, K], the experts' weights [experts, N, K] or, with a `split`, a matrix as stacks."""
    if split is None:
        return platform.pack_stack(weight) if len(weight.shape) == 3 else platform.pack_weight(weight)
    assert not isinstance(weight, Quantized), "the groups of MLA's keys would lie along the wrong axis"
    if isinstance(split, GroupSplit):
        return platform.pack_stack(weight.reshape(-1, split.num_outputs, weight.shape[1]))
    keys, values = np.split(weight.reshape(-1, sum(split), weight.shape[1]), [split.key_dim], axis=1)
    # One stack takes each head's query to the latent space, and the other a latent to each head's value.
    return platform.pack_stack(keys.swapaxes(1, 2)), platform.pack_stack(values)
