"""The scheduler's settings."""

import json
from dataclasses import asdict, dataclass
from typing import Self

from tercet_common import flag_types as types
from tercet_common.dataclass_flags import REQUIRED, list_setting, setting, switch
from tercet_common.settings.frontend import FrontendSettings
from tercet_common.settings.kv_events import KVEventsConfig

MAX_OWN_FRONTS = 64


@dataclass(frozen=True, kw_only=True)
class LoraModule:
    """One item of --lora-modules."""

    name: str
    path: str  # A folder, or a name on the hub.
    base_model_name: str | None = None  # What /v1/models gives as its parent.

    @classmethod
    def parse(cls, text: str) -> Self:
        if not text.lstrip().startswith("{"):
            name, _, path = text.partition("=")
            if not (name and path):
                raise ValueError(f"must be NAME=PATH, or a JSON object with a name and a path, not {text!r}")
            return cls(name=name, path=path)
        items = types.parse_json(text, dict, "a JSON object").items()
        given = {key: value for key, value in items if value not in (None, False)}
        if unknown := sorted(given.keys() - cls.__annotations__.keys()):
            raise ValueError(f"has {', '.join(map(repr, unknown))}, which this version does not support")
        is_all_text = all(value and isinstance(value, str) for value in given.values())
        if not (is_all_text and {"name", "path"} <= given.keys()):
            raise ValueError(f"must have a name and a path, with text for every value, not {text!r}")
        return cls(**given)

    def __str__(self) -> str:
        """The inverse of `parse`."""
        return json.dumps(asdict(self))


@dataclass(frozen=True, kw_only=True)
class SchedulerSettings(FrontendSettings):
    # Caching and adapters
    enable_prefix_caching: bool = switch(True, "reuse the KV blocks of a prefix that was seen before")
    kv_events_config: KVEventsConfig | None = setting(
        None,
        types.FlagType("JSON", KVEventsConfig.parse),
        "publishes what is cached, with its token ids, for a router before several cells",
    )
    lora_modules: tuple[LoraModule, ...] = list_setting(
        (),
        types.FlagType("NAME=PATH", LoraModule.parse),
        "PEFT adapters that requests may name as their model, in folders or on the hub",
    )
    lora_dir: str | None = setting(
        None, types.folder, "lets clients load adapters from within this folder, and unload any"
    )

    # Fronts
    api_server_count: int | None = setting(
        None,
        types.unset_by("auto", types.integer_between(0, MAX_OWN_FRONTS)),
        "fronts behind its ports: 1 is inside the scheduler, more are processes, and 0 needs --front-port",
        default_help="1 beside CPU workers, and otherwise by the cores",
        short="-asc",
    )
    front_port: int | None = setting(
        None,
        types.port,
        "where `tercet front` may join it, with the cell's key or certificates",
        role_only=True,
    )
    front_timeout: float = setting(
        10.0, types.timeout, "a front that is silent this long is lost, and so is a scheduler to its fronts"
    )

    # Workers and drafters
    worker_addresses: tuple[str, ...] = list_setting(
        REQUIRED, types.address, "required; every address behind a name is a worker", role_only=True
    )
    drafter_addresses: tuple[str, ...] = list_setting(
        (), types.address, "the drafters, as the workers reach them", role_only=True
    )
    min_handover_tokens: int = setting(
        64, types.token_count, "a prompt with fewer uncached tokens is prefilled where it is decoded"
    )
    transfer_timeout: float = setting(10.0, types.timeout, "a KV transfer that takes longer is recomputed")
    heartbeat_timeout: float = setting(5.0, types.timeout, "a worker that is silent this long is lost")
    step_timeout: float = setting(120.0, types.timeout, "a worker whose step takes this long is lost")
    worker_wait_timeout: float = setting(60.0, types.seconds, "how long requests wait with no worker")
