"""Checks paged attention, through steps of decodes, of prefill chunks and of both."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from tercet_kernels import reference
from tercet_platform import Platform
from tercet_runtime.conformance import numpy_reference
from tercet_runtime.conformance.pool import BlockPool, budget_for, lengths_for, mixed_steps
from tercet_runtime.conformance.tolerances import Array, require, require_close, tolerance
from tercet_runtime.kv_cache import choose_block_size, kv_cache_shapes
from tercet_runtime.model import AttentionSpec

_SCALE = 0.15  # It is not the usual one for any size of head.
_STALE = 100.0  # In unused slots and padding. It is large enough to show if it is read.


@dataclass(frozen=True)
class Case:
    layer: AttentionSpec
    soft_cap: float | None = None
    has_sinks: bool = False
    max_model_len: int = 1024  # The block size is that of a worker with this context.
    is_long: bool = False  # A sequence is longer than a kernel's tile, which is a few blocks.
    unused: float = _STALE
    moves_blocks: bool = False
    sees_ahead: bool = (
        False  # The tokens of each chunk's second half see each other, as those of an image do.
    )
    spoils_first: bool = False  # The first sequence's values are NaN.


_GROUPED = Case(AttentionSpec(6, 2, 64))
_WITH_OPTION = {
    "window": ("a window", Case(AttentionSpec(6, 2, 64, window=13))),
    "soft_cap": ("a soft cap", replace(_GROUPED, soft_cap=1.5)),
    "sinks": ("sinks", replace(_GROUPED, has_sinks=True)),
    "key_ends": ("tokens that see ahead", Case(AttentionSpec(6, 2, 64, window=13), sees_ahead=True)),
}


def check_attention(platform: Platform) -> None:
    check_case(platform, _GROUPED)
    check_case(platform, Case(AttentionSpec(1, 1, 128)))


def check_among_nan(platform: Platform) -> None:
    """Check that NaN in unused slots, in padding or in another sequence reaches no output.

    A sequence's own NaN must show in its outputs.
    """
    check_case(platform, replace(_GROUPED, unused=np.nan))
    check_case(platform, replace(_GROUPED, spoils_first=True))


def check_moved_blocks(platform: Platform) -> None:
    """Check that blocks still work after being copied elsewhere, as a KV transfer does."""
    check_case(platform, replace(_GROUPED, moves_blocks=True))


def check_published_shape(platform: Platform) -> None:
    """Check Llama-3.1-8B's heads over several blocks, of the size that a very long context would have."""
    check_case(platform, Case(AttentionSpec(32, 8, 128), max_model_len=262144, is_long=True))


def check_latent_attention(platform: Platform) -> None:
    check_case(platform, Case(AttentionSpec(4, 1, 192, latent_dim=128), unused=np.nan, moves_blocks=True))


def option_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """A check for each option that the platform's attention takes."""
    return {
        f"attention with {words}": functools.partial(check_case, platform, case)
        for option, (words, case) in _WITH_OPTION.items()
        if option in platform.attention_options or not _has_own_kernel(platform)
    }


def check_case(platform: Platform, case: Case) -> None:
    layer, rng = case.layer, np.random.default_rng(0)
    block_size = choose_block_size(platform, [layer], case.max_model_len, platform.default_max_num_seqs)
    lengths = [min(6 * block_size, 768) + 22, 37] if case.is_long else lengths_for(block_size)
    # For each sequence, the heads of q, k and v side by side.
    shape = layer.num_heads + 2 * layer.num_kv_heads, layer.head_dim
    inputs = [rng.standard_normal((length, *shape)).astype(platform.dtype) for length in lengths]
    if case.spoils_first:
        inputs[0][:, -layer.num_kv_heads :] = np.nan
    sinks = rng.uniform(0, 4, layer.num_heads).astype(platform.dtype) if case.has_sinks else None

    chunks = list(_run_steps(platform, case, block_size, inputs, sinks))
    for seq, rows in enumerate(inputs):
        output = np.concatenate([own for owner, own in chunks if owner == seq])
        if case.spoils_first and seq == 0:
            is_spoiled = np.isnan(output.astype(np.float32)).all()
            require(is_spoiled, "a sequence whose values are NaN has outputs that are not")
            continue
        q, *others = _split(layer, rows)
        k, v = (each.astype(platform.kv_cache_dtype) for each in others)
        bounds = itertools.pairwise(np.cumsum([0, *(len(own) for owner, own in chunks if owner == seq)]))
        key_ends = np.concatenate([_chunk_key_ends(*each) for each in bounds]) if case.sees_ahead else None
        require_close(
            f"attention of {layer.num_heads} heads on {layer.num_kv_heads} over {len(q)} tokens",
            output,
            numpy_reference.attention(q, k, v, _SCALE, layer.window, case.soft_cap, sinks, key_ends),
            tolerance(platform, cache=True),
        )


