import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.machine import has_recurrent_layers
from benchmarks.random_checkpoints import SHAPES, write_checkpoint
from tests.support.endpoints import MODEL
from tests.support.fake_cell import text_folder


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_transformers_loads_a_narrower_random_checkpoint_and_decodes_all_its_ids(name, tmp_path):
    narrow = {"vocab_size": 50_000, "hidden_size": 32, "num_hidden_layers": 4}
    sizes = SHAPES[name] | narrow | {"layer_types": SHAPES[name]["layer_types"][:4]}
    count = write_checkpoint(sizes, text_folder(MODEL), tmp_path)

    model, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert model.num_parameters() == count
    assert model(torch.tensor([[5, 49_999]])).logits.isfinite().all()
    assert AutoTokenizer.from_pretrained(tmp_path).decode([49_999]) == "unused49999"
    assert has_recurrent_layers(json.loads((tmp_path / "config.json").read_text()))
