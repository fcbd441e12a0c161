"""`tercet check-platform`."""

import collections
import functools
import os
import re
import traceback
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tercet_cli.command_settings import CheckPlatformSettings
from tercet_cli.errors import CommandError, UsageError
from tercet_cli.extras import require_extra
from tercet_common.dataclass_flags import Values, from_values
from tercet_common.garbage_collection import tune_gc
from tercet_common.parallelism import Parallelism
from tercet_runtime.gpu_ratings import RATINGS

if TYPE_CHECKING:
    from tercet_platform import Platform

type Checks = Mapping[str, Callable[[], None]]


def check_platform(values: Values) -> int:
    settings = from_values(CheckPlatformSettings, values)
    if (chip := settings.simulate) and settings.platform not in ("auto", _kind_of(chip)):
        kind = _kind_of(chip).upper()
        raise UsageError(f"--simulate {chip} is a {kind}, but --platform is {settings.platform}")
    require_extra("worker")
    tune_gc()
    flags = {
        "dtype": settings.dtype,
        "kv_cache_dtype": settings.kv_cache_dtype,
        "quantization": settings.quantization,
        "parallelism": Parallelism(shards=settings.tensor_parallel_size),
    }
    passed = _check_simulated(chip, flags) if chip else _check(settings, flags)
    tune_gc()  # Or Python would scan every traced program on its way out.
    if not all(passed):
        raise CommandError(f"{passed.count(False)} of {len(passed)} checks failed")
    return 0


def _kind_of(chip: str) -> str:
    """The name of a simulated chip's platform, and of its extra."""
    return "gpu" if chip in RATINGS else "tpu"


def _check(settings: CheckPlatformSettings, flags: Mapping[str, Any]) -> list[bool]:
    from tercet_runtime.conformance import checks_for
    from tercet_runtime.platforms import select_platform

    platform = select_platform(settings.platform, memory_utilization=settings.gpu_memory_utilization, **flags)
    return _run(platform, checks_for(platform))


def _check_simulated(chip: str, flags: Mapping[str, Any]) -> list[bool]:
    """No chip will serve a request after this, so it also tries a worker's programs and an FP8 cache."""
    require_extra(_kind_of(chip), unless=["libtpu", "jax-cuda13-plugin"])
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # More would spin between the kernels' small products.
    from tercet_runtime.conformance import cache_checks_for, checks_for
    from tercet_runtime.platforms.selection import simulate_platform
    from tercet_worker.conformance import check_worker

    platform, simulator = simulate_platform(chip, **flags)
    passed = _run(platform, checks_for(platform) | {"worker": functools.partial(check_worker, platform)})
    executed = simulator.executed
    if flags["kv_cache_dtype"] == "auto":
        platform, simulator = simulate_platform(chip, **{**flags, "kv_cache_dtype": "fp8"})
        passed += _run(platform, cache_checks_for(platform))
        executed += simulator.executed
    print(f"Pallas calls that were interpreted: {_by_kernel(executed)}")
    return passed


def _by_kernel(executed: Mapping[str, int]) -> str:
    """A call's name is its kernel's, and then its sizes."""
    totals: collections.Counter[str] = collections.Counter()
    for name, count in executed.items():
        totals[re.split(r"-|_shape|_b\d", name)[0]] += count
    return ", ".join(f"{count} of {name}" for name, count in sorted(totals.items()))


def _run(platform: "Platform", checks: Checks) -> list[bool]:
    """Print a line for each check, and return whether each passed."""
    from tercet_runtime.conformance import NonconformanceError

    weights = platform.quantization or "unquantized"
    setup = f"{platform.precision} arithmetic, {platform.kv_cache_dtype.name} cache, {weights} weights"
    print(" ".join([f"{platform.description}: {setup}", *platform.meshes.parallelism.flags]))
    passed = []
    for name, check in checks.items():
        try:
            check()
        except Exception as error:
            # JAX puts a traceback of its own before the message of an error in a simulated kernel.
            reason = (str(error).strip() or repr(error)).splitlines()[-1]
            print(f"FAILED  {name}: {reason}", flush=True)
            if not isinstance(error, NonconformanceError):
                print(traceback.format_exc(), flush=True)
            passed.append(False)
        else:
            print(f"passed  {name}", flush=True)
            passed.append(True)
    return passed
