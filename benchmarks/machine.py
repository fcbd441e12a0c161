"""The machine's limits, and how much of them a rate of tokens takes."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.errors import BenchmarkError
from benchmarks.workloads import Workload
from tercet_kernels.cores import usable_cores

_VALUE_BYTES = 2


class Limits(NamedTuple):
    read_bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class ModelCost:
    """The least work that gives a model's tokens, with 16-bit weights and cache."""

    num_layers: int
    query_width: int
    key_width: int
    layer_weights: int
    head_weights: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        """From a config.json that is spelled as Llama's."""
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head_size = config.get("head_dim") or hidden // heads
        queries, keys = heads * head_size, config.get("num_key_value_heads", heads) * head_size
        layer = hidden * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        return cls(config["num_hidden_layers"], queries, keys, layer, hidden * config["vocab_size"])

    @property
    def weight_bytes(self) -> int:
        return _VALUE_BYTES * (self.num_layers * self.layer_weights + self.head_weights)

    def cache_bytes(self, tokens: float) -> int:
        return round(_VALUE_BYTES * self.num_layers * 2 * self.key_width * tokens)

    def bytes_per_output_token(self, workload: Workload) -> int:
        """For one stream: every weight, and the cache at its mean length."""
        return self.weight_bytes + self.cache_bytes(workload.prompt_tokens + workload.output_tokens / 2)

    def flops_per_prompt_token(self, workload: Workload) -> float:
        """The layers' matmuls, and attention to the half of the prompt that a token sees on average."""
        return 2 * self.num_layers * (self.layer_weights + self.query_width * workload.prompt_tokens)


@contextmanager
def limits_probe(read_bytes: int) -> Iterator[Callable[[], Limits]]:
    """Builds machine.cc. It reads as many bytes as a step does, so the processor's cache helps both alike."""
    with tempfile.TemporaryDirectory() as folder:
        probe, source = Path(folder, "machine"), Path(__file__).with_name("machine.cc")
        flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
        _run(*shlex.split(os.environ.get("CXX", "c++")), *flags, source, "-o", probe)
        yield lambda: Limits(*map(float, _run(probe, usable_cores(), read_bytes).split()))


def _run(*command: object) -> str:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode:
        raise BenchmarkError(f"{command[0]} exited with status {result.returncode}: {result.stderr}")
    return result.stdout
