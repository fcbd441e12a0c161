"""Recurrent layers in NumPy and float64, over a whole sequence, with no blocks."""

import numpy as np

from tercet_runtime.conformance.tolerances import Array


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def silu(x: Array) -> Array:
    return x * sigmoid(x)


def causal_conv(x: Array, weight: Array, bias: Array | None) -> Array:
    padded = np.pad(x, ((len(weight) - 1, 0), (0, 0)))
    out = np.sum([padded[tap : tap + len(x)] * taps for tap, taps in enumerate(weight)], axis=0)
    return out if bias is None else out + bias


def delta_rule(q: Array, k: Array, v: Array, decays: Array, betas: Array) -> Array:
    """q and k are [T, H, K], v is [T, H, V], decays are [T, H, 1 or K] and betas [T, H]."""
    q, k = (x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    state, out = np.zeros((*k.shape[1:], v.shape[2])), np.empty_like(v)
    for t in range(len(v)):
        state *= decays[t, :, :, None]
        error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
        state += np.einsum("h,hk,hv->hkv", betas[t], k[t], error)
        out[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(k.shape[2])
    return out


def mamba2(x: Array, b: Array, c: Array, time_steps: Array, rates: Array) -> Array:
    """Mamba 2 as attention, with no state. x is [T, H, P], b and c [T, H, N], and time_steps [T, H]."""
    elapsed = np.cumsum(time_steps, 0).T
    is_visible = np.tri(len(x), dtype=bool)
    decays = np.exp(
        np.where(is_visible, rates[:, None, None] * (elapsed[:, :, None] - elapsed[:, None]), -np.inf)
    )
    scores = np.einsum("thn,shn->hts", c, b) * decays
    return np.einsum("hts,shp->thp", scores, time_steps[:, :, None] * x)


def rms_norm(x: Array, group_size: int, eps: float) -> Array:
    groups = x.reshape(len(x), -1, group_size)
    return (groups / np.sqrt(np.square(groups).mean(-1, keepdims=True) + eps)).reshape(x.shape)
