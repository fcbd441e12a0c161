"""The answers that a head is trained on, from a target with recurrent layers."""

import pytest

from tercet_drafter.training import generation
from tercet_drafter.training.answers import AnswerRequest
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_model
from tests.support.checkpoints import tiny_checkpoint, transformers_logits
from tests.support.families import RECURRENT


@pytest.mark.slow
def test_prompts_that_share_a_prefix_and_a_slot_get_transformers_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "_MAX_SEQ_SLOTS", 2)
    folder = tiny_checkpoint(tmp_path, "nemotron_h", **RECURRENT["nemotron_h"])
    platform = select_platform(dtype="float32")
    generator = generation.AnswerGenerator(load_model(folder, platform), platform, set())
    requests = [AnswerRequest((*range(3, 23), last), 12, 0, (0,)) for last in range(30, 34)]
    answers = [answer.token_ids.tolist() for _, answer in generator.answer(requests)]
    assert sorted(token_ids[20] for token_ids in answers) == [30, 31, 32, 33]
    for token_ids in answers:
        assert token_ids[21:] == transformers_logits(folder, token_ids)[20:-1].argmax(1).tolist()
