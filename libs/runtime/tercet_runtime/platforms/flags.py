"""Checks the dtype, quantization and parallelism flags against what a platform's class declares."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tercet_common.errors import StartupError
from tercet_common.parallelism import ONE_DEVICE, Parallelism
from tercet_common.quantization_rules import UNQUANTIZED, Rule, Rules, scheme_named
from tercet_platform import Platform, Setup

FP8_CACHES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}  # From the flag's names to JAX's.
ANY_SIZE = range(1, 1 << 16)

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def check_flags(
    declared: type[Platform],
    title: str,
    *,
    dtype: str = "auto",
    auto_dtype: str = "auto",
    kv_cache_dtype: str = "auto",
    quantization: str | None = None,
    quantization_rules: Sequence[str] = (),
    parallelism: Parallelism = ONE_DEVICE,
) -> Callable[..., Setup]:
    """Refuse what the class does not declare, and return a function that makes the setup for a `device`.

    `auto_dtype` stands for a `dtype` of auto, if the class declares it.
    """
    dtype = auto_dtype if dtype == "auto" and auto_dtype in declared.dtypes else dtype

    def require(flag: str, value: object, supported: Sequence[object], *also: str) -> None:
        if value not in supported:
            choices = ", ".join(map(str, [*also, *supported]))
            raise StartupError(f"{flag} {value!r} is not supported on the {title}. Use one of: {choices}.")

    def choose_dtype(flag: str, value: str, supported: Sequence[str]) -> np.dtype[Any]:
        first_fp8 = next((each for each in supported if each in FP8_CACHES), value)
        name = {"auto": supported[0], "fp8": first_fp8, **_DTYPE_ALIASES}.get(value, value)
        if name not in supported:
            require(flag, value, supported, "auto")
        return jnp.dtype(FP8_CACHES.get(name, name))

    chosen = choose_dtype("--dtype", dtype, declared.dtypes)
    for_cache = choose_dtype("--kv-cache-dtype", kv_cache_dtype, declared.kv_cache_dtypes or (chosen.name,))
    if _is_quantized_by_tercet(declared, quantization):
        rules = _parse_rules(quantization, quantization_rules)
        quantization, quantization_rules = quantization and rules.default, [str(each) for each in rules.rules]
    elif quantization_rules:
        scheme = f" with --quantization {quantization}" if declared.takes_quantized_weights else ""
        raise StartupError(f"--quantization-rules is not supported on the {title}{scheme}.")
    else:
        require("--quantization", quantization, (None, *declared.quantizations))
    require("--tensor-parallel-size", parallelism.shards, declared.tensor_parallel_sizes)
    require("--pipeline-parallel-size", parallelism.stages, declared.pipeline_parallel_sizes)
    require("--data-parallel-size", parallelism.dp_ranks, declared.data_parallel_sizes)
    return functools.partial(
        Setup,
        dtype=chosen,
        kv_cache_dtype=for_cache,
        quantization=quantization,
        quantization_rules=tuple(quantization_rules),
        requested_dtype=dtype,
        requested_kv_cache_dtype=kv_cache_dtype,
    )


def quantization_rules_of(platform: Platform) -> Rules:
    """Return the rules by which Tercet quantizes weights before the platform packs them."""
    setup = platform.setup
    if not _is_quantized_by_tercet(type(platform), setup.quantization):
        return Rules()
    return _parse_rules(setup.quantization, setup.quantization_rules)


def _is_quantized_by_tercet(declared: type[Platform], quantization: str | None) -> bool:
    return declared.takes_quantized_weights and quantization not in declared.quantizations


def _parse_rules(quantization: str | None, rules: Sequence[str]) -> Rules:
    flag = "--quantization"
    try:
        default = scheme_named(quantization) if quantization else UNQUANTIZED
        flag += "-rules"
        return Rules(default, tuple(map(Rule.parse, rules)))
    except ValueError as error:
        raise StartupError(f"{flag} {error}.") from error
