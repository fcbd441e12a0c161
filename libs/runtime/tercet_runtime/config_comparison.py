"""Tells whether two config.json files describe the same computation, however each was saved.

`save_pretrained` writes out defaults and respells old settings, so files that differ as they stand are
compared as transformers reads them. That happens in a child process: the import would stall a worker's steps.
"""

import functools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from tercet_common.errors import StartupError

type Config = dict[str, Any]

# Notes of how a file was made, and settings that only training or transformers' own `generate` reads.
_WITHOUT_EFFECT = re.compile(
    r"_.*|(transformers|unsloth)_version|transformers\.js_config|(torch_)?dtype|use_cache|[be]os_token_id"
    r"|.*(dropout(_prob|_rate)?|_pdrop)|gradient_checkpointing|initializer_range|attn_implementation"
    r"|output_router_logits|router_aux_loss_coef"
)
_PADDING = "pad_token_id"
_CHILD_SECONDS = 120


def config_differences(old: Config, new: Config, *, reads_padding: bool) -> list[str]:
    """Describe each setting that differs, as in "`rope_theta` is 10000, not 500000"."""

    def differences(before: Config, after: Config) -> list[str]:
        expected, found = dict(_settings(before)), dict(_settings(after))
        return [
            f"`{name}` is {json.dumps(found.get(name))}, not {json.dumps(expected.get(name))}"
            for name in sorted(expected.keys() | found.keys())
            if expected.get(name) != found.get(name) and (reads_padding or not name.endswith(_PADDING))
        ]

    if not differences(old, new):
        return []
    return differences(*_normalized(json.dumps([old, new], sort_keys=True)))


def _settings(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if _WITHOUT_EFFECT.fullmatch(name):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


@functools.lru_cache(4)  # A trainer saves the same file each time.
def _normalized(configs_json: str) -> list[Config]:
    command = [sys.executable, "-P", "-m", __name__]
    try:
        child = subprocess.run(
            command, input=configs_json, capture_output=True, text=True, timeout=_CHILD_SECONDS, check=True
        )
    except subprocess.CalledProcessError as error:
        cause = error.stderr.strip().rpartition("\n")[2]
        raise StartupError(f"transformers cannot read its config.json: {cause}") from error
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"Its config.json could not be compared with the model's: {error}") from error
    configs: list[Config] = json.loads(child.stdout)
    return configs


def _as_transformers_reads(config: Config) -> Config:
    from transformers import CONFIG_MAPPING

    if not isinstance(model_type := config.get("model_type"), str) or model_type not in CONFIG_MAPPING:
        return config
    read: Config = json.loads(CONFIG_MAPPING[model_type].from_dict(config).to_json_string(use_diff=False))
    return read


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # Or transformers would spend seconds on it.
    json.dump(list(map(_as_transformers_reads, json.load(sys.stdin))), sys.stdout)
