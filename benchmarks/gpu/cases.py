"""What is measured. This is plain data, so that the process that prints the table need not open the card."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

READ, COPY = "memory, read", "memory, copy"
MATMUL = "cuBLAS's matmul, bfloat16"
DECODE, PREFILL = "attention, decode", "attention, prefill"
TORCH_PREFILL = "torch's attention, prefill"
_TORCH_BACK_ENDS = ("flash_attention", "cudnn_attention", "efficient_attention", "math")
_FORMATS = ("int8", "int4", "fp8 blocks", "mxfp4", "nvfp4")

type Status = Literal["ok", "wrong", "failed", "not run", "no GPU"]


@dataclass(frozen=True)
class Case:
    name: str
    trial: str  # The function that sets it up, as MODULE.FUNCTION in this package.
    settings: Mapping[str, Any]
    tiles: Mapping[str, int] = field(default_factory=dict)  # In a sweep, what differs from the default tile.

    @property
    def label(self) -> str:
        return ", ".join([self.name, *(f"{key}={value}" for key, value in self.tiles.items())])

    @property
    def is_torch(self) -> bool:
        return self.trial.startswith("torch")


@dataclass(frozen=True)
class Result:
    status: Status
    note: str = ""
    device: str = ""
    error: float | None = None  # The largest relative error of a row.
    seconds: float | None = None
    num_bytes: int = 0  # The least that must be read and written.
    operations: int = 0


def all_cases(dry_run: bool, sweep: bool) -> list[Case]:
    """The cases that decide the two targets come first."""
    cases = [*_limits(dry_run), *_attention(dry_run), *_matmuls(dry_run), *_torch(dry_run)]
    return [each for case in cases for each in (case, *(_variants(case, dry_run) if sweep else ()))]


def _limits(tiny: bool) -> list[Case]:
    size = {"num_bytes": 1024 if tiny else 2**31}
    return [
        Case(READ, "limits.read", size),
        Case(COPY, "limits.copy", size),
        Case(MATMUL, "limits.multiply", {"size": 16 if tiny else 8192}),
    ]


def _llama_heads(tiny: bool) -> dict[str, int]:
    return {"heads": 4 if tiny else 32, "kv_heads": 1 if tiny else 8, "head_dim": 32 if tiny else 128}


def _steps(tiny: bool) -> tuple[int, int, int]:
    """Return the decoding streams, the length of each, and that of a prompt."""
    return (2, 300, 80) if tiny else (64, 4096, 8192)


def _attention(tiny: bool) -> list[Case]:
    streams, length, prompt = _steps(tiny)
    # Each sequence is its new tokens and its length with them.
    decode, prefill = {"sequences": [(1, length)] * streams}, {"sequences": [(prompt, prompt)]}
    mixed = {"sequences": [(1, length - 7 * each) for each in range(streams // 2)] + [(prompt // 4, length)]}
    llama = _llama_heads(tiny)
    # One of eight tensor shards of DeepSeek-V3.
    latent = {"heads": 16, "kv_heads": 1, "head_dim": 48 if tiny else 576, "latent_dim": 32 if tiny else 512}
    fp8 = {"cache_dtype": "float8_e4m3fn"}
    options = {"window": length // 4, "soft_cap": 30.0, "has_sinks": True}
    paged: dict[str, Mapping[str, Any]] = {
        DECODE: llama | decode,
        PREFILL: llama | prefill,
        "attention, mixed": llama | mixed,
        "attention, one long stream": llama | {"sequences": [(1, 8 * prompt)]},
        "attention, a chunk after a long prefix": llama
        | {"sequences": [(24, 2100) if tiny else (64, 8 * prompt)]},
        # Its cache has over 2^31 elements, which takes 64-bit offsets.
        "attention, decode, FP8 cache": llama | decode | fp8 | {"blocks_per_used": 5},
        "attention, prefill, FP8 cache": llama | prefill | fp8,
        "attention, mixed, with window, soft cap and sinks": llama | mixed | options,
        "MLA, decode": latent | decode,
        "MLA, mixed": latent | mixed,
    }
    bert = {"lengths": [40, 9] if tiny else [512, 384] * 16, "heads": 2 if tiny else 12, "head_dim": 64}
    cases = [Case(name, "attention.paged", settings) for name, settings in paged.items()]
    return [*cases, Case("encoder attention", "attention.encoder", bert)]


def _matmuls(tiny: bool) -> list[Case]:
    gate_up, output = ((128, 256), (64, 1024)) if tiny else ((28672, 4096), (4096, 4096))  # Llama-8B's.
    qwen = {"shape": (4, 128, 128) if tiny else (128, 1536, 2048), "top_k": 2 if tiny else 8}
    gpt_oss = {"shape": (4, 72, 96) if tiny else (32, 5760, 2880), "top_k": 2 if tiny else 4}
    few, many = 16, 40 if tiny else 2048
    dense = [("gate_up_proj", gate_up, each, few) for each in ("bfloat16", *_FORMATS)]
    dense += [("o_proj", output, each, few) for each in ("bfloat16", "int4")]
    dense += [("gate_up_proj", gate_up, each, many) for each in ("bfloat16", "int4", "fp8 blocks")]
    experts = [("Qwen3-30B", qwen, each, tokens) for each in ("bfloat16", "w4a16") for tokens in (few, many)]
    experts += [("gpt-oss-20b", gpt_oss, "mxfp4", tokens) for tokens in (few, many)]
    return [
        Case(f"{layer}, {kind}, {rows} tokens", "matmuls.dense", {"shape": shape, "kind": kind, "rows": rows})
        for layer, shape, kind, rows in dense
    ] + [
        Case(
            f"experts of {model}, {kind}, {count} tokens",
            "matmuls.experts",
            {**sizes, "kind": kind, "tokens": count},
        )
        for model, sizes, kind, count in experts
    ]


def _torch(tiny: bool) -> list[Case]:
    streams, length, prompt = _steps(tiny)
    steps = {
        TORCH_PREFILL: {"streams": 1, "length": prompt, "is_prefill": True},
        "torch's attention, decode": {"streams": streams, "length": length, "is_prefill": False},
    }
    return [
        Case(f"{name}, {each}", "torch_attention.attend", {**step, **_llama_heads(tiny), "back_end": each})
        for name, step in steps.items()
        for each in _TORCH_BACK_ENDS
    ]


def _variants(case: Case, tiny: bool) -> list[Case]:
    """The other tiles that a sweep tries. A dry run takes only the first."""
    choices: dict[str, tuple[int, ...]]
    if case.name == DECODE:
        choices = {"keys": (32, 64, 128), "num_warps": (2, 4), "buffers": (2, 3)}
    elif case.name == PREFILL:
        choices = {"rows": (64, 128), "keys": (64, 128), "num_warps": (4, 8), "buffers": (2, 3)}
    elif case.name.startswith("o_proj, int4"):
        choices = {"columns": (64, 128), "splits": (2, 4, 8), "num_stages": (3, 5)}
    elif case.name.startswith("gate_up_proj, int4") and case.settings["rows"] > 16:
        choices = {"rows": (64, 128, 256), "num_warps": (4, 8), "num_stages": (2, 3)}
    elif case.name.startswith("experts of Qwen3-30B, bfloat16"):
        choices = {"rows": (64, 128), "num_stages": (2, 3, 4)}
    else:
        return []
    grid = [dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())]
    return [replace(case, tiles=tiles) for tiles in grid[: 1 if tiny else None]]
