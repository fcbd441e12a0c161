"""The settings that every role has."""

from dataclasses import dataclass

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, setting


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    model: str = setting(REQUIRED, types.text("MODEL"), "another way to give MODEL")
    revision: str | None = setting(None, types.text("REVISION"), "a branch, tag or commit on the hub")
    download_dir: str | None = setting(
        None, types.folder, "where models are kept", default_help="the hub's cache"
    )
    hf_overrides: str | None = setting(None, types.json_object, "fields that replace those of config.json")
    tokenizer: str | None = setting(
        None, types.text("TOKENIZER"), "a name on the hub, or a folder", default_help="the model's"
    )
    tokenizer_revision: str | None = setting(None, types.text("REVISION"), "as --revision, for the tokenizer")


@dataclass(frozen=True, kw_only=True)
class RoleSettings:
    source: ModelSource  # For a drafter, the target model.
    host: str = setting("127.0.0.1", types.host, "where to listen")
    probe_port: int | None = setting(None, types.port, "for gRPC health alone, without TLS")
    cell_key: str | None = setting(
        None, types.key, "a secret that all roles of a cell share; prefer the variable", secret=True
    )
    cell_tls_dir: str | None = setting(
        None, types.folder, "holds tls.crt, tls.key and ca.crt, for mutual TLS between roles", role_only=True
    )
    otlp_traces_endpoint: str | None = setting(None, types.text("URL"), "an OpenTelemetry collector")
