"""Checks that the workers' host tiers fit together. Each worker can check only its own."""

from tercet_common.dataclass_flags import Values, from_values
from tercet_common.errors import StartupError
from tercet_common.settings import ParallelSettings


def check_host_tiers(values: Values, num_workers: int) -> None:
    if num_workers == 1 or not (size := values.get("kv_offloading_size")):
        return
    from tercet_runtime.memory_limits import total_and_free_bytes  # Only the worker's extra has psutil.

    wanted = size * from_values(ParallelSettings, values).data_parallel_size * num_workers
    if wanted > (free := total_and_free_bytes()[1] / 2**30):
        raise StartupError(
            f"The host tiers of {num_workers} workers need {wanted:,.1f} GiB of memory, but only "
            f"{free:,.1f} GiB is free. --kv-offloading-size is for each worker and data-parallel rank."
        )
