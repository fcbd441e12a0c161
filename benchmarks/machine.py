"""The machine's limits, and how much of them a rate of tokens takes."""

import os
import platform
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

_CACHE_VALUE_BYTES = 2


class Limits(NamedTuple):
    """An operation is a multiplication or an addition, by the processor's fastest instruction for it."""

    read_bytes_per_second: float
    float_operations_per_second: float  # In float32 or in bfloat16.
    integer_operations_per_second: float  # On bytes.


class Weights(NamedTuple):
    """The bits that Tercet reads for one weight, with its share of any scales."""

    layer_bits: float
    head_bits: float
    has_integer_products: bool


_COMPACT_BITS = 12.1 if platform.machine() == "x86_64" else 16  # For a checkpoint in bfloat16.
WEIGHTS = {
    "16-bit": Weights(_COMPACT_BITS, _COMPACT_BITS, has_integer_products=False),
    "int8": Weights(8, 8, has_integer_products=True),
    "int4": Weights(4.75, 8, has_integer_products=True),
}


@dataclass(frozen=True)
class ModelCost:
    """The least work that gives a model's tokens, with a 16-bit cache."""

    num_layers: int
    query_width: int
    key_width: int
    layer_weights: int
    head_weights: int
    weights: Weights = WEIGHTS["16-bit"]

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
        layers = self.num_layers * self.layer_weights * self.weights.layer_bits
        return round((layers + self.head_weights * self.weights.head_bits) / 8)

    def cache_bytes(self, tokens: float) -> int:
        return round(_CACHE_VALUE_BYTES * self.num_layers * 2 * self.key_width * tokens)

    def least_seconds(self, workload: Workload, limits: Limits) -> float:
        """For one step that has all the prompts, and then one for each further token."""
        shared, prompt, output = workload.shared_tokens, workload.prompt_tokens, workload.output_tokens
        streams, (bandwidth, float_rate, integer_rate) = workload.streams, limits
        matmul_rate = integer_rate if self.weights.has_integer_products else float_rate

        def step(tokens: int, context: float) -> float:
            """Each stream has `tokens`, which on average see `context` tokens beyond the shared ones."""
            matmuls = 2 * streams * (tokens * self.num_layers * self.layer_weights + self.head_weights)
            attention = 4 * streams * tokens * self.num_layers * self.query_width * (shared + context)
            read = self.weight_bytes + self.cache_bytes(shared + streams * context)
            return max(read / bandwidth, matmuls / matmul_rate + attention / float_rate)

        return step(prompt, prompt / 2) + (output - 1) * step(1, prompt + output / 2)


def has_recurrent_layers(config: Mapping[str, Any]) -> bool:
    """Whether config.json lists layers that `ModelCost` would mistake for attention."""
    return not {"linear_attention", "conv", "mamba"}.isdisjoint(config.get("layer_types") or ())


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
