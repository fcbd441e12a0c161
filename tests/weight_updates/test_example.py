"""examples/policy_gradient.py, against a real cell of the default model."""

import runpy

import pytest

import tercet
from tests.support.endpoints import MODEL
from tests.support.examples import ROOT
from tests.support.processes import served

pytestmark = pytest.mark.slow


def test_the_reward_rises_and_two_runs_agree_with_each_other_and_with_the_trainer(tmp_path):
    train = runpy.run_path(str(ROOT / "examples" / "policy_gradient.py"))["train"]
    sizes = "--max-num-batched-tokens=24", "--kv-cache-tokens=1024", "--max-burst-tokens=1"  # A quick start.
    with (
        served("--dtype=float32", f"--weights-dir={tmp_path}", "--admin-key=key", *sizes) as cell,
        tercet.Client(cell.grpc_address, api_key="key", timeout=120) as client,
    ):
        first, second = (list(train(client, MODEL, tmp_path, 3)) for _ in range(2))
        assert cell.metric("tercet_compilations_total") == cell.compilations_when_ready
    assert [step.rollouts for step in first] == [step.rollouts for step in second]
    assert first[-1].mean_reward > first[0].mean_reward + 0.2
    assert max(step.logprob_gap for step in first) < 1e-3
