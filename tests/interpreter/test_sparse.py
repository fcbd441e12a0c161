"""Sparse attention on a simulated v7x, and what keeps two of tokamax's kernels from more of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tokamax._src.ops.lightning_indexer.api import lightning_indexer
from tokamax._src.ops.sparse_mla.pallas_mosaic_tpu import PallasTpuSparseMla
from tokamax._src.ops.sparse_mla.pallas_mosaic_tpu_kernel import sparse_ragged_paged_attention

from tercet_kernels import sparse, tpu_sparse
from tercet_kernels.simulation.simulator import Simulator
from tercet_kernels.simulation.tpu_interpreter import TpuInterpreter
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms.selection import simulate_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.interpreter.test_models import errors_of
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import SPARSE
from tests.support.tpu_chips import DEVICE_KINDS

pytestmark = pytest.mark.slow

TOKENS = np.random.default_rng(0).integers(0, 300, 100)


def logits_on(platform, folder):
    return Stepper(load_model(folder, platform), platform).run(TOKENS, [60, 38, 1, 1], 64)[1]


def test_the_indexer_chooses_as_the_plain_one_does_on_keys_that_are_rounded_to_fp8(tmp_path):
    """Against transformers, that rounding would hide a fault: it changes a choice of most tokens."""
    folder = tiny_checkpoint(tmp_path, "deepseek_v32", **SPARSE["deepseek_v32"] | {"index_topk": 48})
    (platform, simulator), (plain, _) = simulate_platform("v7x"), simulate_platform("v6e")

    def select_keys(q, weights, keys, *state, **sizes):
        return sparse.select_keys(q, weights, jax.lax.reduce_precision(keys, 8, 3), *state, **sizes)

    plain.select_keys = select_keys
    errors = errors_of(logits_on(platform, folder), logits_on(plain, folder))
    assert np.quantile(errors[48:], 0.9) < 1e-3
    assert sum("-m-" in name for name in simulator.executed.elements()) == 2 * 4


def test_deepseek_v4_is_as_close_as_transformers_own_in_bfloat16(tmp_path):
    folder = tiny_checkpoint(tmp_path, "deepseek_v4", **SPARSE["deepseek_v4"] | {"index_topk": 12})
    exact, ours = transformers_logits(folder, TOKENS), logits_on(simulate_platform("v7x")[0], folder)
    theirs = transformers_logits(folder, TOKENS, "bfloat16")
    assert np.median(errors_of(ours, exact)) < 1.5 * np.median(errors_of(theirs, exact))


def test_tokamaxs_indexer_would_show_a_token_a_compressed_key_of_later_tokens():
    cache = jnp.zeros(tpu_sparse.index_cache(1, 128).shape, jnp.uint8)
    batch = (jnp.array(each) for each in ([8], [0], [0, 8], [0, 0, 1]))
    q = jnp.ones((8, 1, 128))
    chosen = lightning_indexer(q, q[:, :, 0], cache, *batch, k=2, compression_ratio=4, implementation="xla")
    assert np.asarray(chosen >= 0).sum(1).tolist() == [1, 1, 1, 1, 2, 2, 2, 2]  # Not 0, 0, 0, 1, 1, 1, 1, 2.


def test_tokamaxs_sparse_mla_takes_only_deepseek_v4s_entries_and_cannot_be_interpreted():
    def inputs(width):
        q, totals = jnp.zeros((16, 8, width), jnp.bfloat16), jnp.ones((16, 8))
        caches = jnp.zeros((2, 64, 128), jnp.int32), jnp.zeros((2, 16, 128), jnp.int32)
        batch = map(jnp.array, ([[0] * 128] * 16, [0, 1], [0, 16], [0, 0, 1]))
        return q, *caches, *batch, totals[0], q, totals, totals

    with pytest.raises(ValueError, match="Expected head_dim=512, got 576"):
        PallasTpuSparseMla().bind(*inputs(576))
    launch = Simulator(TpuInterpreter(DEVICE_KINDS["TPU_7X"]))
    # The SparseCore's copy takes a vector of row ids, where JAX's interpreter expects one.
    with pytest.raises(jax.errors.JaxRuntimeError, match="only length-1 arrays"):
        jax.block_until_ready(launch(sparse_ragged_paged_attention, *inputs(512)))
    assert launch.executed["sc_csa_gather"]
