"""Finds a model's files, in a folder or on the hub, and fingerprints its tokenizer."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from tercet_common.config_overrides import with_overrides
from tercet_common.errors import StartupError
from tercet_common.overlay import overlay
from tercet_common.settings import ModelSource

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONSOLIDATED_WEIGHTS = "consolidated*.safetensors"
# sentence-transformers lists a model's modules in the first. A module's weights are in the second.
MODULES_FILE, MODULE_WEIGHTS = "modules.json", "model.safetensors"

_TEXT_FILES = ["*.json", "*.jinja"]
# Where a checkpoint with no tokenizer.json keeps its vocabulary.
_VOCABULARY_FILES = ["*.model", "merges.txt", "vocab.txt", "vocab.json", "tekken.json"]
_TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates", *_VOCABULARY_FILES),
]
_OVERRIDES_FILE = ".hf_overrides.json"  # In a folder whose config.json they have changed.
_WEIGHT_FILES = ["*.safetensors"]
# Subfolders hold exports for other runtimes, and consolidated files repeat the shards.
_OTHER_FORMATS = ["*/*.json", "*/*.safetensors", CONSOLIDATED_WEIGHTS]


def fetch(source: ModelSource, *, weights: bool) -> Path:
    """Returns the folder with the model's configuration and tokenizer and, if asked, its weights."""
    return apply_flags(_fetch_checkpoint(source, weights=weights), source)


def apply_flags(folder: Path, source: ModelSource) -> Path:
    """Returns the folder, or a stand-in with --hf-overrides and --tokenizer applied, for all its readers."""
    changes: dict[str, Path | str | None] = {}
    if (source.tokenizer or source.model) != source.model or source.tokenizer_revision:
        other = _fetch_tokenizer(source)
        changes |= {path.name: None for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)}
        changes |= {path.name: path for pattern in _TOKENIZER_FILES for path in other.glob(pattern)}
    if overrides := json.loads(source.hf_overrides or "{}"):
        config = with_overrides(read_json(folder / "config.json"), overrides)
        changes |= {"config.json": json.dumps(config), _OVERRIDES_FILE: json.dumps(overrides)}
    # vLLM refuses a sentence-transformers module whose files are links to elsewhere.
    return overlay(folder, changes, copied=[path for _, path in read_modules(folder)]) if changes else folder


def read_overrides(folder: Path) -> dict[str, Any]:
    """Returns the --hf-overrides that the folder's config.json already has."""
    return read_json(folder / _OVERRIDES_FILE)


def _fetch_tokenizer(source: ModelSource) -> Path:
    name = source.tokenizer or source.model
    folder = Path(name).expanduser()
    if not folder.is_dir():
        try:
            folder = _download(
                replace(source, model=name, revision=source.tokenizer_revision), _TOKENIZER_FILES
            )
        except StartupError as error:
            raise StartupError(
                f"--tokenizer {error}".replace("--revision", "--tokenizer-revision")
            ) from error
    elif source.tokenizer_revision is not None:
        raise StartupError(f"--tokenizer-revision applies to tokenizers on the hub, and {name} is a folder")
    if not any(any(folder.glob(pattern)) for pattern in ("tokenizer.json", *_VOCABULARY_FILES)):
        raise StartupError(f"--tokenizer {name} has no tokenizer.json, and no other vocabulary")
    return folder


def _fetch_checkpoint(source: ModelSource, *, weights: bool) -> Path:
    folder = Path(source.model).expanduser()
    if not folder.is_dir():
        folder = _download(source, _TEXT_FILES + _WEIGHT_FILES if weights else _TEXT_FILES)
        if not (folder / "tokenizer.json").is_file():
            # A snapshot's folder is named after its commit.
            _download(replace(source, revision=folder.name), _VOCABULARY_FILES)
        names = ["config.json", MODULE_WEIGHTS][: 1 + weights]
        if files := [f"{path}/{name}" for _, path in read_modules(folder) if path for name in names]:
            _download(replace(source, revision=folder.name), files, ignored=[])
    elif source.revision is not None:
        raise StartupError(f"--revision applies to models on the hub, and {source.model} is a folder")
    if not (folder / "config.json").is_file():
        raise StartupError(f"{source.model} has no config.json, so it is not a Hugging Face checkpoint")
    if weights and not any(folder.glob("*.safetensors")):
        raise StartupError(f"{source.model} has no .safetensors weights; other formats are not loaded")
    return folder


