"""A whole draft model's drafts, against those that transformers' logits give."""

import dataclasses
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tercet.v1 import drafter_pb2
from tercet_common.errors import StartupError
from tercet_common.settings import DrafterSettings, ModelSource
from tercet_drafter.draft_head.device import Device
from tercet_drafter.draft_model import load_method
from tercet_runtime.platforms.cpu import CpuPlatform
from tests.drafter.texts import Text, propose, tokens
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import RECURRENT
from tests.support.heads import VOCAB_SIZE

CONTEXT, POOL_TOKENS = 160, 384


class TokensOnly(Text):
    state_size = 0

    def expected(self, reference, num_drafts=4):
        return super().expected(
            reference, num_drafts=num_drafts, start=-1
        )  # A model sees the first token too.

    def states(self, start):
        return np.empty(0, "<f2")


class Reference:
    target_token_ids = np.arange(VOCAB_SIZE)

    def __init__(self, folder):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(
            folder, dtype="float32", attn_implementation="eager"
        )
        self._model.requires_grad_(False)

    def logits(self, states, token_ids):
        import torch

        return self._model(torch.tensor([token_ids]), use_cache=False).logits[0, -1].numpy()


def with_tokenizer(folder, vocabulary, special):
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": vocabulary}, "added_tokens": special})
    )
    (folder / "config.json").touch()
    return str(folder)


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    # One of its two layers has a window, and large logits make it sure of some drafts.
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 256, "hidden_size": 512}
    draft = tiny_checkpoint(tmp_path_factory.mktemp("draft"), "gemma2", **sizes, sliding_window=9)
    return DrafterSettings(
        source=ModelSource(model=with_tokenizer(tmp_path_factory.mktemp("target"), {"a": 0}, ["<new>"])),
        speculative="draft",
        draft_model=with_tokenizer(draft, {"a": 0}, ["<old>"]),
        max_model_len=CONTEXT,
        max_num_seqs=3,
        kv_cache_tokens=POOL_TOKENS,
        dtype="float32",
    )


@pytest.fixture(scope="module")
def method(settings, tmp_path_factory):
    return load_method(
        dataclasses.replace(settings, compilation_cache_dir=str(tmp_path_factory.mktemp("cache")))
    )


@pytest.fixture(scope="module")
def reference(settings):
    return Reference(settings.draft_model)


@pytest.fixture
def session(method):
    with closing(method.open(drafter_pb2.Target())) as session:
        yield session


def test_batches_of_accepted_and_rejected_drafts_greedy_and_sampled(session, reference):
    texts = [
        TokensOnly(tokens(1, 1)),
        TokensOnly(tokens(131, 2)),  # More than one step holds.
        TokensOnly(tokens(13, 3), temperature=0.8, seed=2**63 + 5, choice=2),
        TokensOnly(tokens(16, 4)),
    ]
    rng = np.random.default_rng(0)
    confirmed, lengths = {text: [] for text in texts}, set()
    for _ in range(8):
        batch = {text: int(rng.integers(0, 5)) for text in rng.permutation(texts)[: rng.integers(1, 5)]}
        proposals = propose(
            session, *(text.update(confirmed[text], num_drafts=n) for text, n in batch.items())
        )
        for (text, num_drafts), drafts in zip(batch.items(), proposals, strict=True):
            assert drafts == text.expected(reference, num_drafts)
            confirmed[text] = [*drafts[: rng.integers(0, 3)], int(rng.integers(VOCAB_SIZE))]
            lengths.add(len(drafts))
    assert {0, 1, 2} <= lengths


@pytest.mark.parametrize(
    ("length", "cache_scope", "num_computed"), [(40, b"ours", 8), (32, b"ours", 16), (40, b"theirs", 40)]
)
def test_a_prefix_is_reused_within_its_scope(
    session, reference, monkeypatch, length, cache_scope, num_computed
):
    prompt = tokens(45, length + num_computed)
    propose(session, TokensOnly(prompt, cache_scope=b"ours").update())
    run, rows = Device.run, []
    monkeypatch.setattr(Device, "run", lambda device, own: rows.extend(own) or run(device, own))

    text = TokensOnly(prompt[:length], cache_scope=cache_scope)
    assert propose(session, text.update()) == [text.expected(reference)]
    assert [len(row.token_ids) for row in rows] == [num_computed]


def test_a_sequence_with_no_room_gets_no_drafts_until_there_is_some(session, reference):
    first, second, third = (TokensOnly(tokens(150, seed)) for seed in (21, 22, 23))
    proposals = propose(session, first.update(), second.update(), third.update())
    assert proposals == [first.expected(reference), second.expected(reference), []]

    # The first passes the context, and so gives its blocks back.
    proposals = propose(
        session, first.update(tokens(11, 24)), second.update(tokens(9, 25)), third.update([1])
    )
    assert proposals == [[], second.expected(reference, 1), third.expected(reference)]
    assert proposals[2]


def test_a_token_in_the_targets_padding_is_taken_as_the_last_one(session, reference):
    drafts = propose(session, TokensOnly([5, VOCAB_SIZE + 3]).update())
    assert drafts == [TokensOnly([5, VOCAB_SIZE - 1]).expected(reference)]


def test_the_default_pool_is_most_of_a_workers(settings, monkeypatch):
    config = json.loads(Path(settings.draft_model, "config.json").read_text())
    token_bytes = 2 * 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config["head_dim"]
    monkeypatch.setattr(CpuPlatform, "kv_memory_bytes", lambda *_: 256 * token_bytes)
    monkeypatch.setattr(
        "tercet_drafter.draft_head.method.Device", lambda *_: None
    )  # Sizing needs no compiled programs.
    method = load_method(dataclasses.replace(settings, kv_cache_tokens=None))
    assert method.description.endswith("a cache of 192 tokens")


def test_a_model_with_another_vocabulary_is_refused(settings, tmp_path):
    other = ModelSource(model=with_tokenizer(tmp_path, {"b": 0}, ["<old>"]))
    with pytest.raises(StartupError, match="has another vocabulary than"):
        load_method(dataclasses.replace(settings, source=other))


@pytest.mark.slow
def test_a_recurrent_model_is_refused(settings, tmp_path):
    draft = tiny_checkpoint(tmp_path, "lfm2", vocab_size=VOCAB_SIZE, **RECURRENT["lfm2"])
    with pytest.raises(StartupError, match="The draft model has recurrent layers"):
        load_method(dataclasses.replace(settings, draft_model=with_tokenizer(draft, {"a": 0}, [])))
