"""A TPU's attention without a cache, by tokamax's splash attention.

The kernel skips each pair of tiles that has no segment in common, or that lies outside the window.
"""

import functools

import jax
import jax.numpy as jnp
from tokamax._src.ops.splash_attention import base, splash_attention_kernel, splash_attention_mask

from tercet_kernels.encoder_attention import mark_segments, segment_ids
from tercet_kernels.launcher import Launcher
from tercet_kernels.nan_isolation import zero_bad_values

_LANES = 128  # A tile is a multiple of this many tokens.
_MOST_TILE_TOKENS = 512
_MOST_TILES = 64  # The kernel's schedule has an entry for each pair of tiles, in the small scalar memory.


def encoder_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    starts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    launch: Launcher,
) -> jax.Array:
    """`tercet_kernels.encoder_attention`."""
    num_tokens, tile = len(q), _tile_tokens(len(q))
    starts, padding = jnp.asarray(starts), -num_tokens % tile
    (q, k, v), is_bad = zero_bad_values(q, k, v)
    scaled = (q.astype(jnp.float32) * scale).astype(q.dtype)  # The kernel takes no scale.
    by_head = [jnp.pad(each.swapaxes(0, 1), ((0, 0), (0, padding), (0, 0))) for each in (scaled, k, v)]
    output = launch(_splash, *by_head, segment_ids(starts, num_tokens + padding), tile=tile, window=window)
    return mark_segments(output[:, :num_tokens].swapaxes(0, 1), is_bad, starts)


def _tile_tokens(num_tokens: int) -> int:
    """Return the smallest tile that covers the tokens in as few tiles as the largest one would."""
    num_tiles = min(-(-num_tokens // _MOST_TILE_TOKENS), _MOST_TILES)
    return -(-num_tokens // (num_tiles * _LANES)) * _LANES


@functools.partial(jax.jit, static_argnames=("tile", "window"))
def _splash(
    q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, *, tile: int, window: int | None
) -> jax.Array:
    """It is jitted so that layers share one trace."""
    shape = len(segments), len(segments)
    mask: splash_attention_mask.Mask = splash_attention_mask.FullMask(shape)
    if window is not None:
        mask = splash_attention_mask.LocalMask(shape, (window - 1, window - 1), offset=0)
    config = splash_attention_kernel.SplashConfig(block_q=tile, block_kv=tile)
    kernel = splash_attention_kernel.make_splash_mha_single_device(mask, config=config)
    return kernel(q, k, v, base.SegmentIds(segments, segments))
