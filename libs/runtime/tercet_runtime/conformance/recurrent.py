"""Checks recurrent layers, through steps of prefill chunks, decodes, and drafts that may be rejected."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels.layout import NO_BLOCK, StateBlocks, TokenLayout
from tercet_kernels.recurrent import Columns
from tercet_platform import Platform
from tercet_runtime.conformance import recurrent_reference
from tercet_runtime.conformance.recurrent_layers import DeltaNet, Layer, Mamba2, ShortConv
from tercet_runtime.conformance.tolerances import Array, require, require_close, tolerance

_LENGTHS = (30, 110, 37, 1)
_TOKEN_BUDGET = 48  # No power of two, so that a sequence may have more than one of a kernel's chunks.
_EPS = 0.01


class _Row(NamedTuple):
    seq: int
    num_kept: int
    num_rejected: int
    is_window: bool  # It writes a state after each token.


def recurrent_checks(platform: Platform) -> dict[str, Callable[[], None]]:
    """The heads have their published sizes, but are fewer."""
    check = functools.partial(check_layer, platform)
    return {
        "gated norm": functools.partial(check_gated_norm, platform),
        "short convolution": functools.partial(check, ShortConv(256, kernel_size=3), max_window=3),
        "Mamba 2": functools.partial(check, Mamba2(4, 2, 128, 64, has_bias=True), max_window=3),
        "gated delta rule": functools.partial(check, DeltaNet(4, 2, 128, 128), max_window=3),
        "KDA": functools.partial(check, DeltaNet(2, 2, 128, 128, decays_by_channel=True), max_window=1),
    }


def check_gated_norm(platform: Platform, width: int = 256, group_size: int = 128) -> None:
    rng, num_rows = np.random.default_rng(0), 11
    rows = rng.standard_normal((16, 2 * width)).astype(platform.dtype)
    rows[num_rows:] = np.nan
    x, gate = np.split(rows[:num_rows].astype(np.float64), 2, axis=1)
    for is_before, activation, size in (
        (True, "silu", group_size),
        (True, "sigmoid", width),
        (False, "silu", width),
    ):
        weight = rng.uniform(0.5, 2, size).astype(np.float32)
        options: dict[str, Any] = {
            "group_size": group_size,
            "norm_before_gate": is_before,
            "activation": activation,
        }
        norm = jax.jit(functools.partial(platform.gated_rms_norm, **options), static_argnums=3)
        output = norm(
            rows[:, :width], Columns(jnp.asarray(rows), width, width), weight, _EPS, np.int32(num_rows)
        )
        opening = getattr(recurrent_reference, activation)(gate)
        normed = recurrent_reference.rms_norm(x if is_before else x * opening, group_size, _EPS)
        exact = normed * np.resize(weight, width) * (opening if is_before else 1)
        require_close(
            f"the gated norm with {options}", np.asarray(output)[:num_rows], exact, tolerance(platform)
        )


def check_layer(platform: Platform, layer: Layer, max_window: int) -> None:
    """Padding, unused blocks and all of the first sequence are NaN, which must reach no other."""
    rng = np.random.default_rng(0)
    inputs = [layer.random_rows(rng, length, platform.dtype) for length in _LENGTHS]
    inputs[0][:] = np.nan
    run = functools.partial(run_steps, platform, layer, inputs, max_window=max_window)
    spoiled, *outputs = run(bucket=platform.token_buckets(_TOKEN_BUDGET)[-1])
    require(np.isnan(spoiled.astype(np.float32)).all(), "a sequence of NaN has outputs that are not")
    for rows, output in zip(inputs[1:], outputs, strict=True):
        require_close(
            f"the output for {len(rows)} tokens", output, layer.exact_output(rows), tolerance(platform)
        )
    if platform.is_batch_invariant:
        _, *others = run(bucket=platform.token_buckets(_TOKEN_BUDGET // 4)[-1], seed=1)
        require(all(map(np.array_equal, outputs, others)), "a token has other bits in other steps")


def run_steps(
    platform: Platform, layer: Layer, inputs: Sequence[Array], *, bucket: int, max_window: int, seed: int = 0
) -> list[Array]:
    """Return each sequence's outputs, from random steps. A state may or may not replace the one before it."""
    rng, num_blocks = np.random.default_rng(seed), len(inputs) * (max_window + 1)
    owned = rng.permutation(num_blocks).reshape(len(inputs), -1)
    states = tuple(np.full((num_blocks, *shape), np.nan, np.float32) for shape in layer.state_shapes)
    latest, outputs = [NO_BLOCK] * len(inputs), [list[Array]() for _ in inputs]
    for step in _random_steps([*map(len, inputs)], bucket, max_window, rng):
        tokens, writes = [], []
        for seq, num_kept, num_rejected, is_window in step:
            rejected = layer.random_rows(rng, num_rejected, platform.dtype)
            tokens += [*inputs[seq][len(outputs[seq]) :][:num_kept], *rejected]
            blocks = rng.permutation(owned[seq]).tolist()
            writes.append(
                blocks[: num_kept + num_rejected] if is_window else [NO_BLOCK] * (num_kept - 1) + blocks[:1]
            )
        layout = _layout(
            step, [latest[row.seq] for row in step], writes, [*map(len, outputs)], bucket, max_window
        )
        rows = np.pad(np.stack(tokens), ((0, bucket - len(tokens)), (0, 0)), constant_values=np.nan)
        output, states = _run_step(platform, layer, rows, states, layout)
        for row, start, written in zip(step, layout.query_starts, writes, strict=False):
            outputs[row.seq] += list(output[start : start + row.num_kept])
            latest[row.seq] = written[row.num_kept - 1]
    return [np.stack(each) for each in outputs]


