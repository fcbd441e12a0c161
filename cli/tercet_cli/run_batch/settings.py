"""The settings of `tercet run-batch`, beside those of the cell that it starts."""

from dataclasses import dataclass

from tercet_cli.command_settings import ClientSettings
from tercet_cli.flags.unbuilt import ignored, ignored_unless
from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, same_as, setting

BATCH_COMPAT_FLAGS = (
    *ignored("output-tmp-dir", "results go straight to --output-file"),
    *ignored_unless("~enable-metrics", "off", "for metrics, run `tercet serve` and give its --url"),
)


@dataclass(frozen=True, kw_only=True)
class RunningCellSettings:
    url: str | None = setting(None, types.url, "a running cell's HTTP address, instead of MODEL")
    api_key: str | None = same_as(ClientSettings, "api_key")
    ssl_ca_certs: str | None = same_as(ClientSettings, "ssl_ca_certs")
    ssl_certfile: str | None = same_as(ClientSettings, "ssl_certfile")
    ssl_keyfile: str | None = same_as(ClientSettings, "ssl_keyfile")


@dataclass(frozen=True, kw_only=True)
class BatchSettings(RunningCellSettings):
    input_file: str = setting(REQUIRED, types.file, "required; the requests", short="-i")
    output_file: str = setting(
        REQUIRED, types.file, "required; the results, which a rerun adds to", short="-o"
    )
    max_inflight: int = setting(256, types.integer_between(1, 4096), "requests that run at once")
