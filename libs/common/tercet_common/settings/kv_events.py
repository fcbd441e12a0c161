"""The value of --kv-events-config, which has vLLM's keys and defaults."""

import json
import re
from dataclasses import asdict, dataclass
from typing import Any, Self

from tercet_common import flag_types as types

_ENDPOINT = re.compile(r"tcp://(?:\*|[\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})|ipc://\S+", re.ASCII)
_MAX_COUNT = 2**29  # ZeroMQ takes its limits as 32-bit integers, and one of them is doubled.
_MAX_TOPIC_BYTES = 1024


@dataclass(frozen=True, kw_only=True)
class KVEventsConfig:
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: int = 10_000  # The batches that are kept for replay.
    hwm: int = 100_000  # The batches that may wait for one subscriber.
    max_queue_size: int = 100_000  # With more changed blocks waiting, batches follow each other sooner.
    reveal_cache_salts: bool = False  # Tercet's own. vLLM always does.

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Returns None if the JSON leaves events off."""
        items = types.parse_json(text, dict, "a JSON object").items()
        given = {key: value for key, value in items if value is not None}
        is_enabled, publisher = given.pop("enable_kv_cache_events", False), given.pop("publisher", "zmq")
        _check("enable_kv_cache_events", is_enabled)
        if publisher not in ("zmq", "null"):
            raise ValueError(f'has the publisher {publisher!r}, but it must be "zmq" or "null"')
        for key, value in given.items():
            _check(key, value)
        return cls(**given) if is_enabled and publisher == "zmq" else None

    def __str__(self) -> str:
        """The inverse of `parse`."""
        return json.dumps({"enable_kv_cache_events": True, **asdict(self)})


def _check(key: str, value: Any) -> None:
    match key:
        case "enable_kv_cache_events" | "reveal_cache_salts":
            is_valid, expected = isinstance(value, bool), "true or false"
        case "endpoint" | "replay_endpoint":
            found = _ENDPOINT.fullmatch(value) if isinstance(value, str) else None
            is_valid = found is not None and int(found["port"] or 0) <= 65535
            expected = "tcp://*:PORT, tcp://HOST:PORT or ipc://PATH"
        case "topic":
            is_valid = (
                isinstance(value, str) and value.isprintable() and len(value.encode()) <= _MAX_TOPIC_BYTES
            )
            expected = f"printable text of at most {_MAX_TOPIC_BYTES} bytes"
        case "buffer_steps" | "hwm" | "max_queue_size":  # To ZeroMQ and to vLLM's queue, 0 is no limit.
            is_valid = type(value) is int and 1 <= value <= _MAX_COUNT
            expected = f"a whole number from 1 to {_MAX_COUNT}"
        case _:
            known = ", ".join(["enable_kv_cache_events", "publisher", *KVEventsConfig.__annotations__])
            raise ValueError(f"has the unknown key {key!r}; its keys are {known}")
    if not is_valid:
        raise ValueError(f"has {value!r} for {key}, which must be {expected}")
