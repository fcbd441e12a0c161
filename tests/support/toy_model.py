"""A tiny attention model in plain JAX, and the same model in NumPy with no cache.

Every token depends on its whole context, so a wrong block table, position or fed token shows.
Run as a module, it serves as a worker and prints its address; see `--help`.
"""

import argparse
import dataclasses
import functools
import logging
import os
import time

import jax
import jax.numpy as jnp
import numpy as np

from tercet_common.settings import ModelSource, WorkerSettings
from tercet_kernels import reference
from tercet_platform import Memory, Platform, Setup
from tercet_runtime import pipeline_stages
from tercet_runtime.compilation_cache.cache_key import open_cache
from tercet_runtime.model import AttentionSpec, Model
from tercet_runtime.state import cache_groups
from tercet_worker import main
from tercet_worker.replica import Replica

VOCAB_SIZE = 203  # Not a whole number of mask words.
MAX_MODEL_LEN = 64
BLOCK_SIZE = 4
BLOCK_BYTES = 1024
_WIDTH = 32
_SCALE = _WIDTH**-0.5


class ToyPlatform(Platform):
    name = description = "toy"
    block_size = BLOCK_SIZE
    default_max_num_batched_tokens = 24
    default_max_num_seqs = 4
    doubling_tokens = 3
    sampler_tile_rows = 1
    reserves_sampler_memory = False
    staging_share = 0
    burst_bytes = 1  # So there are bursts only on request.

    def __init__(self, memory_bytes=1 << 20):
        dtype = np.dtype(np.float32)
        super().__init__(Setup(device=jax.devices()[0], dtype=dtype, kv_cache_dtype=dtype, quantization=None))
        self._memory_bytes = memory_bytes

    def token_buckets(self, max_num_batched_tokens):
        return tuple(sorted({min(4, max_num_batched_tokens), max_num_batched_tokens}))

    def memory(self, device):
        return Memory(self._memory_bytes, self._memory_bytes)

    def kv_memory_bytes(self, utilization, weight_bytes=0):
        return int(self._memory_bytes * (utilization or 0.5))


@functools.cache
def _random_weights(vocab_size, max_model_len):
    rng = np.random.default_rng(0)
    weights = {
        "tokens": rng.normal(size=(vocab_size, _WIDTH)),
        "positions": rng.normal(size=(max_model_len, _WIDTH)),
        "qkv": rng.normal(size=(3, _WIDTH, _WIDTH)) * _SCALE,
        "head": rng.normal(size=(_WIDTH, vocab_size)) * _SCALE * 3,
    }
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


_WEIGHTS = _random_weights(VOCAB_SIZE, MAX_MODEL_LEN)


def _forward(weights, cache, token_ids, layout):
    x = weights["tokens"][token_ids] + weights["positions"][layout.positions]
    q, k, v = (x @ weights["qkv"])[:, :, None, :]
    attended, layer = reference.paged_attention(q, k, v, cache[0], layout, scale=_SCALE)
    return jnp.sin(3 * attended[:, 0]), [layer]


def _forward_with_input(weights, cache, token_ids, layout):
    hidden, cache = _forward(weights, cache, token_ids, layout)
    return jnp.hstack([hidden, weights["tokens"][token_ids] + weights["positions"][layout.positions]]), cache


def toy_model_with_hidden_states():
    return dataclasses.replace(toy_model(_forward_with_input), hidden_layer_ids=(0,))


def toy_model(forward=_forward, vocab_size=VOCAB_SIZE, max_model_len=MAX_MODEL_LEN):
    return Model(
        architecture="Toy",
        vocab_size=vocab_size,
        hidden_size=_WIDTH,
        hidden_layer_ids=(),
        max_model_len=max_model_len,
        attention_layers=(AttentionSpec(1, 1, _WIDTH),),
        weights=jax.device_put(_random_weights(vocab_size, max_model_len)),
        forward=forward,
        logits=lambda weights, hidden, num_rows: hidden[:, :_WIDTH] @ weights["head"],
    )


