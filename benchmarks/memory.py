"""Resident memory, of a tree of processes and of a KV pool."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_FLOAT16_BYTES = 2


@dataclass(frozen=True)
class Resident:
    """Sums over processes, so a page that two of them share counts twice, as do peaks that never met."""

    bytes: int
    peak_bytes: int


def read_resident(root_pid: int) -> Resident:
    root = psutil.Process(root_pid)
    # The kernel keeps each process's peak, which sampling would miss.
    statuses = "".join(
        Path(f"/proc/{process.pid}/status").read_text() for process in (root, *root.children(recursive=True))
    )

    def total(name: str) -> int:
        return 1024 * sum(map(int, re.findall(rf"^{name}:\s*(\d+) kB$", statuses, re.MULTILINE)))

    return Resident(total("VmRSS"), total("VmHWM"))


def kv_pool_bytes(config: Mapping[str, Any], tokens: int) -> int:
    """The size of a float16 pool, for a config.json that is spelled as Llama's."""
    heads = config["num_attention_heads"]
    head_size = config.get("head_dim") or config["hidden_size"] // heads
    keys = tokens * config["num_hidden_layers"] * config.get("num_key_value_heads", heads) * head_size
    return 2 * keys * _FLOAT16_BYTES
