"""KV tiers so small that blocks keep moving through all of them, and the faults of their disk."""

import asyncio
import os
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from benchmarks.cluster import Cluster, poll

POOL_TOKENS = 1024
HOST_TOKENS = 2048
DISK_TOKENS = 8192
DAMAGE_SECONDS = 40
DAMAGE_FOUND = "Times that a restore met damaged files"
TIER_COUNTERS = {
    "Restores from host memory": 'tercet_kv_restores_total{source="host"}',
    "Restores from disk": 'tercet_kv_restores_total{source="disk"}',
    "Prefixes pulled from the other worker": 'tercet_kv_restores_total{source="p2p"}',
}

_DISK_FAILURES = 'tercet_kv_restore_failures_total{source="disk"}'
_POLL_SECONDS = 0.5


def tier_flags(folder: Path, token_bytes: int) -> list[str]:
    """For one worker. With a folder in common, workers would read there what they should pull."""
    return [
        f"--kv-cache-tokens={POOL_TOKENS}",
        f"--kv-offloading-size={HOST_TOKENS * token_bytes / 2**30}",
        f"--kv-offloading-dir={folder}",
        f"--kv-offloading-disk-size={DISK_TOKENS * token_bytes / 2**30}",
    ]


class Disk:
    """`root` holds the folders of all workers."""

    def __init__(self, cluster: Cluster, root: Path) -> None:
        self.counts = Counter[str]()
        self._cluster, self._root = cluster, root

    async def delete(self) -> None:
        """Delete every folder, and fail unless each worker makes its own again."""
        await poll(self._has_files, "a worker wrote no file")
        for folder in list(self._root.iterdir()):
            shutil.rmtree(folder, ignore_errors=True)  # Its worker may be adding a file.
        await poll(self._has_files, "a worker wrote no file after its folder was deleted")
        self.counts["Deletions of the disk's folders"] += 1

    async def damage(self, seconds: float = DAMAGE_SECONDS) -> None:
        """Damage each file as it appears, until a restore from the disk fails, or for so long."""
        before, end = await self._cluster.counters(_DISK_FAILURES), time.monotonic() + seconds
        damaged: set[Path] = set()
        while time.monotonic() < end:
            for path in {*self._root.glob("*/*.tercet-kv")} - damaged:
                with suppress(FileNotFoundError):
                    _zero_second_half(path)
                    damaged.add(path)
            await asyncio.sleep(_POLL_SECONDS)
            if await self._cluster.counters(_DISK_FAILURES) != before:
                self.counts[DAMAGE_FOUND] += 1
                break
        self.counts["Files damaged"] += len(damaged)

    async def _has_files(self) -> bool:
        folders = {path.parent for path in self._root.glob("*/*.tercet-kv")}
        return len(folders) == len((await self._cluster.status()).workers)


def _zero_second_half(path: Path) -> None:
    """The file keeps its length and its list of blocks. Only a checksum tells zeros from keys and values."""
    with path.open("r+b") as file:
        half = os.fstat(file.fileno()).st_size // 2
        file.seek(half)
        file.write(bytes(half))