def _windowed_attention(q, k, v, cache, layout, window):
    """For one head. It reads exactly the window, so a block that was given back too early shows."""
    tokens = jnp.arange(len(q))
    seqs = jnp.searchsorted(layout.query_starts[1:], tokens, side="right")
    positions = layout.positions[:, None] - jnp.arange(window)  # The token's own comes first.
    seen = jnp.maximum(positions, 0)
    blocks = layout.block_tables.at[seqs[:, None], seen // BLOCK_SIZE].get(mode="clip")
    written = jnp.where(tokens < layout.num_tokens, blocks[:, 0], len(cache))
    cache = cache.at[written, seen[:, 0] % BLOCK_SIZE, 0].set(jnp.stack([k, v], 1), mode="drop")
    keys, values = jnp.unstack(cache[blocks, seen % BLOCK_SIZE, 0], axis=2)
    shares = jax.nn.softmax(jnp.einsum("td,twd->tw", q, keys) * _SCALE, where=positions >= 0)
    return jnp.einsum("tw,twd->td", shares, values), cache


def windowed_toy_model(windows, platform):
    """A layer for each window, or None for full attention, spread evenly over the platform's stages."""
    num_stages = platform.meshes.parallelism.stages
    layers = tuple(
        AttentionSpec(1, 1, _WIDTH, stage=index * num_stages // len(windows), window=window)
        for index, window in enumerate(windows)
    )

    def forward(weights, cache, token_ids, layout):
        x, cache = weights["tokens"][token_ids] + weights["positions"][layout.positions], list(cache)
        for index, layer in enumerate(layers):
            if index and layer.stage != layers[index - 1].stage:
                pipeline_stages.begin_next_stage(x)
            own = layout.of_group(cache_groups(layers).index(layer.state))
            attended, cache[index] = _windowed_attention(
                *x @ weights["qkv"], cache[index], own, layer.window or MAX_MODEL_LEN
            )
            x = x + attended
        return jnp.sin(x), cache

    placed = [
        {name: platform.meshes.place(weight, stage) for name, weight in _WEIGHTS.items()}
        for stage in range(num_stages)
    ]
    return dataclasses.replace(
        toy_model(forward),
        attention_layers=layers,
        weights=placed[0],
        stage_weights=tuple(map(jax.tree.leaves, placed)),
    )


def windowed_reference_logits(token_ids, windows):
    """As `reference_logits`."""
    x = reference_inputs(token_ids).astype(np.float64)
    for window in windows:
        q, k, v = x @ _WEIGHTS["qkv"]
        shares = np.triu(np.tril(np.exp(q @ k.T * _SCALE)), 1 - (window or MAX_MODEL_LEN))
        x = x + shares @ v / shares.sum(-1, keepdims=True)
    return np.sin(x) @ _WEIGHTS["head"]


def reference_inputs(token_ids):
    """float32 [tokens, width]: what enters the first layer."""
    return _WEIGHTS["tokens"][token_ids] + _WEIGHTS["positions"][: len(token_ids)]


def reference_logits(token_ids):
    """float64 [tokens, vocab]: the logits that follow each token."""
    q, k, v = reference_inputs(token_ids).astype(np.float64) @ _WEIGHTS["qkv"]
    shares = np.tril(np.exp(q @ k.T * _SCALE))
    return np.sin(3 * shares @ v / shares.sum(-1, keepdims=True)) @ _WEIGHTS["head"]


def toy_settings(**changes):
    return WorkerSettings(source=ModelSource(model="toy"), **{"grpc_port": 0, **changes})


def toy_replica(settings, model=None, cache=None, draft_method=None):
    return Replica(
        model or toy_model(),
        ToyPlatform(),
        settings,
        weights_fingerprint="w",
        tokenizer_fingerprint="t",
        cache=cache,
        draft_method=draft_method,
    )


def _failing_forward(weights, cache, token_ids, layout):
    def fail(token_ids):
        raise RuntimeError("the device is on fire")

    return _forward(weights, cache, jax.pure_callback(fail, token_ids, token_ids), layout)


def _hanging_forward(weights, cache, token_ids, layout):
    """Never ends a step that has the token 0 first."""
    first = jax.lax.while_loop(lambda token: token <= 0, lambda token: token * token, token_ids[0])
    return _forward(weights, cache, token_ids.at[0].set(first), layout)


def _serve():
    forwards = {"sound": _forward, "failing": _failing_forward, "hanging": _hanging_forward, "slow": _forward}
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", nargs="?", default="sound", choices=forwards)
    parser.add_argument("--role", default="both", choices=["both", "prefill", "decode"])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", "--grpc-port", dest="grpc_port", type=int, default=0)
    parser.add_argument("--tokenizer-fingerprint", default="t")
    parser.add_argument("--vocab-size", type=int, default=VOCAB_SIZE)
    parser.add_argument("--max-model-len", type=int, default=MAX_MODEL_LEN)
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--max-num-batched-tokens", type=int)
    parser.add_argument("--kv-cache-tokens", type=int)
    parser.add_argument("--kv-offloading-size", type=float)
    parser.add_argument("--kv-offloading-dir")
    parser.add_argument("--kv-offloading-disk-size", type=float, default=16)
    parser.add_argument("--speculative", choices=["ngram"])
    parser.add_argument("--shutdown-timeout", type=float, default=30)
    parser.add_argument("--cell-tls-dir")
    parser.add_argument("--otlp-traces-endpoint")
    flags = vars(parser.parse_args())
    kind, vocab_size, fingerprint = map(flags.pop, ("kind", "vocab_size", "tokenizer_fingerprint"))

    def load(settings):
        if kind == "slow":
            time.sleep(600)
        model = toy_model(forwards[kind], vocab_size, settings.max_model_len)
        platform = ToyPlatform(1 << 28)
        platform.doubling_tokens = 16  # So that a scheduler allows drafts to several streams.
        cache = open_cache(os.environ["TERCET_COMPILATION_CACHE_DIR"], platform).under(kind)
        return Replica(
            model,
            platform,
            settings,
            weights_fingerprint="w",
            tokenizer_fingerprint=fingerprint,
            cache=None if kind == "failing" else cache,
        )

    logging.basicConfig(level=logging.INFO)
    main.run(toy_settings(**flags), lambda address: print(address, flush=True), load)


if __name__ == "__main__":
    _serve()
