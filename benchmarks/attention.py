"""What a decode step's attention costs, with ten times the sequence or ten times `--max-model-len`."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.errors import BenchmarkError
from benchmarks.report import Report
from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_platform.meshes import lower_zeros
from tercet_runtime.kv_cache import kv_cache_shapes
from tercet_runtime.model import AttentionSpec, KVCache
from tercet_runtime.platforms import select_platform

_NUM_SEQS = 4
_STEPS_PER_ROUND = 30


class Case(NamedTuple):
    length: int
    max_model_len: int


CASES = {
    "base": Case(400, 4096),
    "10× `--max-model-len`": Case(400, 40960),
    "10× length": Case(4000, 4096),
}


def measure_attention(config: Mapping[str, Any], rounds: int, cases: Mapping[str, Case] = CASES) -> Report:
    """`config` is a config.json that is spelled as Llama's. Ratios are to the first case."""
    platform, layers = select_platform(), _attention_layers(config)
    timers = {name: _step_timer(platform, layers, case) for name, case in cases.items()}
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds):
        for name, time_step in timers.items():
            seconds[name].append(median(time_step() for _ in range(_STEPS_PER_ROUND)))

    milliseconds = {name: 1e3 * median(each) for name, each in seconds.items()}
    ratios = {name: each / next(iter(milliseconds.values())) for name, each in milliseconds.items()}
    return Report(
        caption=f"Attention in all {len(layers)} layers for {_NUM_SEQS} decoding sequences, with the upload "
        f"of their block tables, on {platform.description}. Each is a median of {rounds} rounds.",
        header=["Case", "Length", "`--max-model-len`", "Milliseconds", "To base"],
        rows=[
            [name, *(f"{size:,}" for size in case), f"{milliseconds[name]:.2f}", f"{ratios[name]:.2f}×"]
            for name, case in cases.items()
        ],
        figures={"milliseconds": milliseconds, "to_base": ratios},
    )


def _attention_layers(config: Mapping[str, Any]) -> list[AttentionSpec]:
    try:
        heads = config["num_attention_heads"]
        head_dim = config.get("head_dim") or config["hidden_size"] // heads
        layer = AttentionSpec(heads, config.get("num_key_value_heads", heads), head_dim)
        return [layer] * config["num_hidden_layers"]
    except KeyError as error:
        raise BenchmarkError(
            f"the model's config.json has no {error}: it must be spelled as Llama's"
        ) from None


def _step_timer(platform: Platform, layers: list[AttentionSpec], case: Case) -> Callable[[], float]:
    """Each call runs the same step, on a cache of its own, and returns the seconds that it took."""
    block_size = platform.block_size
    layout = _decode_layout(case, block_size)
    shapes = kv_cache_shapes(platform, layers, int(layout.block_tables.max()) + 1, block_size)
    cache = lower_zeros(shapes).compile()()
    shape = _NUM_SEQS, layers[0].num_heads, layers[0].head_dim
    queries = jax.device_put(np.random.default_rng(0).standard_normal(shape).astype(platform.dtype))

    def attend(x: jax.Array, cache: KVCache, layout: TokenLayout) -> tuple[jax.Array, KVCache]:
        keys = x[:, : layers[0].num_kv_heads]
        for index, layer in enumerate(cache):
            x, cache[index] = platform.paged_attention(x, keys, keys, layer, layout, scale=1.0)
        return x, cache

    jitted = jax.jit(attend, donate_argnums=1, compiler_options=dict(platform.compiler_options))
    step = jitted.lower(queries, cache, layout).compile()

    def time_step() -> float:
        nonlocal cache
        started = time.perf_counter()
        result, cache = step(queries, cache, layout)
        result.block_until_ready()
        return time.perf_counter() - started

    return time_step


def _decode_layout(case: Case, block_size: int) -> TokenLayout:
    """On the host, with block tables as wide as a worker's."""
    used, width = (-(-tokens // block_size) for tokens in case)
    tables = np.zeros((_NUM_SEQS, width), np.int32)
    tables[:, :used] = 1 + np.arange(_NUM_SEQS * used).reshape(_NUM_SEQS, used)
    lengths = np.full(_NUM_SEQS, case.length)
    parts = lengths - 1, np.arange(_NUM_SEQS + 1), lengths, tables, _NUM_SEQS, _NUM_SEQS, _NUM_SEQS
    return TokenLayout._make([*(np.asarray(part, np.int32) for part in parts), None, None, None])
