"""Reads a PEFT adapter's folder, and validates all of it before any worker sees it."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

from tercet_common.layer_names import unnested
from tercet_common.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tercet_common.protocol import MAX_LORA_RANK
from tercet_scheduler.core.lora_adapter import Adapter, Part
from tercet_scheduler.engine.interface import LoraLimits
from tercet_scheduler.errors import quoted
from tercet_scheduler.lora.errors import AdapterError
from tercet_scheduler.lora.folder import Folder
from tercet_scheduler.lora.peft_config import Config, read_config
from tercet_scheduler.lora.safetensors_file import Tensor, list_tensors

_MATRIX_NAME = re.compile(r"base_model\.model\.(?P<target>.{1,256})\.lora_(?P<side>[AB])\.weight")
_PICKLES = ("adapter_model.bin", "adapter_model.pt")
_MAX_MAGNITUDE = 65504  # The largest float16, the narrowest dtype that a LoRA slot can have.


class LayerShape(NamedTuple):
    """The sizes of an adapter's matrices for one layer."""

    target: str
    lora_rank: int
    num_inputs: int
    num_outputs: int


class LoadedAdapter(NamedTuple):
    adapter: Adapter
    shapes: list[LayerShape]
    num_bytes: int


def read_adapter(name: str, folder: Folder, limits: LoraLimits | None, max_bytes: int) -> LoadedAdapter:
    """Read an adapter, blocking. If `limits` is not known yet, call `check_fit` once it is."""
    folder.check()
    with folder.open(ADAPTER_CONFIG) as file:
        config = read_config(file)
    if not folder.has(ADAPTER_WEIGHTS) and any(map(folder.has, _PICKLES)):
        raise AdapterError(f"it has no {ADAPTER_WEIGHTS}, and a pickle is never loaded, as it can run code")
    with folder.open(ADAPTER_WEIGHTS) as file:
        tensors = list_tensors(file)
        pairs = _pair_up(tensors)
        shapes = [_layer_shape(target, a, b, config) for target, (a, b) in pairs.items()]
        if limits:
            check_fit(shapes, limits)
        if (num_bytes := sum(each.num_bytes for each in tensors.values())) > max_bytes:
            raise AdapterError(f"it has {num_bytes} bytes, and the scheduler has room for {max_bytes} more")
        parts = tuple(_read_part(file, target, a, b, config) for target, (a, b) in pairs.items())
    return LoadedAdapter(Adapter(name, _digest(parts), parts), shapes, num_bytes)


def check_fit(shapes: list[LayerShape], limits: LoraLimits) -> None:
    for target, _, *sizes in shapes:
        if (expected := limits.targets.get(target)) is None:
            raise AdapterError(
                f"it changes {quoted(target)}, which the model does not have or adapters cannot change; "
                f"they can change layers such as {next(iter(limits.targets))!r}"
            )
        if tuple(sizes) != expected:
            raise AdapterError(
                f"it is for another model: {target} has {expected[0]} inputs and {expected[1]} outputs here, "
                f"not {sizes[0]} and {sizes[1]}"
            )
    if (lora_rank := max(shape.lora_rank for shape in shapes)) > limits.max_rank:
        raise AdapterError(f"its rank is {lora_rank}, and the workers' --max-lora-rank is {limits.max_rank}")


def _pair_up(tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Group lora_A and lora_B by target layer, sorted by its name."""
    sides: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not (match := _MATRIX_NAME.fullmatch(name)):
            raise AdapterError(
                f"it has the tensor {quoted(name)}, and only linear layers' lora_A and lora_B are supported"
            )
        sides[match["target"]][match["side"]] = tensor
    if not sides:
        raise AdapterError("it has no tensors")
    if lone := [target for target, own in sides.items() if len(own) < 2]:
        raise AdapterError(f"it has only one of lora_A and lora_B for {quoted(lone[0])}")
    if len(set(map(unnested, sides))) < len(sides):
        raise AdapterError("it changes one layer under two names")
    return {target: (own["A"], own["B"]) for target, own in sorted(sides.items())}


def _layer_shape(target: str, a: Tensor, b: Tensor, config: Config) -> LayerShape:
    if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1] or a.dtype != b.dtype:
        raise AdapterError(
            f"lora_A and lora_B for {quoted(target)} do not go together: "
            f"they are {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)}"
        )
    if (lora_rank := a.shape[0]) not in config.lora_ranks:
        raise AdapterError(
            f"{quoted(target)} has rank {lora_rank}, which is neither its r nor in its rank_pattern"
        )
    if lora_rank > MAX_LORA_RANK:
        raise AdapterError(f"its rank is {lora_rank}, and --max-lora-rank can be {MAX_LORA_RANK} at most")
    return LayerShape(unnested(target), lora_rank, a.shape[1], b.shape[0])


def _read_part(file: BinaryIO, target: str, a: Tensor, b: Tensor, config: Config) -> Part:
    lora_rank = a.shape[0]
    part = Part(
        unnested(target), lora_rank, config.scale(target, lora_rank), a.dtype, a.read(file), b.read(file)
    )
    peaks = {
        "lora_A": a.peak(part.a),
        "the scale": abs(part.scale),
        "scaled lora_B": b.peak(part.b) * abs(part.scale),
    }
    for subject, peak in peaks.items():
        if not peak <= _MAX_MAGNITUDE:
            raise AdapterError(
                f"{subject} for {quoted(target)} reaches {peak:g}, "
                f"and must be finite and within ±{_MAX_MAGNITUDE}"
            )
    return part


def _digest(parts: Iterable[Part]) -> bytes:
    digest = hashlib.sha256()
    for *facts, a, b in parts:
        for piece in (repr((*facts, len(a), len(b))).encode(), a, b):
            digest.update(piece)
    return digest.digest()
