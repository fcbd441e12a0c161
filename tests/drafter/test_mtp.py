"""An MTP layer as a head: each family's numbers, its drafts, what is refused, and a cell that uses it."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

from tercet.v1 import drafter_pb2
from tercet.v1 import inference_pb2 as pb
from tercet_common.errors import StartupError
from tercet_common.parallelism import Parallelism
from tercet_common.protocol import FINAL_STATE_ID
from tercet_common.settings import DrafterSettings, ModelSource, WorkerSettings
from tercet_drafter.draft_head.loading import load_method
from tercet_drafter.in_worker import load_drafter
from tercet_drafter.method import TargetMismatchError
from tercet_platform.meshes import BY_DEVICE, WHOLE, specs_of
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.draft_head_checkpoint import read_mtp_head
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.loader import load_draft_head
from tercet_worker.loading import load_part, load_replica
from tests.drafter import texts
from tests.drafter.texts import assert_drafts_from, propose, tokens
from tests.support.checkpoints import edit_config, edit_tensors, tiny_checkpoint
from tests.support.endpoints import wait_until
from tests.support.families import FAMILIES
from tests.support.mtp import (
    HIDDEN_SIZE,
    LAYER,
    LAYOUTS,
    VOCAB_SIZE,
    ReferenceMtp,
    agreeing_checkpoint,
    tiny_mtp_checkpoint,
)
from tests.support.processes import served

BUCKET = 24
TARGET = {"vocab_size": VOCAB_SIZE, "hidden_size": HIDDEN_SIZE, "hidden_layer_ids": (FINAL_STATE_ID,)}
HEAD_SIZES = {"max_model_len": 128, "max_num_seqs": 4}
WORKER_SIZES = HEAD_SIZES | {"max_num_batched_tokens": 16, "data_parallel_size": 2}


class Text(texts.Text):
    state_size = HIDDEN_SIZE


def location(folder):
    return {
        "source": ModelSource(model=str(folder)),
        "compilation_cache_dir": os.environ["TERCET_COMPILATION_CACHE_DIR"],
    }


def drafter_settings(folder, **settings):
    return DrafterSettings(**location(folder), speculative="mtp", **HEAD_SIZES, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_mtp_checkpoint(tmp_path_factory.mktemp("random"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="module")
def reference(folder):
    return ReferenceMtp(folder)


@pytest.fixture(scope="module")
def method(folder):
    return load_method(drafter_settings(folder))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("family", "shards"),
    [
        *((family, 1) for family in LAYOUTS),
        *((family, 2) for family in ("deepseek_v3", "qwen3_5_moe", "nemotron_h")),
    ],
)
def test_logits_match_transformers_through_chained_drafts(family, shards, tmp_path):
    folder = tiny_mtp_checkpoint(tmp_path, family)
    reference = ReferenceMtp(folder)
    platform = select_platform(dtype="float32", parallelism=Parallelism(shards=shards))
    head = load_draft_head(read_mtp_head(folder), platform)

    def step(weights, cache, token_ids, states, layout):
        (hidden, states), cache = head.forward(weights, cache, token_ids, states, layout)
        return head.logits(weights, hidden, layout.num_tokens), states, cache

    specs = (specs_of(head.weights), BY_DEVICE, WHOLE, WHOLE, WHOLE), (WHOLE, WHOLE, BY_DEVICE)
    stepper, step = Stepper(head, platform), jax.jit(platform.meshes.per_device(step, *specs))
    states = target_states = np.random.default_rng(0).normal(size=(BUCKET, HIDDEN_SIZE)).astype(np.float32)
    token_ids = chunk = tokens(14, 0)

    for _ in range(5):  # The drafts cross a block's edge.
        padded, layout = stepper.inputs({0: chunk}, BUCKET)
        logits, states, stepper.cache = step(head.weights, stepper.cache, padded, states, layout)
        logits = np.asarray(logits)[last := len(chunk) - 1]

        np.testing.assert_allclose(logits, reference.logits(target_states[:14], token_ids), atol=1e-3, rtol=0)
        chunk, states = [int(logits.argmax())], np.roll(np.asarray(states), -last, axis=0)
        token_ids = token_ids + chunk


@pytest.mark.slow
def test_drafts_in_a_batch_on_a_cached_prefix_and_on_a_suffix(method, reference):
    batch = [Text(tokens(2, 1)), Text(tokens(60, 2)), Text(tokens(13, 3), temperature=0.8, seed=2**63 + 5)]
    with closing(method.open(drafter_pb2.Target(**TARGET))) as session:
        proposals = propose(session, *(text.update() for text in batch))
        assert proposals == [text.expected(reference) for text in batch]
        assert max(map(len, proposals)) > 1

        assert_drafts_from(0, session, reference, Text(batch[1].token_ids[:37]), states_from=32)
        assert_drafts_from(16, session, reference, Text(tokens(20, 4)), states_from=16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v32", "mimo_v2_flash", "qwen3_5", "nemotron_h"])
def test_the_drafter_keeps_each_kind_of_cache_that_a_layer_has(family, tmp_path):
    folder = tiny_mtp_checkpoint(tmp_path, family)
    # As the reference is. In 16 bits, an indexer may choose other keys where their scores are close.
    method, reference = load_method(drafter_settings(folder, dtype="float32")), ReferenceMtp(folder)
    batch = [Text(tokens(2, 1)), Text(tokens(60, 2))]
    with closing(method.open(drafter_pb2.Target(**TARGET))) as session:
        assert propose(session, *(text.update() for text in batch)) == [
            text.expected(reference) for text in batch
        ]
        assert_drafts_from(0, session, reference, Text(batch[1].token_ids[:37]), states_from=32)


@pytest.mark.slow
def test_a_worker_that_sends_other_states_is_refused(method):
    with pytest.raises(TargetMismatchError, match=r"layers is \[2, 3, 4\], but the head needs \[final\]"):
        method.open(drafter_pb2.Target(**TARGET | {"hidden_layer_ids": (2, 3, 4)}))


def test_only_the_first_mtp_layer_is_loaded(copy):
    edit_config(copy, num_nextn_predict_layers=2)
    edit_tensors(
        copy, {"model.layers.3.enorm.weight": torch.ones(1), "model.embed_tokens.weight": torch.ones(1)}
    )
    assert len(load_draft_head(read_mtp_head(copy), select_platform()).attention_layers) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_nextn_predict_layers": 0}, "needs a model with an MTP layer"),
        ({"model_type": "ernie4_5_moe"}, "not of 'ernie4_5_moe'"),
    ],
)
def test_both_roles_refuse_a_model_with_no_such_layer(changes, message, copy):
    edit_config(copy, **changes)
    with pytest.raises(StartupError, match=message):
        load_method(drafter_settings(copy))
    with pytest.raises(StartupError, match=message):
        load_part(WorkerSettings(**location(copy), speculative="mtp"))


def test_a_checkpoint_that_transformers_saved_names_the_layer_and_lacks_it(tmp_path):
    tiny_checkpoint(tmp_path, "deepseek_v3", **FAMILIES["deepseek_v3"])
    with pytest.raises(StartupError, match=f"saved without its MTP layer: .* '{LAYER}'"):
        load_method(drafter_settings(tmp_path))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("hnorm", None, f"missing tensors for {LAYER}hnorm.weight"),
        ("mlp.experts.5.up_proj", None, f"missing tensors for {LAYER}.*experts"),
        ("eh_proj", torch.zeros(128, 64), rf"'{LAYER}eh_proj.weight' of shape \[128, 64\]"),
        ("shared_head.head", torch.zeros(401, 64), rf"'{LAYER}shared_head.head.weight' of shape \[401"),
    ],
)
def test_a_bad_tensor_is_named(name, tensor, message, copy):
    edit_tensors(copy, {f"{LAYER}{name}.weight": tensor})
    with pytest.raises(StartupError, match=message):
        load_method(drafter_settings(copy))


@pytest.mark.parametrize(
    ("own", "shared"), [("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")]
)
def test_the_models_tensor_stands_in_for_the_layers_own_and_is_named_if_it_is_missing_too(own, shared, copy):
    own, shared = f"{LAYER}{own}.weight", f"{shared}.weight"
    assert read_mtp_head(copy).checkpoint.tensors[own].name == own
    edit_tensors(copy, {own: None})
    assert read_mtp_head(copy).checkpoint.tensors[own].name == shared
    edit_tensors(copy, {shared: None})
    with pytest.raises(StartupError, match=f"missing tensor '{shared}'"):
        load_method(drafter_settings(copy))


@pytest.mark.slow
def test_a_cell_with_data_ranks_accepts_most_drafts_and_changes_no_bit(method, tmp_path, monkeypatch):
    """This process has imported vLLM already, so it compiles the programs, and every cell starts warm."""
    model = agreeing_checkpoint(tmp_path)
    sizes = WORKER_SIZES | {"kv_staging_tokens": 0}  # As `serve` sets it for a lone worker.
    load_replica(WorkerSettings(**location(model), **sizes))
    load_replica(WorkerSettings(**location(model), speculative="mtp", **sizes), load_drafter)
    monkeypatch.setenv("JAX_NO_TRACING", "1")  # A trace would raise.
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in WORKER_SIZES.items()]
    prompts = [pb.Prompt(token_ids=pb.TokenIds(ids=tokens(size, size))) for size in (3, 9, 21, 50)]
    requests = [
        pb.GenerateRequest(
            prompts=prompts, temperature=temperature, seed=7, max_tokens=64, ignore_eos=True, logprobs=3
        )
        for temperature in (0, 1)
    ]
    with served(*flags, model=model) as plain:
        expected = [plain.stub.Generate(request).choices for request in requests]

    for draft_devices, drafting_role in (("cpu", "drafter"), ("worker", "worker")):
        # The timeout is so long that a busy machine loses no drafts.
        drafting = ["--speculative=mtp", "--draft-timeout-ms=2000", f"--draft-devices={draft_devices}"]
        with served(*flags, *drafting, model=model) as cell:
            # A worker reports on its drafter with a step, and a reply of one token asks for no draft.
            probe = pb.GenerateRequest(prompts=prompts[:1], max_tokens=1)
            wait_until(lambda: cell.stub.Generate(probe) and cell.status().drafters[0].live)  # noqa: B023
            for request, choices in zip(requests, expected, strict=True):
                assert_mostly_drafted(cell, request, choices)
            assert cell.metric("tercet_compilations_total") == 0
            roles = {word for child in cell.command.descendants() for word in child.cmdline()}
            assert ("drafter" in roles) == (drafting_role == "drafter")
            mapped = Path(f"/proc/{cell.command.role(drafting_role).pid}/maps").read_text()
        assert "site-packages/jaxlib/" in mapped
        assert "site-packages/torch/" not in mapped  # Importing vLLM imports torch.


def assert_mostly_drafted(cell, request, choices):
    before = draft_counts(cell)
    assert cell.stub.Generate(request).choices == choices
    cell.wait_idle()
    drafted, accepted = draft_counts(cell) - before
    print(f"At temperature {request.temperature}, {accepted:.0f} of {drafted:.0f} drafts were accepted")
    assert drafted > accepted >= 0.7 * drafted
    # One draft a step could give only half of the tokens, and so could one of the two ranks.
    assert accepted > len(request.prompts) * request.max_tokens / 2


def draft_counts(cell):
    return np.array([cell.metric(f"tercet_draft_tokens{kind}_total") for kind in ("", "_accepted")])
