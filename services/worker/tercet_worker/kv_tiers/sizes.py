"""How much of a host's memory the host tier takes."""

from tercet_common.errors import StartupError
from tercet_common.kv_cache.block_counts import cdiv
from tercet_common.settings import WorkerSettings
from tercet_platform import Platform
from tercet_runtime.execution.capacity import mebibytes
from tercet_runtime.platforms.host_memory import host_memory
from tercet_worker.capacity import Capacity
from tercet_worker.kv_tiers.block_format import in_whole_pages


def host_tier_bytes(capacity: Capacity, settings: WorkerSettings) -> int:
    """The size on each of the replica's hosts, or 0 if there are no tiers.

    Blocks reach a disk through host memory, so with only a folder it is as large as the staging area.
    """
    if not (settings.has_kv_tiers and capacity.has_cache):
        return 0
    if settings.kv_offloading_size:
        return int(settings.kv_offloading_size * 2**30 * capacity.num_dp_ranks / settings.nnodes)
    sizes = list(map(in_whole_pages, capacity.block_bytes))
    staged = capacity.staging_blocks * max(map(cdiv, sizes, capacity.staging_weights))
    return max(staged // settings.nnodes, sum(sizes))


def check_host_memory(tier_bytes: int) -> None:
    """Refuse a tier for which the kernel would kill the worker, or another process."""
    if tier_bytes and tier_bytes > (free_bytes := host_memory().free_bytes):
        raise StartupError(
            f"The host tier needs {mebibytes(tier_bytes)} of this host's memory, but only "
            f"{mebibytes(free_bytes)} is free. Give a lower --kv-offloading-size."
        )


def bytes_beside_pool(tier_bytes: int, platform: Platform) -> int:
    """What the host tier takes of the memory that the KV pool comes from: all on a CPU, and else none."""
    return tier_bytes if platform.meshes.local_devices[0].platform == "cpu" else 0


def leave_room(memory_bytes: int, tier_bytes: int, share: float = 1) -> int:
    """Limit the memory for a KV pool to a share of what a tier beside it leaves of the host's."""
    return (
        min(memory_bytes, int((host_memory().free_bytes - tier_bytes) * share))
        if tier_bytes
        else memory_bytes
    )
