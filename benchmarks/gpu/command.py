"""The command's options, and its course."""

import argparse
import sys
from pathlib import Path

from benchmarks.errors import BenchmarkError
from benchmarks.gpu.cases import Case, all_cases
from benchmarks.gpu.supervisor import run_cases
from benchmarks.gpu.table import describe, tabulate
from benchmarks.report import Report


def _seconds(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of seconds, 1 or more")
    return int(text)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    parser.add_argument(
        "--only", nargs="+", metavar="TEXT", help="run the cases whose names hold any of these"
    )
    parser.add_argument("--sweep", action="store_true", help="also try other tiles, for some minutes more")
    parser.add_argument(
        "--timeout", type=_seconds, default=90, metavar="SECONDS", help="for each case (default: %(default)s)"
    )
    parser.add_argument(
        "--dry-run",
        nargs="?",
        const="h100",
        choices=("h100", "h200", "a100", "l4"),
        metavar="CARD",
        help="with no GPU, check tiny shapes in the interpreter of a card (default: %(const)s)",
    )


def measure_gpu(arguments: argparse.Namespace) -> Report:
    is_dry = bool(arguments.dry_run)
    cases = _chosen(all_cases(is_dry, arguments.sweep), arguments.only)
    child = [sys.executable, "-m", "benchmarks.gpu.child", arguments.dry_run or ""]
    results = []
    for case, result in run_cases(child, cases, arguments.timeout):
        if result.status == "no GPU" and not case.is_torch:
            raise BenchmarkError(
                f"{result.note}. Without one, --dry-run checks the kernels in the interpreter"
            )
        # An interrupted run still leaves these.
        print(describe(case, result, is_dry), file=sys.stderr, flush=True)
        results.append((case, result))
    return tabulate(results, is_dry)


def _chosen(cases: list[Case], texts: list[str] | None) -> list[Case]:
    for text in texts or ():
        if not any(text in case.name for case in cases):
            names = "; ".join(case.name for case in cases if not case.tiles)
            raise BenchmarkError(f"no case has {text!r} in its name. They are: {names}")
    return [case for case in cases if not texts or any(text in case.name for text in texts)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gpu")
    add_options(parser)
    arguments = parser.parse_args(argv)
    try:
        measure_gpu(arguments).publish(arguments.json)
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
