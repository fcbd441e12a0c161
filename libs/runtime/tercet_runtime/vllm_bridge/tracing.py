"""Runs a module's methods on JAX values, through torchax."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import torchax
import vllm.ir
from torchax.interop import jax_view, torch_view
from vllm.forward_context import create_forward_context, override_forward_context

from tercet_common.errors import StartupError
from tercet_kernels.layout import TokenLayout
from tercet_platform import Platform
from tercet_runtime.lora import LoraBatch
from tercet_runtime.model import KVCache, ModuleWeights
from tercet_runtime.state import LayerSpec, cache_groups
from tercet_runtime.vision.tower import Features
from tercet_runtime.vllm_bridge import fusion, patches
from tercet_runtime.vllm_bridge.collectives import tensor_parallel_group
from tercet_runtime.vllm_bridge.errors import describe
from tercet_runtime.vllm_bridge.features import forward_with_features
from tercet_runtime.vllm_bridge.fma_barrier import round_products
from tercet_runtime.vllm_bridge.model_builder import BuiltModel
from tercet_runtime.vllm_bridge.narrow_rows import widen_narrow_rows
from tercet_runtime.vllm_bridge.rotary import tag_transformers_rotation
from tercet_runtime.vllm_bridge.row_means import order_means
from tercet_runtime.vllm_bridge.trace_context import TraceContext, current_trace
from tercet_runtime.vllm_bridge.vision.families import family_of
from tercet_runtime.vllm_bridge.vision.layers import TowerOperators

# A trace swaps tracers into the module and switches torchax's one environment on.
_trace_lock = threading.Lock()


class TracedModule:
    """Offers a module's methods as JAX functions that take the weights as arguments."""

    def __init__(
        self, built: BuiltModel, platform: Platform, attention_layers: tuple[LayerSpec, ...]
    ) -> None:
        self._built = built
        self._platform = platform
        self.attention_layers = attention_layers
        fusion.override_operators(torchax.default_env())
        round_products(torchax.default_env())
        order_means(torchax.default_env())
        widen_narrow_rows(torchax.default_env())

    def forward(
        self,
        weights: ModuleWeights,
        cache: KVCache,
        layout: TokenLayout,
        *args: jax.Array,
        adapters: LoraBatch | None = None,
        features: Features | None = None,
    ) -> tuple[Any, KVCache]:
        """Trace the module's `forward(*args)`, and return its result and the updated KV cache."""
        by_state = {
            state: layout.of_group(group)._replace(is_wanted=None, rotary_positions=None)
            for group, state in enumerate(cache_groups(self.attention_layers))
        }
        layouts = [by_state[layer.state] for layer in self.attention_layers]
        trace = TraceContext(
            self._platform,
            weights.matrices,
            len(layout.positions),
            layout.num_tokens,
            layouts,
            list(cache),
            adapters,
            layout.is_wanted,
            key_ends=features.key_ends if features else None,
        )
        forward = self._built.module.forward
        if features:
            forward = functools.partial(
                forward_with_features, self._built.module, self._built.config.model_config
            )
            args += features.values, features.is_feature
        return self._trace(forward, weights.tensors, trace, *args), trace.cache

    def encode(self, weights: ModuleWeights, view: dict[str, jax.Array]) -> jax.Array:
        """Trace the vision tower on one view, and return its features."""
        family, pixels = family_of(self._built.config.model_config), view["pixels"]

        def run(*inputs: torch.Tensor) -> torch.Tensor:
            with TowerOperators():
                features = family.encode(self._built.module, **dict(zip(view, inputs, strict=True)))
            return features.reshape(-1, features.shape[-1])

        # A grid has a row of pixels for each patch. A square has no padding.
        trace = TraceContext(
            self._platform, weights.matrices, len(pixels) * (pixels.ndim == 2), view["segments"][1]
        )
        features: jax.Array = self._trace(run, weights.tensors, trace, *view.values())
        return features

    def map_rows(
        self, method: str, weights: ModuleWeights, rows: jax.Array, num_rows: jax.Array
    ) -> jax.Array:
        """Trace a method that treats each row on its own, such as `compute_logits`."""
        trace = TraceContext(self._platform, weights.matrices, len(rows), num_rows)
        result: jax.Array = self._trace(getattr(self._built.module, method), weights.tensors, trace, rows)
        return result

    def _trace(
        self,
        function: Callable[..., Any],
        tensors: dict[str, jax.Array],
        trace: TraceContext,
        *args: jax.Array,
    ) -> Any:
        built, token = self._built, current_trace.set(trace)
        precision = self._platform.matmul_precision or jax.config.jax_default_matmul_precision
        try:
            with (
                _trace_lock,
                torchax.default_env(),
                torch.no_grad(),
                jax.default_matmul_precision(precision),
                vllm.ir.enable_torch_wrap(False),  # Otherwise norms and rotation would be opaque custom ops.
                override_forward_context(create_forward_context(None, built.config)),
                tensor_parallel_group(built.num_shards),
                patches.wrap_transformers_rotation(built.module, tag_transformers_rotation),
                patches.mend_type_as(),
                _swap_tensors(built.module, tensors),
                warnings.catch_warnings(),
            ):
                # Models ask for int64 indices, and int32 serves as well.
                warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")
                inputs = [torch_view(jnp.asarray(array)) for array in args]
                return jax_view(function(*inputs))
        except Exception as error:  # Such as an operator that torchax lacks, or a branch on a value.
            raise StartupError(f"{built.architecture} cannot run on JAX: {describe(error)}") from error
        finally:
            current_trace.reset(token)


@contextmanager
def _swap_tensors(module: torch.nn.Module, arrays: dict[str, jax.Array]) -> Iterator[None]:
    """Swap a module's parameters and buffers for JAX arrays, and back.

    `torch.func.functional_call` fails to restore a layer that two parents share, as a router often is.
    """
    names = {each: name for name, each in (*module.named_parameters(), *module.named_buffers())}
    with ExitStack() as stack:
        for layer in module.modules():
            for held in filter(None, (layer._parameters, layer._buffers)):
                own = {key: torch_view(arrays[names[each]]) for key, each in held.items() if each is not None}
                stack.enter_context(mock.patch.dict(held, own))
        yield
