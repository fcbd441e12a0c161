"""The host's memory, as a platform gives a device's."""

from pathlib import Path

from tercet_platform import Memory
from tercet_runtime.memory_limits import total_and_free_bytes


def host_memory(root: Path = Path("/")) -> Memory:
    return Memory(*total_and_free_bytes(root))
