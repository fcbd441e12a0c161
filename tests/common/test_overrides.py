"""--hf-overrides and --tokenizer. tests/worker/test_overrides.py checks what is computed with them."""

import json

import pytest

from tercet_common import model_files
from tercet_common.config_overrides import with_overrides
from tercet_common.errors import StartupError
from tercet_common.settings import ModelSource

CONTEXT = "max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, f"original_{CONTEXT}": 32}
OLDER = {"rope_theta": 5.0, "rope_scaling": {"type": "linear", "factor": 2}, CONTEXT: 40}
NEWER = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}, CONTEXT: 40}


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_yarn_keeps_the_base_frequency_and_extends_the_context_under_either_name(key):
    assert with_overrides(OLDER, {key: YARN}) == {"rope_theta": 5.0, "rope_scaling": YARN, CONTEXT: 128}
    assert with_overrides(NEWER, {key: YARN}) == {"rope_parameters": YARN | {"rope_theta": 5.0}, CONTEXT: 128}
    assert with_overrides(NEWER, {key: YARN, CONTEXT: 50})[CONTEXT] == 50
    assert with_overrides(OLDER, {key: None}) == OLDER | {"rope_scaling": None}


@pytest.mark.parametrize("config", [OLDER, NEWER, {"text_config": NEWER}])
def test_overriding_again_changes_nothing(config):
    """A trainer may save either the original config.json or the overridden one."""
    overrides = {"text_config": {"rope_scaling": {"type": "yarn", "factor": 2}}}
    once = with_overrides(config, overrides)
    assert with_overrides(once, overrides) == once != config


def test_the_base_frequency_is_set_where_the_file_has_it():
    assert with_overrides(NEWER, {"rope_theta": 7})["rope_parameters"]["rope_theta"] == 7
    assert with_overrides(OLDER, {"rope_parameters": {"rope_theta": 7}})["rope_theta"] == 7
    with pytest.raises(StartupError, match="for each type of layer"):
        with_overrides({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, {"rope_theta": 7})


def test_only_a_nested_models_config_is_merged(caplog):
    config = {
        "text_config": {"a": 1, "b": {"c": 2}},
        "quantization_config": {"bits": 4},
        "id2label": {"0": "x"},
    }
    overrides = {"text_config": {"b": {"d": 3}}, "quantization_config": {}, "id2label": {"1": "y"}, "a": 0}
    assert with_overrides(config, overrides) == overrides | {"text_config": {"a": 1, "b": {"c": 2, "d": 3}}}
    assert caplog.messages == ["--hf-overrides sets `a` outside `text_config`, which has this model's"]


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)


def test_every_reader_gets_a_folder_with_the_changes_and_the_checkpoint_is_untouched(tmp_path):
    own = {
        "config.json": {"a": 1},
        "tokenizer.json": {"own": 1},
        "chat_template.jinja": "",
        "m.safetensors": 1,
    }
    model = write(tmp_path / "model", own)
    other = write(tmp_path / "other", {"tokenizer.json": {"other": 1}, "config.json": {"a": 9}})

    def fetch(**flags):
        return model_files.fetch(ModelSource(model=model, **flags), weights=True)

    folder = fetch(hf_overrides='{"b": 2}', tokenizer=other)
    visible = {path.name: json.loads(path.read_text()) for path in folder.glob("[a-z]*")}
    assert visible == {"config.json": {"a": 1, "b": 2}, "tokenizer.json": {"other": 1}, "m.safetensors": 1}
    assert {path.name: json.loads(path.read_text()) for path in fetch().iterdir()} == own
    assert fetch(hf_overrides="{}", tokenizer=model) == tmp_path / "model"
    flags = [{}, {"tokenizer": other}, {"hf_overrides": '{"b": 2}'}, {"hf_overrides": '{"b": 3}'}]
    assert len({model_files.tokenizer_fingerprint(fetch(**each)) for each in flags}) == len(flags)
    with pytest.raises(StartupError, match=r"--tokenizer .* has no tokenizer\.json"):
        fetch(tokenizer=write(tmp_path / "empty", {}))
