"""New weights are those that a fresh start would load, bit for bit, or are refused with the cause."""

import json
import logging
import os
import queue
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tercet_common.settings import ModelSource, WorkerSettings
from tercet_platform import Memory
from tercet_runtime.checkpoint_tensors import list_tensors
from tercet_runtime.weight_load_plan import WeightLoadPlan
from tercet_worker.loading import load_part
from tercet_worker.weight_updates.reading import NewWeights, OutsideError, WeightsError
from tercet_worker.weight_updates.staging import OtherHosts, StagedWeights
from tests.support.checkpoints import edit_config, edit_tensors, tiny_checkpoint
from tests.support.haste import one_torch_thread  # noqa: F401
from tests.support.pooling_models import save_model
from tests.support.vision_models import vision_checkpoint

NORM = "model.norm.weight"


def llama(folder, **options):
    return tiny_checkpoint(folder, "llama", **{"num_hidden_layers": 1, "intermediate_size": 128} | options)


def start(folder, hf_overrides=None, **settings):
    root = folder.parent
    places = {"weights_dir": str(root), "compilation_cache_dir": str(root / "compiled")}
    return load_part(
        WorkerSettings(source=ModelSource(model=str(folder), hf_overrides=hf_overrides), **places, **settings)
    )


def trained(folder, new):
    """A copy in which every value differs."""
    shutil.copytree(folder, new)
    edit_tensors(new, {name: each * 1.25 for name, each in load_file(new / "model.safetensors").items()})
    return new


def assert_as_fresh(old, new, **settings):
    weights, fresh = old.read_weights(new.name), start(new, **settings)
    assert weights.fingerprint == fresh.weights_fingerprint != old.weights_fingerprint
    assert jax.tree.structure(weights.by_stage) == jax.tree.structure(fresh.model.weights_by_stage)
    for found, expected in zip(
        *map(jax.tree.leaves, (weights.by_stage, fresh.model.weights_by_stage)), strict=True
    ):
        assert (found.sharding, found.dtype) == (expected.sharding, expected.dtype)
        assert np.asarray(found).tobytes() == np.asarray(expected).tobytes()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return llama(tmp_path_factory.mktemp("weights") / "first")


@pytest.fixture(scope="module")
def worker(first):
    return start(first)


@pytest.fixture
def new(first):
    yield (new := trained(first, first.with_name("new")))
    shutil.rmtree(new)


