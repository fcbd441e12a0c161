"""The native kernels of encoders and vision towers, as JAX functions."""

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.cpu import library
from tercet_kernels.cpu.ops import _float32, _int32, _result
from tercet_kernels.cpu.packing import PackedWeight
from tercet_kernels.reference import GeluForm

_GELU_NUMBERS = {None: 0, "exact": 1, "tanh": 2}  # Gelu in native/kernels.h


def encoder_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    starts: jax.Array,
    *,
    scale: float,
    window: int | None = None,
    paired: bool = False,
) -> jax.Array:
    """`tercet_kernels.encoder_attention`. With `paired`, products are in bfloat16 if the processor can."""
    # Joined in the shape in which they were split, they are the projection itself, so XLA copies nothing.
    qkv = jnp.concatenate([each.reshape(len(q), -1) for each in (q, k, v)], axis=1)
    return jax.ffi.ffi_call(library.target("encoder_attention"), _result(*q.shape))(
        _float32(qkv),
        _int32(starts),
        scale=np.float32(scale),
        window=np.int64(window or 0),
        paired=paired and library.multiplies_pairs() and q.shape[2] % 2 == 0,
    )


def biased_matmul(
    x: jax.Array,
    packed: PackedWeight,
    num_rows: jax.Array,
    *,
    norm: tuple[jax.Array, float] | None = None,
    bias: jax.Array | None = None,
    gelu: GeluForm | None = None,
    addend: jax.Array | None = None,
) -> jax.Array:
    """`matmul`, then a bias [N], GELU and an addend [T, N], with the bits of separate kernels."""
    norm_weight, eps = norm or (np.empty(0), 0)
    call = jax.ffi.ffi_call(library.target("biased_matmul"), _result(len(x), packed.num_outputs))
    extras = (
        norm_weight,
        np.empty(0) if bias is None else bias,
        np.empty((0, 0)) if addend is None else addend,
    )
    arguments = _float32(x), packed.panels, _int32(num_rows), *map(_float32, extras), *packed.groups
    return call(*arguments, **packed.attributes, norm_eps=np.float32(eps), gelu=np.int64(_GELU_NUMBERS[gelu]))


def gelu(x: jax.Array, form: GeluForm, num_rows: jax.Array) -> jax.Array:
    call = jax.ffi.ffi_call(library.target("gelu"), _result(*x.shape))
    return call(_float32(x), _int32(num_rows), gelu=np.int64(_GELU_NUMBERS[form]))
