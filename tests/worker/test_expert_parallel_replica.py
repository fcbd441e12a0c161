"""A replica whose experts are spread over its data-parallel ranks, against the same model on one device."""

import jax
import numpy as np
import pytest

from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_runtime import compilation_counter
from tercet_runtime.compilation_cache import models
from tercet_runtime.compilation_cache.cache_key import open_cache
from tercet_runtime.platforms import select_platform
from tercet_worker.replica import Replica
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import FAMILIES
from tests.support.haste import unoptimized
from tests.support.toy_model import toy_settings
from tests.worker.test_parallelism import BUCKET, RecordingDevice, converse


def start(folder, parallelism):
    """Its devices are not in the order of their ids, as on a TPU."""
    devices = jax.devices()[: parallelism.num_devices][::-1]
    platform = unoptimized(select_platform(dtype="float32")).across(devices, parallelism)
    platform.token_buckets = lambda _: (BUCKET,)
    model, entry = models.load_model(
        open_cache(str(folder / "cache"), platform), folder, platform, load_format="auto"
    )
    made = []

    def make_device(capacity):
        made.append(RecordingDevice(model, platform, capacity, entry))
        return made[0]

    settings = toy_settings(max_num_seqs=3, max_num_batched_tokens=BUCKET)
    fingerprints = {"weights_fingerprint": "w", "tokenizer_fingerprint": "t"}
    return Replica(model, platform, settings, **fingerprints, make_device=make_device), made[0]


@pytest.mark.slow
async def test_in_two_stages_it_gives_one_devices_tokens_and_starts_warm_with_the_same_bits(tmp_path):
    settings = FAMILIES["deepseek_v3"] | {"first_k_dense_replace": 0}
    folder = tiny_checkpoint(tmp_path, "deepseek_v3", **settings)
    parallelism = Parallelism(dp_ranks=2, stages=2, shards=2, by_expert=True)
    expected_tokens, *expected = await converse(*start(folder, ONE_DEVICE))
    cold = start(folder, parallelism)
    before = compilation_counter.count()

    tokens, *numbers = await converse(*cold)
    _, *warm = await converse(*start(folder, parallelism))

    assert compilation_counter.count() == before
    assert tokens == expected_tokens
    for own, single, again in zip(numbers, expected, warm, strict=True):
        np.testing.assert_allclose(own, single, atol=1e-4, rtol=0)
        np.testing.assert_array_equal(again, own)
