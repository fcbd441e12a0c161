import json
from dataclasses import replace

import pytest

from benchmarks.commands import main
from benchmarks.machine import WEIGHTS, Limits, ModelCost, Weights
from benchmarks.peers import share_of_limit
from benchmarks.workloads import Workload
from tercet_runtime.checkpoint_tensors import list_tensors
from tests.support.checkpoints import published_checkpoint
from tests.support.endpoints import MODEL


def test_a_models_cost_counts_every_matrix_of_its_checkpoint():
    folder = published_checkpoint(MODEL)
    cost = ModelCost.of(json.loads((folder / "config.json").read_text()))
    tensors = dict(list_tensors(folder))
    if "lm_head.weight" in tensors:  # A step then reads only a row of the embedding for each token.
        del tensors["model.embed_tokens.weight"]
    matrices = [each.shape for each in tensors.values() if len(each.shape) == 2]
    assert replace(cost, weights=WEIGHTS["int8"]).weight_bytes == sum(
        rows * columns for rows, columns in matrices
    )
    assert cost.cache_bytes(10) == 230_400


@pytest.mark.parametrize(
    ("limits", "is_integer", "seconds"),
    [
        # The first step reads 600 + 4 * (5 + 2 * 3) bytes, and the other two 600 + 4 * (5 + 2 * 7.5).
        (Limits(1, 1e9, 1e9), False, 644 + 2 * 680),
        # Their matmuls are 4 * 6,100 and 4 * 1,100 operations, and their attention 48 * 8 and 8 * 12.5.
        (Limits(1e9, 1, 4), False, 24_400 + 384 + 2 * (4400 + 100)),
        (Limits(1e9, 1, 4), True, 24_400 / 4 + 384 + 2 * (4400 / 4 + 100)),
        (Limits(1, 10, 10), False, (24_400 + 384) / 10 + 2 * 680),
    ],
)
def test_each_step_is_held_to_the_bandwidth_or_to_the_arithmetic(limits, is_integer, seconds):
    cost = ModelCost(1, 1, 1, layer_weights=1000, head_weights=100, weights=Weights(4, 8, is_integer))
    workload = Workload("any", streams=2, prompt_tokens=6, output_tokens=3, shared_tokens=5)
    assert share_of_limit(workload, [6 / seconds / 2], [limits], cost)[0] == pytest.approx(0.5)


def test_the_chart_and_the_table_have_each_servers_name_and_rate(tmp_path, capsys):
    rates = {"tercet": {"rounds": [100, 123.4, 130]}, "<peer>": {"rounds": [56]}}
    solo = {"tokens_per_second": rates, "ratios_to_best_peer": {"tercet": 2.2}, "share_of_limit": 0.5}
    figures = {"model": "a/b", "weights": "int8", "processor": "a core", "workloads": {"solo": solo}}
    (tmp_path / "figures.json").write_text(json.dumps(figures))
    main(["chart", str(tmp_path / "figures.json"), "--output", str(tmp_path / "chart.svg")])
    chart = (tmp_path / "chart.svg").read_text()
    assert all(f">{text}<" in chart for text in ("tercet", "&lt;peer&gt;", "123", "56"))
    assert (
        "| b, int8 | solo | 123.4 (100.0–130.0) | 56.0 (56.0–56.0) | 2.20× | 50% |" in capsys.readouterr().out
    )