def _run_step(
    platform: Platform, layer: Layer, rows: Array, before: tuple[Array, ...], layout: TokenLayout
) -> tuple[Array, Any]:
    donated = tuple(platform.meshes.place(each.copy()) for each in before)
    output, after = jax.tree.map(np.asarray, _jitted(platform, layer)(rows, donated, layout))
    require(output.dtype == rows.dtype, f"the output has the dtype {output.dtype}, not {rows.dtype}")
    others = np.setdiff1d(np.arange(len(before[0])), layout.states.write)
    for old, new in zip(before, after, strict=True):
        given, due = (new.shape, new.dtype), (old.shape, old.dtype)
        require(given == due, f"a state has the shape and dtype {given}, not {due}")
        require(old[others].tobytes() == new[others].tobytes(), "a block that no token writes has changed")
    return output, after


@functools.lru_cache(maxsize=1)
def _jitted(platform: Platform, layer: Layer) -> Callable[..., Any]:
    call = functools.partial(layer.call, platform)
    return jax.jit(call, donate_argnums=1, compiler_options=dict(platform.compiler_options))


def _random_steps(
    lengths: Sequence[int], bucket: int, max_window: int, rng: np.random.Generator
) -> Iterator[list[_Row]]:
    """Yield each step's rows, with the windows first. Every sequence ends with one."""
    left = list(lengths)
    while waiting := [seq for seq, count in enumerate(left) if count]:
        step, room = [], bucket
        for seq in rng.permutation(waiting).tolist():
            is_window = left[seq] == 1 or rng.random() < 0.5
            count = (
                rng.integers(1, max_window + 1)
                if is_window
                else min(rng.integers(2, 2 * bucket), left[seq] - 1)
            )
            if count := int(min(count, room)):
                num_kept = int(rng.integers(1, min(count, left[seq]) + 1)) if is_window else count
                step.append(_Row(seq, num_kept, count - num_kept, is_window))
                left[seq], room = left[seq] - num_kept, room - count
        yield sorted(step, key=lambda row: (not row.is_window, row.num_kept + row.num_rejected))


def _layout(
    step: Sequence[_Row],
    reads: Sequence[int],
    writes: Sequence[Sequence[int]],
    lengths: Sequence[int],
    bucket: int,
    max_window: int,
) -> TokenLayout:
    """`lengths` are those of all sequences before the step."""

    def padded(values: Any, size: int, filler: int = 0) -> Any:
        return np.array([*values, *[filler] * size][:size], np.int32)

    counts, max_seqs = [*map(len, writes)], len(lengths) + 1
    positions = [lengths[row.seq] + np.arange(count) for row, count in zip(step, counts, strict=True)]
    num_decodes = sum(row.is_window and count == 1 for row, count in zip(step, counts, strict=True))
    totals = padded([len(step), num_decodes, sum(counts), sum(row.is_window for row in step)], 4)
    write = padded(np.concatenate(writes), bucket, NO_BLOCK)
    return TokenLayout(
        positions=padded(np.concatenate(positions), bucket),
        query_starts=padded(np.cumsum([0, *counts]), max_seqs + 1, sum(counts)),
        kv_lens=padded((each[-1] + 1 for each in positions), max_seqs),
        block_tables=padded([], max_seqs)[:, None],
        num_seqs=totals[0],
        num_decodes=totals[1],
        num_tokens=totals[2],
        state_blocks=StateBlocks(padded(reads, max_seqs, NO_BLOCK), write, totals[3], max_window),
    )
