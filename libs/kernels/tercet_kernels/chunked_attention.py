"""Reduces chunked attention, where a token sees nothing before its own chunk, to the plain kind."""

import jax.numpy as jnp

from tercet_kernels.layout import TokenLayout


def split_into_chunks(layout: TokenLayout, chunk_size: int, block_size: int) -> TokenLayout:
    """Return a layout in which each chunk that has new tokens is a sequence of its own.

    `chunk_size` is a whole number of blocks, so a chunk's block table is a slice of its sequence's.
    """
    positions, query_starts = jnp.asarray(layout.positions), jnp.asarray(layout.query_starts)
    tokens = jnp.arange(len(positions))
    seqs = jnp.searchsorted(query_starts[1:], tokens, side="right", method="compare_all")
    begins_chunk = (tokens < layout.num_tokens) & (
        (positions % chunk_size == 0) | (tokens == query_starts[seqs])
    )
    # Even two tokens may lie in two chunks.
    max_chunks = min(len(tokens), 2 * len(layout.kv_lens) + len(tokens) // chunk_size)
    (starts,) = jnp.nonzero(begins_chunk, size=max_chunks + 1, fill_value=layout.num_tokens)
    is_real = starts[:-1] < layout.num_tokens
    firsts = jnp.where(is_real, starts[:-1], 0)
    chunk_numbers, num_cached = jnp.divmod(positions[firsts], chunk_size)
    width = chunk_size // block_size
    columns = chunk_numbers[:, None] * width + jnp.arange(width)
    tables = jnp.asarray(layout.block_tables).at[seqs[firsts, None], columns].get(mode="fill", fill_value=0)
    return layout._replace(
        positions=positions % chunk_size,
        query_starts=starts,
        kv_lens=jnp.where(is_real, num_cached + jnp.diff(starts), 0),
        block_tables=jnp.where(is_real[:, None], tables, 0),
        num_seqs=is_real.sum(dtype=jnp.int32),
    )
