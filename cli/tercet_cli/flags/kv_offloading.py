"""Reads vLLM's --kv-transfer-config into the flags of the KV tiers, and checks how those combine."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tercet_common.dataclass_flags import Values, flag_name, flags_of, from_values, setting
from tercet_common.flag_types import FlagType, parse_json
from tercet_common.settings import TierSettings

logger = logging.getLogger(__name__)

NO_CONNECTORS = (
    "hand-over needs no connector; give `serve` --prefill-workers and --decode-workers, "
    "or each `worker` a --role"
)
_UNSUPPORTED = "is not supported by this version"
_USE_FLAGS = "use --kv-offloading-size and --kv-offloading-dir"
_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")
_CODE_KEYS = ("kv_connector_module_path", "spec_module_path", "cache_policy_module_path", "module_path")


def parse_kv_transfer_config(text: str) -> Values:
    """Returns the values of the plain flags that mean the same, and under "ignored_keys" the rest."""
    try:
        config = _given(parse_json(text, dict, "a JSON object"))
    except ValueError:
        config = {}
    if config.pop("kv_connector", None) != "OffloadingConnector":
        raise ValueError(
            f"{_UNSUPPORTED}: {NO_CONNECTORS}. Only OffloadingConnector is read; or {_USE_FLAGS}"
        )
    config.pop("kv_role", None)
    extra = _given(config.pop("kv_connector_extra_config", {}))
    if extra.pop("spec_name", _SPECS[0]) not in _SPECS:
        raise ValueError(f"has a spec_name that {_UNSUPPORTED}: {_USE_FLAGS}")
    disk = _secondary_tier(extra.pop("secondary_tiers", []))
    values: Values = {}
    if (size := extra.pop("cpu_bytes_to_use", None)) is not None:
        values["kv_offloading_size"] = _gibibytes(size)
    if (folder := disk.pop("root_dir", None) or extra.pop("root_dir", None)) is not None:
        if not (folder and isinstance(folder, str)):
            raise ValueError("root_dir must be a folder")
        values["kv_offloading_dir"] = folder
    if not values:
        raise ValueError("needs cpu_bytes_to_use or a root_dir in its kv_connector_extra_config")
    rest = config | extra | disk
    if code := [key for key in _CODE_KEYS if key in rest]:
        raise ValueError(f"has {code[0]!r}, which {_UNSUPPORTED}: no code is loaded by name")
    if rest.get("access_mode", "readwrite") != "readwrite":
        raise ValueError(f"has an access_mode that {_UNSUPPORTED}: a worker reads and writes its tiers")
    return values | {"ignored_keys": [key for key in rest if key != "access_mode"]}


@dataclass(frozen=True, kw_only=True)
class KVTransferConfigSettings:
    kv_transfer_config: Values | None = setting(
        None, FlagType("JSON", parse_kv_transfer_config), "vLLM's form of the flags for offloading"
    )


def resolve_tiers(values: Values) -> tuple[Values, list[str]]:
    """Returns the values with --kv-transfer-config merged in, and what is wrong with their combination."""
    plain = dict(values)
    configured = dict(plain.pop("kv_transfer_config", {}))
    for key in configured.pop("ignored_keys", ()):
        logger.warning("%s in --kv-transfer-config is ignored: it tunes vLLM's own connector", key)
    if "kv_offloading_size" in plain:  # In vLLM too, the flag wins.
        configured.pop("kv_offloading_size", None)
    problems = [
        f"{flag_name(key)} is {json.dumps(plain[key])}, but --kv-transfer-config makes it {json.dumps(value)}"
        for key, value in configured.items()
        if plain.get(key, value) != value
    ]
    return plain | configured, problems or [*_check(plain | configured)]


def _check(values: Values) -> Iterator[str]:
    if "kv_offloading_disk_size" in values and "kv_offloading_dir" not in values:
        yield "--kv-offloading-disk-size applies only with --kv-offloading-dir"
    if not from_values(TierSettings, values).has_kv_tiers:
        return
    if values.get("kv_staging_tokens") == 0:
        yield "KV tiers copy blocks through the staging area, so --kv-staging-tokens cannot be 0"
    if values.get("enable_prefix_caching") is False:
        yield "KV tiers need the prefix cache, which --no-enable-prefix-caching turns off"


def _given(value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"has {json.dumps(value)} where it needs a JSON object")
    return {key: each for key, each in value.items() if each is not None}


def _secondary_tier(tiers: object) -> dict[str, Any]:
    if tiers == []:
        return {}
    if isinstance(tiers, list) and len(tiers) == 1:
        tier = _given(tiers[0])
        if tier.pop("type", None) == "fs" and "root_dir" in tier:
            return tier
    raise ValueError('may have one of secondary_tiers, with the type "fs" and a root_dir')


def _gibibytes(num_bytes: Any) -> float:
    try:
        size: float = flags_of(TierSettings)["kv_offloading_size"].type.parse(str(float(num_bytes) / 2**30))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"cpu_bytes_to_use must be a number of bytes, not {json.dumps(num_bytes)}") from None
    return size
