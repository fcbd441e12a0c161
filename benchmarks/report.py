"""Results, as a Markdown table for people and as JSON for programs."""

import json
import os
import platform
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.errors import BenchmarkError


def describe_processor() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", cpuinfo, re.MULTILINE)  # Arm kernels give none.
    flags = set(cpuinfo.split())
    vectors = [name for flag, name in (("avx2", "AVX2"), ("avx512f", "AVX-512")) if flag in flags]
    cores = f"{len(os.sched_getaffinity(0))} logical cores"
    return ", ".join([model[1] if model else platform.machine(), cores, *vectors])


def format_rates(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):.1f} ({min(rates):.1f}–{max(rates):.1f})"


def summarize_rates(rates: Sequence[float]) -> dict[str, object]:
    return {"median": statistics.median(rates), "rounds": list(rates)}


@dataclass(frozen=True)
class Report:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    figures: Mapping[str, object]
    failures: Sequence[str] = ()  # The command fails with these, once it has given the figures.
    processor: str = field(default_factory=describe_processor)

    def to_markdown(self) -> str:
        table = [_format_row(row) for row in (self.header, ["---"] * len(self.header), *self.rows)]
        return "\n".join([*table, "", self.caption, f"Processor: {self.processor}."])

    def to_json(self) -> str:
        return json.dumps({"processor": self.processor, **self.figures}, indent=2)

    def publish(self, json_file: Path | None) -> None:
        """Print the table, write the figures if asked to, and then fail if there are failures."""
        print(self.to_markdown())
        if json_file:
            json_file.write_text(self.to_json() + "\n")
        if self.failures:
            raise BenchmarkError("; ".join(self.failures))


def _format_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
