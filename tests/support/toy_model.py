"""A tiny attention model in plain JAX, and the same model in NumPy with no cache.

Every token depends on its whole context, so a wrong block table, position or fed token shows.
Run as a module, it serves as a worker and prints its address.
"""

import dataclasses
import logging
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

from tercet_kernels import reference
from tercet_runtime.model import AttentionSpec, Model
from tercet_runtime.platforms import Kernels, Platform
from tercet_serving.settings import ModelSource, WorkerSettings
from tercet_worker import main
from tercet_worker.replica import Replica

VOCAB_SIZE = 203  # Not a whole number of mask words.
MAX_MODEL_LEN = 64
BLOCK_SIZE = 4
BLOCK_BYTES = 1024
_WIDTH = 32
_SCALE = _WIDTH**-0.5


class ToyPlatform(Platform):
    name = "toy"
    description = "toy"
    default_max_num_batched_tokens = 24
    default_max_num_seqs = 4
    doubling_tokens = 3
    sampler_tile_rows = 1

    def __init__(self, memory_bytes=1 << 20):
        super().__init__(
            jax.devices()[0], Kernels.from_module(reference), dtype="float32", kv_cache_dtype="float32"
        )
        self._memory_bytes = memory_bytes

    def weight_dtype(self, checkpoint_dtype):
        return checkpoint_dtype

    def block_size(self, max_model_len, max_num_seqs):
        return BLOCK_SIZE

    def token_buckets(self, max_num_batched_tokens):
        return tuple(sorted({min(4, max_num_batched_tokens), max_num_batched_tokens}))

    def free_memory_bytes(self):
        return self._memory_bytes

    def kv_memory_bytes(self, utilization):
        return int(self._memory_bytes * (utilization or 0.5))


def _random_weights():
    rng = np.random.default_rng(0)
    weights = {
        "tokens": rng.normal(size=(VOCAB_SIZE, _WIDTH)),
        "positions": rng.normal(size=(MAX_MODEL_LEN, _WIDTH)),
        "qkv": rng.normal(size=(3, _WIDTH, _WIDTH)) * _SCALE,
        "head": rng.normal(size=(_WIDTH, VOCAB_SIZE)) * _SCALE * 3,
    }
    return {name: weight.astype(np.float32) for name, weight in weights.items()}


_WEIGHTS = _random_weights()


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


def toy_model(forward=_forward):
    return Model(
        architecture="Toy",
        vocab_size=VOCAB_SIZE,
        hidden_size=_WIDTH,
        hidden_layer_ids=(),
        max_model_len=MAX_MODEL_LEN,
        attention_layers=(AttentionSpec(1, 1, _WIDTH),),
        weights=jax.device_put(_WEIGHTS),
        forward=forward,
        logits=lambda weights, hidden, num_rows: hidden[:, :_WIDTH] @ weights["head"],
    )


def reference_inputs(token_ids):
    """float32 [tokens, width]: what enters the one layer."""
    return _WEIGHTS["tokens"][token_ids] + _WEIGHTS["positions"][: len(token_ids)]


def reference_logits(token_ids):
    """float64 [tokens, vocab]: the logits that follow each token."""
    q, k, v = reference_inputs(token_ids).astype(np.float64) @ _WEIGHTS["qkv"]
    shares = np.tril(np.exp(q @ k.T * _SCALE))
    return np.sin(3 * shares @ v / shares.sum(-1, keepdims=True)) @ _WEIGHTS["head"]


def toy_settings(**changes):
    return WorkerSettings(source=ModelSource(model="toy"), grpc_port=0, **changes)


def toy_replica(settings, model=None):
    return Replica(
        model or toy_model(), ToyPlatform(), settings, weights_fingerprint="w", tokenizer_fingerprint="t"
    )


def _failing_forward(weights, cache, token_ids, layout):
    def fail(token_ids):
        raise RuntimeError("the device is on fire")

    return _forward(weights, cache, jax.pure_callback(fail, token_ids, token_ids), layout)


if __name__ == "__main__":
    loaders = {
        "sound": toy_replica,
        "failing": lambda settings: toy_replica(settings, toy_model(_failing_forward)),
        "slow": lambda settings: time.sleep(600),
    }
    logging.basicConfig(level=logging.INFO)
    main.run(toy_settings(), lambda address: print(address, flush=True), loaders[sys.argv[1]])
