"""`python -m benchmarks attention`, on a model too small for its times to mean anything."""

import pytest

from benchmarks.attention import Case, measure_attention
from benchmarks.errors import BenchmarkError

CONFIG = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}


def test_each_case_is_given_as_a_ratio_to_the_first():
    report = measure_attention(CONFIG, 3, {"short": Case(20, 64), "long": Case(200, 200)})
    short, long = report.figures["milliseconds"].values()
    assert report.figures["to_base"] == {"short": 1, "long": long / short}


def test_a_config_of_another_spelling_is_refused():
    with pytest.raises(BenchmarkError, match="has no 'num_attention_heads'"):
        measure_attention({"n_head": 4}, 3)
