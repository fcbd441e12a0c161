"""DeepSeek's hyper-connections in plain JAX: a token has N residual streams, and weighs them itself."""

import jax
import jax.numpy as jnp

from tercet_kernels.reference import rms_norm, wide_einsum


def hyper_connection(
    streams: jax.Array,
    weight: jax.Array,
    scales: jax.Array,
    biases: jax.Array,
    num_rows: jax.Array,
    *,
    norm_eps: float,
    eps: float,
    iterations: int,
) -> tuple[jax.Array, jax.Array]:
    """Collapse streams [T, N, H] to a layer's input [T, H]. Also return the float32 mixes [T, M].

    The mixes come from the normed streams times a float32 weight [M, N * H], with scales and biases [M]. The
    first N weigh the streams in the input. If there are more, the next N weigh the layer's output in each
    stream, and the last N * N are a matrix between old and new streams, which Sinkhorn's `iterations` make
    doubly stochastic.
    """
    tokens, count, _ = streams.shape
    wide = streams.astype(jnp.float32)
    normed = rms_norm(wide.reshape(tokens, -1), jnp.ones(()), norm_eps, num_rows)
    logits = wide_einsum("tk,mk->tm", normed, weight.astype(jnp.float32)) * scales + biases
    mixes = jax.nn.sigmoid(logits[:, :count]) + eps
    collapsed = (mixes[:, :, None] * wide).sum(1).astype(streams.dtype)
    if len(weight) == count:
        return collapsed, mixes

    def normalize(matrix: jax.Array, axis: int) -> jax.Array:
        return matrix / (matrix.sum(axis, keepdims=True) + eps)

    matrix = normalize(jax.nn.softmax(logits[:, 2 * count :].reshape(tokens, count, count)) + eps, 1)
    matrix = jax.lax.fori_loop(1, iterations, lambda _, each: normalize(normalize(each, 2), 1), matrix)
    after = 2 * jax.nn.sigmoid(logits[:, count : 2 * count])
    return collapsed, jnp.concatenate([mixes, after, matrix.reshape(tokens, -1)], axis=1)
