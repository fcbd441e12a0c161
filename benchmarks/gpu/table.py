"""Turns the cases' results into a report, with the two ratios that have targets."""

import dataclasses
import math
from collections.abc import Sequence

from benchmarks.gpu.cases import COPY, DECODE, MATMUL, PREFILL, READ, TORCH_PREFILL, Case, Result
from benchmarks.report import Report

_DECODE_TARGET, _PREFILL_TARGET = 0.7, 0.8


def tabulate(results: Sequence[tuple[Case, Result]], is_dry: bool) -> Report:
    if is_dry:  # The interpreter's times say nothing of a card.
        results = [(case, dataclasses.replace(result, seconds=None)) for case, result in results]
    right = {case.label: result for case, result in results if result.status == "ok" and result.seconds}
    bandwidth = max((_rates(right[name])[0] for name in (READ, COPY) if name in right), default=None)
    matmul_rate = _rates(right[MATMUL])[1] if MATMUL in right else None
    torch_rate = max((_rates(each)[1] for name, each in right.items() if TORCH_PREFILL in name), default=None)
    decode = _rates(right[DECODE])[0] / bandwidth if DECODE in right and bandwidth else None
    prefill = _rates(right[PREFILL])[1] / torch_rate if PREFILL in right and torch_rate else None

    device = next((result.device for _, result in results if result.device), "no card")
    setting = f"A dry run: tiny shapes in the interpreter of an {device}, on the CPU" if is_dry else device
    return Report(
        caption=f"{setting}. An error is the largest of a row, against float64.\n"
        f"Decode attention, of the measured bandwidth: {_verdict(decode, _DECODE_TARGET, '{:.0%}')}.\n"
        f"Prefill attention, to PyTorch's fastest: {_verdict(prefill, _PREFILL_TARGET, '{:.2f}×')}.",
        header=["Case", "Result", "Error", "µs", "GB/s", "Of bandwidth", "TFLOP/s", "Of matmul rate"],
        rows=[_row(case, result, bandwidth, matmul_rate) for case, result in results],
        figures={
            "device": device,
            "dry_run": is_dry,
            "decode_share_of_bandwidth": decode,
            "prefill_to_torch": prefill,
            "cases": {case.label: _figures(result) for case, result in results},
        },
        failures=[f"{case.label}: {result.note}" for case, result in results if _is_failure(case, result)],
    )


def describe(case: Case, result: Result, is_dry: bool) -> str:
    time = f", {result.seconds * 1e6:,.1f} µs" if result.seconds and not is_dry else ""
    return f"{case.label}: {_outcome(result)}{time}"


def _is_failure(case: Case, result: Result) -> bool:
    """A swept tile need not fit the card, but if it runs it must be right."""
    return result.status in ("wrong", "no GPU") or (result.status == "failed" and not case.tiles)


def _rates(result: Result) -> tuple[float, float]:
    """Bytes and operations in a second, or zeros if it was not timed."""
    seconds = result.seconds or math.inf
    return result.num_bytes / seconds, result.operations / seconds


def _row(case: Case, result: Result, bandwidth: float | None, matmul_rate: float | None) -> list[str]:
    cells = [case.label, _outcome(result), "" if result.error is None else f"{result.error:.2%}"]
    cells.append(f"{result.seconds * 1e6:,.1f}" if result.seconds else "")
    for rate, unit, limit in zip(_rates(result), (1e9, 1e12), (bandwidth, matmul_rate), strict=True):
        cells += [f"{rate / unit:,.0f}" if rate else "", f"{rate / limit:.0%}" if rate and limit else ""]
    return cells


def _outcome(result: Result) -> str:
    return f"{result.status} ({result.note})" if result.note else result.status


def _figures(result: Result) -> dict[str, object]:
    """JSON has no infinity."""
    is_finite = result.error is None or math.isfinite(result.error)
    return dataclasses.asdict(result) | ({} if is_finite else {"error": None})


def _verdict(ratio: float | None, target: float, form: str) -> str:
    if ratio is None:
        return f"not measured; the target is {form.format(target)}"
    verb = "meets" if ratio >= target else "misses"
    return f"{form.format(ratio)}, which {verb} the target of {form.format(target)}"
