"""Runs cases in child processes, so that one that crashes, hangs or breaks its CUDA context costs no other.

JAX and torch get separate children, one after the other, so neither's memory is in the other's way.
"""

import dataclasses
import itertools
import json
import select
import subprocess
from collections.abc import Iterator, Sequence

from benchmarks.gpu.cases import Case, Result


def run_cases(child: Sequence[str], cases: Sequence[Case], timeout: float) -> Iterator[tuple[Case, Result]]:
    """The child is given its cases as a last argument, and prints a line for each. Both are JSON."""
    for _, group in itertools.groupby(cases, lambda case: case.is_torch):
        left = list(group)
        while left:
            for result in _run_child(child, list(left), timeout):
                yield left.pop(0), result


def _run_child(child: Sequence[str], cases: Sequence[Case], timeout: float) -> Iterator[Result]:
    """Yield the results of the first few cases, and at least one."""
    command = [*child, json.dumps([dataclasses.asdict(case) for case in cases])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout
        try:
            for _ in cases:
                if not select.select([process.stdout], [], [], timeout)[0]:
                    yield Result("failed", f"it took over {timeout:g} s")
                    return
                if not (line := process.stdout.readline()):
                    yield Result("failed", f"its process ended with status {process.wait()}")
                    return
                yield (result := Result(**json.loads(line)))
                if result.status == "failed":  # After a fault on the card, every later call would fail too.
                    return
        finally:
            process.kill()