def fetch_shards_with_prefix(source: ModelSource, tensor_prefix: str, *optional: str) -> Path:
    """Like `fetch`, but downloads only the shards that hold tensors with one of these prefixes."""
    folder = _fetch_checkpoint(source, weights=False)
    files_by_tensor = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if Path(source.model).expanduser().is_dir() or not isinstance(files_by_tensor, dict):
        return fetch(source, weights=True)
    if not any(name.startswith(tensor_prefix) for name in files_by_tensor):
        raise StartupError(f"{source.model} has no tensor whose name begins {tensor_prefix!r}")
    prefixes = tensor_prefix, *optional
    files = sorted({str(file) for name, file in files_by_tensor.items() if name.startswith(prefixes)})
    return apply_flags(_download(source, _TEXT_FILES + files), source)


def fetch_draft_model(name: str, target: ModelSource, *, weights: bool) -> Path:
    """Like `fetch`, for --draft-model, which shares the target's download folder but not its revision."""
    return fetch(ModelSource(model=name, download_dir=target.download_dir), weights=weights)


def fetch_adapter(path: str, download_dir: str | None) -> Path:
    """Returns the folder of a PEFT adapter. The caller checks what it holds."""
    folder = Path(path).expanduser()
    source = ModelSource(model=path, download_dir=download_dir)
    return folder if folder.is_dir() else _download(source, [ADAPTER_CONFIG, ADAPTER_WEIGHTS])


def _download(source: ModelSource, patterns: list[str], ignored: list[str] = _OTHER_FORMATS) -> Path:
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source.model):
        raise StartupError(f"{source.model!r} is not a folder, nor a hub name such as OWNER/MODEL")
    try:
        folder = huggingface_hub.snapshot_download(
            source.model,
            revision=source.revision,
            cache_dir=source.download_dir,
            allow_patterns=patterns,
            ignore_patterns=ignored,
        )
    except (OSError, ValueError, hub_errors.HfHubHTTPError) as error:
        cause = " ".join(str(error).split())
        raise StartupError(
            f"{source.model!r} is not a folder and could not be fetched from the hub. "
            f"Check the name and --revision, and set HF_TOKEN if the model is gated. ({cause})"
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """Reads one of a checkpoint's JSON files. A missing one reads as empty, since most are optional."""
    content = _parse_json(path) if path.is_file() else {}
    if not isinstance(content, dict):
        raise StartupError(f"cannot read {path}: it must hold a JSON object")
    return content


def read_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class and the subfolder of each sentence-transformers module, in order."""
    path = folder / MODULES_FILE
    listed, modules = _parse_json(path) if path.is_file() else [], []
    for entry in listed if isinstance(listed, list) else [None]:
        match entry:
            case {"type": str(kind), "path": str(subfolder)} if re.fullmatch(r"(\w[\w.-]*)?", subfolder):
                modules.append((kind, subfolder))
            case _:
                raise StartupError(
                    f"cannot read {path}: it must list modules, each with a type and a subfolder"
                )
    return modules


def _parse_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def tokenizer_fingerprint(folder: Path) -> str:
    """Returns a digest of tokenizer.json or, if there is none, of the vocabulary's files.

    Every role compares it with the others', so it also tells of --hf-overrides, which they must share.
    """
    paths = [folder / "tokenizer.json"]
    if not paths[0].is_file():
        paths = [path for pattern in _VOCABULARY_FILES for path in sorted(folder.glob(pattern))]
    if read_overrides(folder):
        return f"{_digest(paths)} with --hf-overrides {_digest([folder / _OVERRIDES_FILE])}"
    return _digest(paths)


def _digest(paths: list[Path]) -> str:
    return hashlib.sha256(b"".join(map(_canonical_bytes, paths))).hexdigest()[:16]


def _canonical_bytes(path: Path) -> bytes:
    """Returns a file's content, with JSON in one form however it was saved."""
    if path.suffix == ".json":
        return json.dumps(read_json(path), sort_keys=True).encode()
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
