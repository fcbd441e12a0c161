"""Loads other weights for a model whose programs are already compiled.

They are taken only if a fresh start on their folder would compute the same. Each refusal says why not.
"""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from tercet_common.errors import StartupError
from tercet_kernels.quantizing import Scheme
from tercet_platform import Platform
from tercet_runtime.checkpoint import Checkpoint, as_pooling, read_checkpoint
from tercet_runtime.compilation_cache.entry import CacheEntry
from tercet_runtime.compilation_cache.models import load_model
from tercet_runtime.config_comparison import config_differences
from tercet_runtime.config_file import read_config
from tercet_runtime.model import Model
from tercet_runtime.multimodal import vision_obstacle
from tercet_runtime.quantization.cache_scales import is_cache_scale
from tercet_runtime.weight_load_plan import WeightLoadPlan

_MAX_ITEMS_SHOWN = 5


class WeightReloader:
    def __init__(
        self,
        model: Model,
        folder: Path,
        plan: WeightLoadPlan | None,
        cache: CacheEntry,
        platform: Platform,
        *,
        load_format: str,
        **options: Any,
    ) -> None:
        """Takes what `load_model` was given, with the model and any plan that came of it."""
        self._model = model
        self._cache = cache
        self._platform = platform
        self._options = options
        self._config = read_config(folder)
        self._first = self._read_checkpoint(folder, with_weights=load_format != "dummy")
        self._plan, self._planned = plan, self._first  # The checkpoint that the plan was made for.

    def load(self, folder: Path) -> Model:
        """Return the model with the weights in `folder`, which are placed beside those that it has."""
        checkpoint = self._read_checkpoint(folder, with_weights=True)
        self._check_shapes(checkpoint)
        self._check_config(checkpoint)
        self._check_dtype(checkpoint)
        if self._plan and checkpoint.tensors.keys() <= self._planned.tensors.keys():
            self._check_complete(checkpoint, self._plan)
            placed = self._plan.load(checkpoint.tensors, self._platform, Scheme.quantize)
            model = dataclasses.replace(
                self._model, **placed._asdict(), weights_fingerprint=checkpoint.fingerprint()
            )
            self._check_arrays(model)
            return model
        return self._load_as_at_start(checkpoint)

    def _load_as_at_start(self, checkpoint: Checkpoint) -> Model:
        """Load tensors for which there is no plan yet. This may import vLLM."""
        plans: list[WeightLoadPlan] = []
        model, _ = load_model(
            self._cache,
            checkpoint.folder,
            self._platform,
            load_format="auto",
            on_load_plan=plans.append,
            **self._options,
        )
        self._check_arrays(model)
        if plans:
            self._plan, self._planned = plans[0], checkpoint
        return model

    def _read_checkpoint(self, folder: Path, *, with_weights: bool) -> Checkpoint:
        checkpoint = read_checkpoint(
            folder,
            with_weights=with_weights,
            language_model_only=self._options["language_model_only"],
            matrix_dtype=self._options["matrix_dtype"],
        )
        return as_pooling(checkpoint, self._options["pooling"], self._platform.setup.requested_dtype)

    def _check_shapes(self, checkpoint: Checkpoint) -> None:
        for name, stored in checkpoint.tensors.items():
            if (known := self._planned.tensors.get(name)) and known.shape != stored.shape:
                raise StartupError(f"Tensor {name!r} is {stored.shape}, but the model's is {known.shape}.")

    def _check_config(self, checkpoint: Checkpoint) -> None:
        first, folder = self._first, checkpoint.folder
        # RoBERTa counts positions from the padding token's id, and some towers' tokens are replaced by it.
        reads_padding = first.with_vision or first.pooling is not None
        if changes := config_differences(self._config, read_config(folder), reads_padding=reads_padding):
            raise StartupError(f"Its config.json describes another model: {_listed(changes, '; ')}.")
        if first.with_vision and not checkpoint.with_vision:
            reason = vision_obstacle(folder, checkpoint.architecture)
            raise StartupError(f"It would be loaded as a text model, since {reason}. Save the processor too.")

    def _check_dtype(self, checkpoint: Checkpoint) -> None:
        held, new = (self._platform.weight_dtype(each.dtype) for each in (self._first, checkpoint))
        if self._first.pooling:  # Its checkpoint chooses the activations' dtype too.
            held, new = self._first.dtype, checkpoint.dtype
        if held != new:
            raise StartupError(
                f"Its matrices are {new.name}, and the programs were compiled for {held.name}. Save them in "
                f"{held.name}, or start the workers with a --dtype, to which all weights are then converted."
            )

    def _check_complete(self, checkpoint: Checkpoint, plan: WeightLoadPlan) -> None:
        needed = {copy.tensor for parameter in plan.parameter_plans.values() for copy in parameter.copies}
        needed.update(filter(is_cache_scale, self._planned.tensors) if plan.cache_scales else ())
        if missing := sorted(needed - checkpoint.tensors.keys()):
            raise StartupError(f"It lacks the tensors {_listed(missing, ', ')}.")

    def _check_arrays(self, model: Model) -> None:
        """Check that the compiled programs take these weights."""
        old, new = _array_types(self._model), _array_types(model)
        if others := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
            raise StartupError(
                f"The programs were compiled for another form of {_listed(others, ', ')}, "
                "as when a weight is tied or quantized in only one of two checkpoints."
            )


def _array_types(model: Model) -> dict[str, object]:
    named = model.weights.matrices | model.weights.tensors
    return {
        name: (jax.tree.structure(weight), [(each.shape, each.dtype) for each in jax.tree.leaves(weight)])
        for name, weight in named.items()
    }


def _listed(items: Iterable[str], separator: str) -> str:
    items = list(items)
    more = len(items) - _MAX_ITEMS_SHOWN
    return separator.join(items[:_MAX_ITEMS_SHOWN]) + (f" and {more} more" if more > 0 else "")