def _run_steps(
    platform: Platform, case: Case, block_size: int, inputs: Sequence[Array], sinks: Array | None
) -> Iterator[tuple[int, Array]]:
    """Yield the output of each chunk, with its sequence."""
    layer, lengths, rng = case.layer, [*map(len, inputs)], np.random.default_rng(1)
    bucket = platform.token_buckets(max(64, lengths[0] // 2) if case.is_long else budget_for(block_size))[-1]
    pool = BlockPool(block_size, max(lengths), layer.window)
    shape = kv_cache_shapes(platform, [layer], pool.num_blocks, block_size)[0].shape
    cache = platform.meshes.place(np.full(shape, case.unused, platform.kv_cache_dtype))
    for chunks in mixed_steps(lengths, bucket):
        rows = np.concatenate([inputs[seq][chunk] for seq, chunk in chunks.items()])
        padded = np.full((bucket, *rows.shape[1:]), case.unused, rows.dtype)
        padded[: len(rows)] = rows
        layout = pool.append({seq: chunk.stop - chunk.start for seq, chunk in chunks.items()}, bucket)
        q, k, v = _split(layer, padded)
        key_ends = None
        if case.sees_ahead:
            ends = np.concatenate([_chunk_key_ends(chunk.start, chunk.stop) for chunk in chunks.values()])
            key_ends = np.pad(ends, (0, bucket - len(ends)))
        output, cache = _jitted(platform, layer, case.soft_cap)(q, k, v, cache, layout, sinks, key_ends)
        for what, result, due in (
            ("output", output, ((*q.shape[:2], v.shape[2]), q.dtype)),
            ("cache", cache, (shape, platform.kv_cache_dtype)),
        ):
            given = result.shape, result.dtype
            require(given == due, f"the {what} has the shape and dtype {given}, not {due}")
        yield from zip(chunks, np.split(np.asarray(output), layout.query_starts[1:]), strict=False)
        if case.moves_blocks:
            places = rng.permutation(pool.num_blocks).astype(np.int32)
            pool.tables = places[pool.tables]
            cache = platform.meshes.place(np.asarray(cache)[np.argsort(places)])


def _chunk_key_ends(start: int, stop: int) -> Array:
    return np.where(np.arange(start, stop) < (start + stop) // 2, 0, stop).astype(np.int32)


def _split(layer: AttentionSpec, rows: Array) -> tuple[Array, Array, Array]:
    q, k, v = np.split(rows, [layer.num_heads, layer.num_heads + layer.num_kv_heads], axis=1)
    return q, k, k[..., : layer.latent_dim] if layer.latent_dim else v


def _has_own_kernel(platform: Platform) -> bool:
    return getattr(platform.paged_attention, "__func__", None) is not Platform.paged_attention


@functools.lru_cache(maxsize=2)
def _jitted(
    platform: Platform, layer: AttentionSpec, soft_cap: float | None
) -> Callable[..., tuple[jax.Array, jax.Array]]:
    kernel = platform.paged_attention if _has_own_kernel(platform) else reference.paged_attention

    def attend(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: jax.Array, layout: Any, sinks: Any, key_ends: Any
    ) -> Any:
        if layer.latent_dim:
            return platform.latent_attention(
                q, k[:, 0], cache, layout, scale=_SCALE, latent_dim=layer.latent_dim
            )
        options = {"window": layer.window, "soft_cap": soft_cap, "sinks": sinks, "key_ends": key_ends}
        given = {name: value for name, value in options.items() if value is not None}
        return kernel(q, k, v, cache, layout, scale=_SCALE, **given)

    return jax.jit(attend, donate_argnums=3, compiler_options=dict(platform.compiler_options))
