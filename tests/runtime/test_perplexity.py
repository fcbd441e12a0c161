"""`python -m benchmarks perplexity`, on a model too small for its figures to mean anything."""

import numpy as np
import pytest
from scipy.special import log_softmax

from benchmarks.perplexity import measure_perplexity
from tests.support.checkpoints import tiny_checkpoint, transformers_logits


def test_the_second_half_of_each_window_is_scored_as_transformers_scores_it(tmp_path):
    folder = tiny_checkpoint(tmp_path, "qwen3", num_hidden_layers=1)
    windows = np.random.default_rng(0).integers(0, 300, (2, 16))
    logprobs = [
        log_softmax(transformers_logits(folder, window), axis=1)[np.arange(8, 15), window[9:]]
        for window in windows
    ]

    plain, rounded = measure_perplexity(folder, windows, ["int4"]).figures["variants"].values()

    assert plain["perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), rel=2e-3)
    assert rounded["change"] == pytest.approx(rounded["perplexity"] / plain["perplexity"] - 1)
    assert rounded["change"] != 0
    assert rounded["layer_bytes"] / plain["layer_bytes"] == (4 + 24 / 32) / 16
