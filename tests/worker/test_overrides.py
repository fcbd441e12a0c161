"""--hf-overrides on a real replica, against transformers."""

import json

import numpy as np
import pytest

from tests.support import pooling_models as models
from tests.support.checkpoints import edit_config
from tests.worker.test_pooling import SMALL, assert_matches, modules


@pytest.mark.slow
async def test_yarn_changes_the_model_its_context_and_its_fingerprint_but_not_the_cached_plain_one(tmp_path):
    folder, cache = tmp_path / "model", tmp_path / "cache"
    models.save_embedder(folder, "qwen3", "mean", modules().Dense(64, 32))
    config = json.loads((folder / "config.json").read_text())
    context = config["max_position_embeddings"]
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": context}
    plain = models.load(folder, cache, **SMALL)
    overrides = json.dumps({"rope_scaling": yarn})
    sizes = dict.fromkeys(("max_model_len", "max_num_batched_tokens"), 4 * context)
    extended = models.load(folder, cache, hf_overrides=overrides, **sizes)
    assert extended.info().max_model_len == 4 * context
    assert extended.info().weights_fingerprint != plain.info().weights_fingerprint

    before = await assert_matches(plain, models.embeddings(folder))
    edit_config(folder, rope_parameters=config["rope_parameters"] | yarn, max_position_embeddings=4 * context)
    after = await assert_matches(extended, models.embeddings(folder))
    assert np.abs(np.subtract(after, before)).max() > 1e-3
