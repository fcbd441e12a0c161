"""What a front and its scheduler must agree on, so that every front gives a request the same answer."""

import functools
import hashlib
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

import tercet_common
import tercet_scheduler
from tercet.v1 import front_pb2
from tercet_common import model_files
from tercet_common.dataclass_flags import flags_of
from tercet_common.settings import FrontendSettings, RoleSettings
from tercet_scheduler.input_processing.text_config import TextConfig

# Each process has its own of these. Any other setting of the frontend is compared.
_OWN_SETTINGS = {
    *flags_of(RoleSettings),
    *("port", "grpc_port", "grpc_socket", "root_path", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"),
    *(
        "max_connection_age",
        "shutdown_delay",
        "shutdown_timeout",
        "enable_log_requests",
        "disable_log_requests",
    ),
}
_MODEL_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("preprocessor_config.json", "processor_config.json", "chat_template.jinja", "chat_template.json"),
)
_TEXT_LIBRARIES = ("transformers", "tokenizers", "jinja2")
_DIGEST = "sha256:"
_MAX_SHOWN_CHARS = 100


def identity_of(settings: FrontendSettings, folder: Path, text: TextConfig) -> dict[str, str]:
    """Describe this process. A flag that names a file counts by what was read, wherever the file is."""
    values = {key: getattr(settings, key) for key in flags_of(FrontendSettings)} | {
        "served_model_name": settings.base_names,
        "chat_template": text.template.source if text.template else None,
        "generation_config": {key: value for key, value in vars(text.defaults).items() if key != "seeds"},
    }
    flags = {
        flag.name: _shown(values[key], is_secret=flag.secret)
        for key, flag in flags_of(FrontendSettings).items()
        if key not in _OWN_SETTINGS
    }
    files = {
        name: _digest_of_files(path for path in [folder / name] if path.is_file()) for name in _MODEL_FILES
    }
    formats = _shown(text.chat_format)
    return (
        _build()
        | files
        | flags
        | {"tokenizer": model_files.tokenizer_fingerprint(folder), "chat format": formats}
    )


def differences(front: Mapping[str, str], scheduler: Mapping[str, str]) -> str:
    """Say how a front differs from its scheduler, or return "" if it does not."""
    # Of two builds, the rest may differ only for that reason.
    names = [name for name in _build() if front.get(name) != scheduler[name]][:1]
    names = names or [name for name in scheduler if front.get(name) != scheduler[name]]
    return "; ".join(_difference(name, front.get(name, "missing"), scheduler[name]) for name in names)


def _difference(name: str, of_front: str, of_scheduler: str) -> str:
    if of_front.startswith(_DIGEST) or of_scheduler.startswith(_DIGEST):
        return f"the front's {name} differs from the scheduler's"
    return f"the front's {name} is {of_front[:_MAX_SHOWN_CHARS]} and the scheduler's is {of_scheduler}"


@functools.cache
def _build() -> dict[str, str]:
    """Two checkouts have the same version, so the source counts too."""
    folders = [Path(package.__path__[0]) for package in (tercet_common, tercet_scheduler)]
    sources = [path for folder in folders for path in sorted(folder.rglob("*.py"))]
    return {
        "version": metadata.version("tercet"),
        "build": _digest_of_files([*sources, Path(front_pb2.__file__)]),
        **{f"version of {name}": metadata.version(name) for name in _TEXT_LIBRARIES},
    }


def _shown(value: object, *, is_secret: bool = False) -> str:
    text = ascii(value)
    if is_secret or len(text) > _MAX_SHOWN_CHARS:
        return _DIGEST + hashlib.sha256(text.encode()).hexdigest()
    return text


def _digest_of_files(paths: Iterable[Path]) -> str:
    return _DIGEST + hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