def test_by_the_plan_of_the_first_load(worker, new, caplog):
    caplog.set_level(logging.INFO)
    (new.parent / "latest").symlink_to(new)
    assert worker.read_weights(str(new.parent / "latest")).path == "new"
    assert not caplog.text
    assert_as_fresh(worker, new)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "settings"),
    [
        (llama, {"quantization": "int4"}),
        (llama, {"hf_overrides": '{"rms_norm_eps": 0.01}'}),
        (
            lambda folder: llama(folder, num_hidden_layers=2),
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
        ),
        (lambda folder: vision_checkpoint(folder, "qwen3_vl"), {}),
        (lambda folder: save_model(folder, "AutoModelForSequenceClassification", "bert"), {}),
    ],
    ids=["quantized", "overridden", "sharded", "vision", "pooling"],
)
def test_with_other_kinds_of_replica(save, settings, tmp_path):
    (folder := tmp_path / "first").mkdir()
    save(folder)
    assert_as_fresh(start(folder, **settings), trained(folder, tmp_path / "new"), **settings)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_published_checkpoint_as_a_trainer_saves_it_in_float32(dtype, tmp_path):
    folder = llama(tmp_path / "first")
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    old_style = {
        name: value for name, value in config.items() if name not in ("dtype", "head_dim", "mlp_bias")
    }
    old_style |= {"rope_theta": rope["rope_theta"], "rope_scaling": None, "torch_dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(old_style | {"transformers_version": "4.40.0"}))
    worker = start(folder, dtype=dtype)
    new = llama(tmp_path / "new", dtype="float32", seed=1, use_cache=False, pad_token_id=2)
    assert_as_fresh(worker, new, dtype=dtype)

    edit_config(new, rope_parameters=rope | {"rope_theta": 5.0})
    with pytest.raises(WeightsError, match=r"`rope_parameters.rope_theta` is 5.0, not 10000"):
        worker.read_weights("new")


@pytest.mark.slow
def test_after_a_start_on_made_up_weights(first, new):
    assert_as_fresh(start(first, load_format="dummy"), new)


@pytest.mark.slow
def test_a_copy_of_a_tied_lm_head_is_taken_unless_it_has_come_apart(tmp_path):
    folder = llama(tmp_path / "first", tie_word_embeddings=True)
    worker, new = start(folder), trained(folder, tmp_path / "new")
    embedding = load_file(new / "model.safetensors")["model.embed_tokens.weight"]
    edit_tensors(new, {"lm_head.weight": embedding.clone()})
    assert_as_fresh(worker, new)
    edit_tensors(new, {"lm_head.weight": embedding * 2})
    with pytest.raises(WeightsError, match="compiled for another form of lm_head"):
        worker.read_weights("new")


def truncate(folder):
    os.truncate(folder / "model.safetensors", list_tensors(folder)[NORM].start)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (truncate, "Cannot read .*model.safetensors"),
        (
            lambda new: edit_tensors(new, {NORM: torch.ones(65)}),
            rf"'{NORM}' is \[65\], but the model's is \[64\]",
        ),
        (lambda new: edit_tensors(new, {NORM: None}), f"lacks the tensors {NORM}"),
        (lambda new: (new / "model.safetensors").unlink(), "has no .safetensors files"),
        (lambda new: (new / "config.json").unlink(), "Cannot read .*config.json"),
        (lambda new: os.mkfifo(new / "pipe.json"), "pipe.json is not a regular file"),
        (
            lambda new: llama(new, dtype="float32"),
            "matrices are float32, and the programs were compiled for bfloat16",
        ),
    ],
)
def test_damaged_weights_are_refused(worker, new, damage, cause):
    damage(new)
    with pytest.raises(WeightsError, match=cause):
        worker.read_weights("new")


def test_nothing_outside_the_folder_is_read(worker, new, tmp_path):
    outside = shutil.copytree(new, tmp_path / "outside")
    (new / "model.safetensors").unlink()
    (new / "model.safetensors").symlink_to(outside / "model.safetensors")
    for path in (str(outside), "../missing", "new"):
        with pytest.raises(OutsideError):
            worker.read_weights(path)
    with pytest.raises(WeightsError, match="not a folder"):
        worker.read_weights("missing")


def test_weights_that_are_written_while_they_load_are_refused(worker, new, monkeypatch):
    def load_while_writing(*arguments):
        placed = load(*arguments)
        edit_tensors(new, {NORM: torch.ones(64)})
        return placed

    load = WeightLoadPlan.load
    monkeypatch.setattr(WeightLoadPlan, "load", load_while_writing)
    with pytest.raises(WeightsError, match="changed while they were read"):
        worker.read_weights("new")


def test_weights_that_would_not_fit_are_refused(worker, new, monkeypatch):
    monkeypatch.setattr(worker.platform, "memory", lambda device: Memory(1 << 30, 1000))
    with pytest.raises(WeightsError, match=r"weights need .* but only"):
        worker.read_weights("new")


@pytest.mark.parametrize(("second", "cause"), [("a", None), ("b", "other weights there"), (None, "No such")])
def test_the_hosts_of_a_replica_switch_together_or_not_at_all(second, cause):
    def host(fingerprint, others=None):
        def read(path):
            if fingerprint is None:
                raise WeightsError("No such folder.")
            return NewWeights(path, fingerprint, ([fingerprint],))

        return StagedWeights(read, SimpleNamespace(replace_weights=used.append), others)

    used, answers = [], queue.SimpleQueue()
    follower = host(second)
    leader = host("a", OtherHosts(lambda call: follower.repeat(call, answers.put), lambda: [answers.get()]))
    if cause:
        with pytest.raises(WeightsError, match=f"On host 1: .*{cause}"):
            leader.stage("new").result()
        assert leader.fingerprint is None
    else:
        leader.stage("new").result()
        leader.switch()
        assert used == [(["a"],)] * 2
