"""What vLLM's recurrent layers share in Tercet: their state, their convolution, and their tensor shards.

The layers themselves are in `delta_net.py`, `mamba2.py` and `short_conv.py`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torchax.interop import jax_view, torch_view
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tensor_model_parallel_world_size
from vllm.model_executor.model_loader.weight_utils import default_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from tercet_kernels.recurrent import Conv
from tercet_runtime.state.recurrent import ConvSpec, RecurrentSpec, ScanSpec, Section
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.tensor_parallel import ShardingError, shard_sections
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.weight_sharding import ShardSpec

# With this bias and an A_log of 0, a state of random weights keeps about 95% of itself at each token.
DUMMY_DT_BIAS = -3.0


class ConvWeights(torch.nn.Module):  # type: ignore[misc]
    """Stands in for the linear layer in which vLLM keeps a convolution, and loads it as kernels read it."""

    def __init__(self, spec: ConvSpec, *, has_bias: bool) -> None:
        super().__init__()
        self._sections, channels = spec.sections, spec.block_shape[1]
        self.weight = float_parameter(spec.kernel_size, channels, loader=self._load)
        self.bias = float_parameter(channels) if has_bias else None

    def arrays(self) -> Conv:
        return Conv(jax_view(self.weight), jax_view(self.bias))

    def _load(self, weight: torch.nn.Parameter, stored: torch.Tensor, section: int | None = None) -> None:
        """Load a tensor [channels, 1, K], with all channels or one section's. Only a whole model loads."""
        parts = weight.data.split([heads * head_dim for heads, head_dim in self._sections], dim=1)
        section = getattr(stored, "shard_id", section)
        default_weight_loader(weight if section is None else parts[section], stored.squeeze(1).T)


class RecurrentLayer(torch.nn.Module):  # type: ignore[misc]
    """Goes before one of vLLM's recurrent layers, and runs it on the platform's kernels."""

    state_specs: tuple[RecurrentSpec, ...]
    cache_index: int  # That of its first array.
    # For its own parameters and its children's, in place of what `tensor_parallel.py` would choose.
    shard_specs: dict[str, ShardSpec]

    def declare_state(
        self,
        conv_name: str,
        num_heads: int,
        kernel_size: int,
        sections: Sequence[Section],
        matrix_shape: tuple[int, int] | None = None,
    ) -> None:
        """Describe the layer's state, by the sizes of the whole layer, and take its convolution over."""
        self.shard_specs = {}
        self.num_shards = shards = get_tensor_model_parallel_world_size()
        self.architecture = get_current_vllm_config().model_config.architecture
        if uneven := [heads for heads, _ in sections if max(heads, shards) % min(heads, shards)]:
            raise self.uneven_heads(uneven[0])
        if num_heads % shards:
            raise self.uneven_heads(num_heads)
        conv = ConvSpec(num_heads, kernel_size, tuple(sections), shards)
        self.state_specs = (conv, ScanSpec(num_heads, matrix_shape, shards)) if matrix_shape else (conv,)
        setattr(self, conv_name, ConvWeights(conv, has_bias=getattr(self, conv_name).bias is not None))
        self.shard(f"{conv_name}.weight", sections, axis=1)
        self.shard(f"{conv_name}.bias", sections)

    def shard(self, name: str, sections: Sequence[Section], axis: int = 0) -> None:
        """Give each tensor shard its heads of each section of a parameter, or a copy of the one it needs."""
        if (shards := self.num_shards) > 1:
            parts = ((max(1, heads // shards) * size, max(1, shards // heads)) for heads, size in sections)
            self.shard_specs[name] = shard_sections(axis, shards, *parts)

    def add_by_head(self, name: str, section: Section, dummy_value: float = 0.0, **options: Any) -> None:
        """Replace one of the layer's vectors, such as its decay rates, by one that is always float32."""
        size = section.num_heads * section.head_dim // self.num_shards
        setattr(self, name, float_parameter(size, dummy_value=dummy_value, **options))
        self.shard(name, [section])

    def uneven_heads(self, count: int) -> ShardingError:
        return ShardingError(self.architecture, f"it must divide the {count} heads of its recurrent layers")

    def require_silu(self, activation: str) -> None:
        """Refuse a convolution with another activation than the one that kernels apply."""
        feature = f"recurrent layers with the activation {activation}"
        refuse_features(self.architecture, {feature: activation not in ("silu", "swish")})

    def advance(self, kernel: Callable[..., Any], *inputs: Any, **options: Any) -> jax.Array:
        """Call a kernel with the layer's state and layout after `inputs`, and keep the new state."""
        trace, first = current_trace.get(), self.cache_index
        own = slice(first, first + len(self.state_specs))
        has_one = len(self.state_specs) == 1
        state = trace.cache[first] if has_one else tuple(trace.cache[own])
        out: jax.Array
        out, state = kernel(*inputs, state, trace.layouts[first], **options)
        trace.cache[own] = [state] if has_one else state
        trace.attended.update(range(own.start, own.stop))
        return out


def float_parameter(
    *shape: int, dummy_value: float = 0.0, loader: Callable[..., None] = default_weight_loader
) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(torch.empty(shape, dtype=torch.float32), requires_grad=False)
    set_weight_attrs(parameter, {"weight_loader": loader, "dummy_weight_value": dummy_value})
    return parameter


def project(layer: torch.nn.Module, x: torch.Tensor | jax.Array) -> jax.Array:
    """Call one of vLLM's linear layers."""
    result: jax.Array = jax_view(layer(torch_view(x))[0])
    return result


def find_shard_specs(module: torch.nn.Module) -> dict[str, ShardSpec]:
    """Return the specs that recurrent layers declare. Even a single shard may have one, to reorder rows."""
    specs: dict[str, ShardSpec] = {}
    for name, layer in module.named_modules():
        if isinstance(layer, RecurrentLayer):
            specs |= {f"{name}.{parameter}": spec for parameter, spec in layer.shard_specs.items()}
        # Falcon-H1 keeps a factor for each output of its mixer's projection.
        elif hasattr(layer, "mup_vector") and (spec := layer.mamba.shard_specs.get("in_proj.weight")):
            specs[f"{name}.mup_vector"] = spec._replace(axis=1)
    return specs
