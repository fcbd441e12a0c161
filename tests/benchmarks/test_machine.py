import json

import pytest

from benchmarks.__main__ import main
from benchmarks.machine import Limits, ModelCost
from benchmarks.peers import share_of_limit
from benchmarks.workloads import PREFILL, SOLO
from tercet_runtime.tensors import list_tensors
from tests.support.checkpoints import SMOLLM2, published_checkpoint


def test_a_models_cost_counts_every_matrix_of_its_checkpoint():
    folder = published_checkpoint(SMOLLM2)
    cost = ModelCost.of(json.loads((folder / "config.json").read_text()))
    matrices = [each.shape for each in list_tensors(folder).values() if len(each.shape) == 2]
    assert cost.weight_bytes == 2 * sum(rows * columns for rows, columns in matrices)
    assert cost.cache_bytes(10) == 230_400


def test_solo_is_held_to_the_bandwidth_and_prefill_to_the_arithmetic():
    cost = ModelCost(num_layers=1, query_width=1, key_width=1, layer_weights=976, head_weights=140)
    limits = [Limits(60_000, 16_000)]
    assert share_of_limit(SOLO, [10], limits, cost)[0] == pytest.approx(10 * (2232 + 4 * 192) / 60_000)
    assert share_of_limit(PREFILL, [1], limits, cost)[0] == pytest.approx(2 * (976 + 1024) / 16_000)


def test_the_chart_and_the_table_have_each_servers_name_and_rate(tmp_path, capsys):
    rates = {"tercet": {"rounds": [100, 123.4, 130]}, "<peer>": {"rounds": [56]}}
    solo = {"tokens_per_second": rates, "ratios_to_best_peer": {"tercet": 2.2}, "share_of_limit": 0.5}
    figures = {"model": "a/b", "processor": "a core", "workloads": {"solo": solo}}
    (tmp_path / "figures.json").write_text(json.dumps(figures))
    main(["chart", str(tmp_path / "figures.json"), "--output", str(tmp_path / "chart.svg")])
    chart = (tmp_path / "chart.svg").read_text()
    assert all(f">{text}<" in chart for text in ("tercet", "&lt;peer&gt;", "123", "56"))
    assert "| b | solo | 123.4 (100.0–130.0) | 56.0 (56.0–56.0) | 2.20× | 50% |" in capsys.readouterr().out
