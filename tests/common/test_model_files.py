import json

import pytest
from huggingface_hub.utils import filter_repo_objects

from tercet_common import model_files
from tercet_common.errors import StartupError
from tercet_common.settings import ModelSource


@pytest.mark.parametrize(
    ("files", "options", "named"),
    [
        ([], {}, "config.json"),
        (["config.json", "pytorch_model.bin"], {}, "safetensors"),
        (["config.json", "model.safetensors"], {"revision": "main"}, "--revision"),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused_with_the_cause(tmp_path, files, options, named):
    for name in files:
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match=named):
        model_files.fetch(ModelSource(model=str(tmp_path), **options), weights=True)


def test_a_missing_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(StartupError, match="not a folder, nor a hub name"):
        model_files.fetch(ModelSource(model=str(tmp_path / "absent")), weights=False)


def test_of_a_sharded_model_on_the_hub_only_a_parts_files_are_fetched(tmp_path, monkeypatch):
    shards = {"layers.1.a": "1.safetensors", "layers.1.b": "2.safetensors", "layers.10.a": "3.safetensors"}
    hub = dict.fromkeys([*shards.values(), "config.json"], "{}")
    hub["model.safetensors.index.json"] = json.dumps({"weight_map": shards})

    def download(model, *, allow_patterns, **_):
        for name in filter_repo_objects(hub, allow_patterns=allow_patterns):
            (tmp_path / name).write_text(hub[name])
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    source = ModelSource(model="owner/model")
    folder = model_files.fetch_shards_with_prefix(source, "layers.1.")
    assert sorted(path.stem for path in folder.glob("*.safetensors")) == ["1", "2"]
    model_files.fetch_shards_with_prefix(source, "layers.1.", "layers.10.", "lm_head.")
    assert (folder / "3.safetensors").exists()
    with pytest.raises(StartupError, match=r"no tensor whose name begins 'layers\.2\.'"):
        model_files.fetch_shards_with_prefix(source, "layers.2.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_fingerprint_does_not_depend_on_how_the_file_was_saved(tmp_path, encoding):
    path = tmp_path / "tokenizer.json"
    path.write_text('{"a": "é", "b": 1}')
    clean = model_files.tokenizer_fingerprint(tmp_path)
    path.write_text(json.dumps({"b": 1, "a": "é"}, indent=2), encoding=encoding, newline="\r\n")
    assert model_files.tokenizer_fingerprint(tmp_path) == clean


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "merges.txt"])
def test_with_no_tokenizer_json_every_role_fetches_and_fingerprints_the_vocabulary(
    name, tmp_path, monkeypatch
):
    def download(model, *, allow_patterns, **_):
        (snapshot := tmp_path / model).mkdir(exist_ok=True)
        hub = {"config.json": "{}", name: json.dumps({model: 0})}
        for each in filter_repo_objects(hub, allow_patterns=allow_patterns):
            (snapshot / each).write_text(hub[each])
        return snapshot

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    one, other = (model_files.fetch(ModelSource(model=model), weights=False) for model in ("one", "other"))
    assert model_files.tokenizer_fingerprint(one) != model_files.tokenizer_fingerprint(other)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=r"config\.json"):
        model_files.read_json(tmp_path / "config.json")
