"""Fills a built model's parameters."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from tercet_common.errors import StartupError
from tercet_runtime.checkpoint_tensors import Tensors, read_tensor
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.errors import describe

type NamedTensor = tuple[str, torch.Tensor]
type NamedTensors = Iterable[NamedTensor]

_DUMMY_RANGE = 0.05
_MAX_NAMES_SHOWN = 5


def fill_randomly(module: torch.nn.Module, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        # vLLM marks a norm's scale with the value that makes it neutral.
        center = getattr(parameter, "dummy_weight_value", 0.0)
        parameter.data.uniform_(center - _DUMMY_RANGE, center + _DUMMY_RANGE, generator=generator)


def fill_from_tensors(
    module: torch.nn.Module, config: VllmConfig, batches: Iterable[NamedTensors], stored: Tensors
) -> None:
    """Run vLLM's loader on each batch, and check that it fills every parameter exactly."""
    audit = _LoadAudit(module, stored)
    with set_current_vllm_config(config):
        try:
            for tensors in batches:
                module.load_weights(audit.watch(tensors))
        except StartupError:
            raise
        except KeyError as error:
            raise StartupError(f"vLLM's class has no place for {audit.current_tensor}.") from error
        except Exception as error:  # vLLM reports a bad tensor by whichever check it trips.
            raise StartupError(f"Cannot load {audit.current_tensor}: {describe(error)}") from error
        if missing := audit.unfilled():
            more = len(missing) - _MAX_NAMES_SHOWN
            raise StartupError(
                f"The checkpoint is missing tensors for {', '.join(missing[:_MAX_NAMES_SHOWN])}"
                + (f" and {more} more." if more > 0 else ".")
            )
        if dropped := audit.dropped_biases():
            raise StartupError(f"vLLM's class would leave out the checkpoint's tensor {dropped[0]!r}.")
        process_weights_after_loading(module, config.model_config, torch.device("cpu"))


class _LoadAudit:
    """Counts the values that each parameter is given.

    vLLM's own check lets a linear layer go unfilled, and it truncates a tensor that is too large.
    """

    def __init__(self, module: torch.nn.Module, stored: Tensors) -> None:
        self._stored = stored
        self.current_tensor = "the checkpoint"
        self._current_size = 0
        self._is_loading = False  # Within a `weight_loader`.
        self._values_due: dict[str, int] = {}
        self._module = module
        self._current_name = ""
        self._used: set[str] = set()
        self._biases: list[str] = []
        for name, parameter in module.named_parameters():
            layer = module.get_submodule(name.rpartition(".")[0])
            is_padded = isinstance(layer, VocabParallelEmbedding)
            self._values_due[name] = (parameter[: layer.org_vocab_size] if is_padded else parameter).numel()
            self._count_loads(name, parameter)

    def watch(self, tensors: NamedTensors) -> NamedTensors:
        for name, tensor in tensors:
            file = self._stored[name].path.name
            self.current_tensor = f"tensor {name!r} of shape {list(tensor.shape)} in {file}"
            self._current_name, self._current_size = name, tensor.numel()
            if name.endswith("bias") and tensor.ndim == 1:  # Old checkpoints have 4-D mask "biases".
                self._biases.append(name)
            yield name, tensor

    def unfilled(self) -> list[str]:
        return [name for name, due in self._values_due.items() if due]

    def dropped_biases(self) -> list[str]:
        """List the biases of loaded layers that vLLM skipped, having no place for them.

        One of zeros changes nothing, and AutoGPTQ gives every layer one.
        """
        loaded_layers = {name.rpartition(".")[0] for name in self._used}
        added = dict(self._module.named_parameters()).keys() - self._values_due.keys()
        dropped = (
            name
            for name in self._biases
            if name not in self._used and name not in added and name.rpartition(".")[0] in loaded_layers
        )
        # Read through a copy, so that the fingerprint covers only what a warm start reads too.
        return [name for name in dropped if read_tensor(copy.copy(self._stored[name])).any()]

    def _count_loads(self, name: str, parameter: torch.nn.Parameter) -> None:
        load = getattr(parameter, "weight_loader", default_weight_loader)
        sources: list[str] = []  # A fused layer has several, and any of them may be the wrong one.

        def mismatch() -> StartupError:
            shape = list(parameter.shape)
            shown = " and ".join(sources[-_MAX_NAMES_SHOWN:])
            return StartupError(f"By config.json, {name} is {shape}. It cannot hold {shown}.")

        def count(size: int) -> None:
            sources.append(self.current_tensor)
            self._used.add(self._current_name)
            self._values_due[name] -= size
            if self._values_due[name] < 0:
                raise mismatch()

        def counted_load(
            param: torch.nn.Parameter, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any
        ) -> Any:
            count(loaded_weight.numel())
            self._is_loading = True
            try:
                return load(param, loaded_weight, *args, **kwargs)
            except (AssertionError, IndexError, RuntimeError) as error:
                raise mismatch() from error
            finally:
                self._is_loading = False

        def counted_copy(tensor: torch.Tensor) -> torch.Tensor:
            """Count a direct copy, by which some classes bypass `weight_loader`."""
            if self._is_loading:
                return torch.Tensor.copy_(parameter, tensor)
            count(self._current_size)
            if tensor.shape != parameter.shape:
                raise mismatch()
            return torch.Tensor.copy_(parameter, tensor)

        patches.intercept_loading(parameter, counted_load, counted_copy)
