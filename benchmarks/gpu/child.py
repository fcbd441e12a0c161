"""The process that opens the card: `python -m benchmarks.gpu.child SIMULATED_CARD CASES`."""

import dataclasses
import importlib
import json
import os
import statistics
import sys
import time
import traceback

from benchmarks.gpu.cases import Case, Result
from benchmarks.gpu.trial import NoGpuError, NotRunError, Run, Trial

# bfloat16's rounding alone gives a row an error of about 0.3%.
_LARGEST_ERROR = 0.01
_ROUNDS = 5
_ROUND_SECONDS = 0.05


def seconds_for(run: Run, round_seconds: float) -> float:
    """Return the median time of one call. A round queues many, so that the card never waits for Python."""

    def time_round(count: int) -> float:
        run.wait()
        started = time.perf_counter()
        for _ in range(count):
            run.start()
        run.wait()
        return (time.perf_counter() - started) / count

    estimate = time_round(1)
    if not round_seconds:
        return estimate / run.calls
    count = max(2, round(round_seconds / estimate))
    time_round(count)  # The card's clocks rise.
    return statistics.median(time_round(count) for _ in range(_ROUNDS)) / run.calls


def set_up(case: Case, simulated_card: str) -> Trial:
    module, _, function = case.trial.partition(".")
    return getattr(importlib.import_module(f"benchmarks.gpu.{module}"), function)(
        simulated_card, **case.settings
    )


def measure(case: Case, trial: Trial, is_dry: bool) -> Result:
    run = trial.prepare(case.tiles)
    run.start()
    error = run.error()
    is_wrong = error is not None and not error <= _LARGEST_ERROR
    seconds = seconds_for(run, 0 if is_dry else _ROUND_SECONDS)
    return Result(
        "wrong" if is_wrong else "ok",
        f"an error of over {_LARGEST_ERROR:.0%}" if is_wrong else "",
        trial.device,
        error,
        seconds,
        trial.num_bytes,
        trial.operations,
    )


def _failure(error: Exception) -> Result:
    if isinstance(error, NoGpuError):
        return Result("no GPU", str(error))
    if isinstance(error, NotRunError):
        return Result("not run", str(error))
    traceback.print_exception(error)
    return Result("failed", " ".join(f"{type(error).__name__}: {error}".split())[:200])


def main(simulated_card: str, cases: list[Case]) -> None:
    # Whatever a library prints goes to stderr.
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    trials: dict[str, Trial] = {}  # The latest, which a sweep uses again.
    for case in cases:
        try:
            if case.name not in trials:
                trials.clear()
                trials[case.name] = set_up(case, simulated_card)
            result = measure(case, trials[case.name], bool(simulated_card))
        except Exception as error:
            result = _failure(error)
        print(json.dumps(dataclasses.asdict(result)), file=results)


if __name__ == "__main__":
    main(sys.argv[1], [Case(**each) for each in json.loads(sys.argv[2])])
