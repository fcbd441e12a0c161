"""Experts spread over data-parallel ranks: the numbers, the bits, and who holds what."""

import functools

import jax
import numpy as np
import pytest
from safetensors.torch import load_file

from tercet_common.parallelism import Parallelism
from tercet_platform.meshes import BY_DEVICE, BY_DP_RANK, device_bytes, specs_of
from tercet_runtime.checkpoint import read_checkpoint
from tercet_runtime.conformance.pool import BlockPool
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.kv_cache import kv_cache_shapes
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import abstract_model, load_model
from tests.runtime.accelerators import gpu
from tests.support.checkpoints import edit_tensors, tiny_checkpoint, transformers_logits
from tests.support.families import FAMILIES

CONTEXT, BUCKET, NAN_TOKEN = 64, 24, 299
TOKENS, *OTHERS = np.random.default_rng(0).integers(0, NAN_TOKEN, (9, 24), np.int32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **FAMILIES[family])
        embedding = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].clone()
        embedding[NAN_TOKEN] = np.nan
        edit_tensors(folder, {"model.embed_tokens.weight": embedding})
        return folder

    return make


def spread(dp_ranks, shards=1):
    return Parallelism(dp_ranks=dp_ranks, shards=shards, by_expert=True)


class RankStepper:
    """Runs steps in which each data-parallel rank has sequences of its own."""

    def __init__(self, model, platform):
        def step(weights, cache, inputs):
            token_ids, layout = jax.tree.map(lambda each: each[0], inputs)
            hidden, cache = model.forward(weights, cache, token_ids, layout)
            return model.logits(weights, hidden, layout.num_tokens)[None], cache

        specs = (specs_of(model.weights), BY_DEVICE, BY_DP_RANK), (BY_DP_RANK, BY_DEVICE)
        options = dict(platform.compiler_options)
        self._step = jax.jit(platform.meshes.per_device(step, *specs), compiler_options=options)
        self._model, self._platform = model, platform

    def run(self, steps, bucket=BUCKET):
        """Each step is {rank: {sequence: tokens}}. Gives all of the logits, by (rank, sequence)."""
        platform, logits = self._platform, {}
        pools = [BlockPool(platform.block_size, CONTEXT) for _ in range(platform.meshes.parallelism.dp_ranks)]
        shapes = kv_cache_shapes(
            platform, self._model.attention_layers, pools[0].num_blocks, platform.block_size
        )
        cache = [jax.device_put(np.zeros(each.shape, each.dtype), each.sharding) for each in shapes]
        for step in steps:
            inputs = [_inputs(pool, step.get(rank, {}), bucket) for rank, pool in enumerate(pools)]
            values, cache = self._step(
                self._model.weights, cache, jax.tree.map(lambda *own: np.stack(own), *inputs)
            )
            for rank, chunks in step.items():
                rows = np.split(np.asarray(values)[rank], np.cumsum([len(each) for each in chunks.values()]))
                for sequence, own in zip(chunks, rows, strict=False):
                    logits.setdefault((rank, sequence), []).extend(own)
        return {key: np.array(rows) for key, rows in logits.items()}


def _inputs(pool, chunks, bucket):
    layout = pool.append({sequence: len(tokens) for sequence, tokens in chunks.items()}, bucket)
    token_ids = np.concatenate([*chunks.values(), np.zeros(bucket - layout.num_tokens, np.int32)])
    return token_ids, layout


# Mixtral's four experts are too few for eight devices, so two groups of ranks each hold a copy.
@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "parallelism"),
    [
        ("deepseek_v3", spread(4)),
        ("gpt_oss", spread(4, 2)),
        ("qwen3_moe", spread(8)),
        ("mixtral", spread(4, 2)),
    ],
    ids=str,
)
def test_a_row_matches_transformers_with_the_same_bits_on_any_rank_and_beside_nan(
    family, parallelism, checkpoint
):
    platform = select_platform(dtype="float32", parallelism=parallelism)
    stepper = RankStepper(load_model(checkpoint(family), platform), platform)
    ranks = range(parallelism.dp_ranks)

    alone = stepper.run([{0: {0: TOKENS}}])[0, 0]
    np.testing.assert_allclose(alone, transformers_logits(checkpoint(family), TOKENS), atol=1e-4, rtol=0)

    for own in ranks:
        busy = {rank: {1: OTHERS[rank]} for rank in ranks}
        bad = {rank: {2: np.full(BUCKET - 4, NAN_TOKEN, np.int32)} for rank in ranks}
        steps = [
            busy | {own: {1: OTHERS[own][:5], 0: TOKENS[:19]}},
            bad | {own: bad[own] | {0: TOKENS[19:23]}},
        ]
        logits = stepper.run([*steps, {own: {0: TOKENS[23:]}}])
        np.testing.assert_array_equal(logits[own, 0], alone)
        assert all(np.isnan(logits[rank, 2]).all() and np.isfinite(logits[rank, 1]).all() for rank in ranks)

    in_fours = stepper.run([{1: {0: chunk}} for chunk in np.split(TOKENS, 6)], bucket=4)
    np.testing.assert_array_equal(in_fours[1, 0], alone)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "mixtral"])
def test_an_accelerators_collectives_match_transformers(family, checkpoint):
    platform = gpu(dtype="float32").across(jax.devices(), spread(4, 2))
    platform.doubling_tokens = 1  # So that the experts take several passes.
    logits = RankStepper(load_model(checkpoint(family), platform), platform).run(
        [{rank: {0: OTHERS[rank]} for rank in (0, 2, 3)}]
    )
    for (rank, _), own in logits.items():
        np.testing.assert_allclose(
            own, transformers_logits(checkpoint(family), OTHERS[rank]), atol=1e-4, rtol=0
        )


@pytest.mark.slow
def test_experts_that_are_rounded_as_they_load_give_one_devices_logits(checkpoint):
    def logits(parallelism):
        platform = select_platform(dtype="float32", quantization="fp8", parallelism=parallelism)
        return Stepper(load_model(checkpoint("qwen3_moe"), platform), platform).run(TOKENS, [24], BUCKET)[1]

    np.testing.assert_allclose(logits(spread(2)), logits(Parallelism()), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("parallelism", "experts_each"), [(spread(4, 2), 2), (spread(6), 8), (spread(3), 16)], ids=str
)
def test_a_device_holds_an_equal_share_of_the_sixteen_experts(parallelism, experts_each, checkpoint):
    platform = gpu().across(jax.devices()[: parallelism.num_devices], parallelism)
    model = abstract_model(checkpoint("deepseek_v3"), platform)
    held = device_bytes(model.weights.matrices[name] for name in model.expert_stacks)
    assert held == experts_each * 3 * 64 * 32 * 2


def test_a_host_copies_only_its_own_experts_and_has_the_fingerprint_of_all(checkpoint):
    folder, plans = checkpoint("deepseek_v3"), []
    platform = select_platform(parallelism=spread(4, 2))
    model = load_model(folder, platform, on_load_plan=lambda _, plan: plans.append(plan))
    whole = dict(plans[0].read(read_checkpoint(folder, with_weights=True).tensors, platform))

    platform.meshes.local_places = [(1, 1), (2, 0)]
    stored = read_checkpoint(folder, with_weights=True)
    own = dict(plans[0].read(stored.tensors, platform))

    assert stored.fingerprint() == model.weights_fingerprint
    assert len(model.expert_stacks) == 2
    for name in model.expert_stacks:
        assert np.flatnonzero(own[name].any((1, 2))).tolist() == [6, 7, 8, 9]
        np.testing.assert_array_equal(own[name][6:10], whole[name][6:10])
