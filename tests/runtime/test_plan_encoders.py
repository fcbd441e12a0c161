"""`tercet plan` counts an encoder, and takes its step to Mosaic for each chip."""

import json

import pytest

from tercet_cli.main import main
from tercet_worker.planning import devices
from tests.support.published_configs import folder_of

# At the published widths, with two layers.
MINILM = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_attention_heads": 12,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
}
MODERNBERT_BASE = MINILM | {
    "architectures": ["ModernBertForSequenceClassification"],
    "model_type": "modernbert",
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "max_position_embeddings": 8192,
}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v5e-8", "v6e-1", "v7x-8"])
@pytest.mark.parametrize("config", [MINILM, MODERNBERT_BASE], ids=lambda config: config["model_type"])
def test_an_encoder_is_copied_to_every_device_with_no_cache(config, target, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(devices, "has_tpu_compiler", lambda: False)
    assert main(["plan", str(folder_of(config, tmp_path)), f"--target={target}", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["fits"], plan["kv_cache_bytes"], plan["staging_bytes"]) == (True, 0, 0)
    assert plan["kernels"] == ["splash_mha_fwd_segmented_no_residuals"]
    width, inner = config["hidden_size"], config["intermediate_size"]
    layer = 4 * width**2 + (2 if config is MINILM else 3) * width * inner
    matrices = 2 * (config["vocab_size"] * width + 2 * layer)
    assert (
        matrices < plan["weight_bytes"] < 1.05 * matrices
    )  # The rest is positions, biases and any classifier.
    copies = [] if target == "v6e-1" else ["--data-parallel-size 8"]
    assert plan["flags"] == [*copies, f"--max-model-len {config['max_position_embeddings']}"]
