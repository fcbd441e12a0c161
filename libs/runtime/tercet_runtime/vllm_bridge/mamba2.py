"""Mamba 2's mixer, on the platform's kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from torchax.interop import jax_view, torch_view
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

from tercet_kernels.recurrent import Columns, Decay
from tercet_runtime.state.recurrent import Section
from tercet_runtime.vllm_bridge.collectives import gather_columns, own_columns
from tercet_runtime.vllm_bridge.recurrent import DUMMY_DT_BIAS, RecurrentLayer, project
from tercet_runtime.vllm_bridge.trace_context import current_trace


class TercetMambaMixer2(RecurrentLayer, MambaMixer2):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.conv_weights, self.norm.tp_rank  # A view of the convolution, and shard 0's number.
        heads, state_size = self.num_heads, self.ssm_state_size
        # The layer's own count of groups includes the copies that shards hold.
        x, group, step = (
            Section(heads, self.head_dim),
            Section(self.norm.n_groups, state_size),
            Section(heads, 1),
        )
        self.declare_state(
            "conv1d", heads, self.conv_kernel_size, [x, group, group], (state_size, self.head_dim)
        )
        self.require_silu(self.activation)
        self.add_by_head("A", step)  # It stays A_log, so that loading it is a plain copy.
        self.add_by_head("D", step, 1.0)
        self.add_by_head("dt_bias", step, DUMMY_DT_BIAS)
        for name in ("in_proj.weight", "in_proj.bias"):
            self.shard(name, [x, x, group, group, step])
        self.shard("norm.weight", [x])
        if self.use_rms_norm:
            self.norm.weight.dummy_weight_value = 1.0
        # vLLM passes over these settings, which transformers honours.
        settings = get_current_vllm_config().model_config.hf_text_config
        self._norms_first = bool(getattr(settings, "mamba_norm_before_gate", False))
        least = settings.time_step_min if settings.model_type == "zamba2" else 0.0
        self._dt_limit = tuple(map(float, getattr(settings, "time_step_limit", None) or (least, "inf")))

    def forward(self, hidden_states: torch.Tensor, mup_vector: torch.Tensor | None = None) -> torch.Tensor:
        projected = project(self.in_proj, hidden_states)
        if mup_vector is not None:
            projected = (projected * jax_view(mup_vector)).astype(projected.dtype)
        gate, *inputs = Columns.split(
            projected, self.tped_intermediate_size, self.tped_conv_size, self.tped_dt_size
        )
        weights = self.conv1d.arrays(), Decay(jax_view(self.A), jax_view(self.dt_bias)), jax_view(self.D)
        kernel = current_trace.get().platform.mamba2_scan
        mixed = self.advance(kernel, *inputs, *weights, dt_limit=self._dt_limit)
        return self.out_proj(torch_view(self._gate(mixed, gate)))[0]

    def _gate(self, x: jax.Array, gate: Columns) -> jax.Array:
        trace, norm = current_trace.get(), self.norm
        if not self.use_rms_norm:
            return trace.platform.silu_and_mul(jnp.concatenate([gate.values(), x], axis=1), trace.num_rows)
        kernel = functools.partial(
            trace.platform.gated_rms_norm, group_size=norm.group_size, norm_before_gate=self._norms_first
        )
        weight, eps = jax_view(norm.weight), norm.variance_epsilon
        if norm.group_size <= x.shape[1]:
            return kernel(x, gate, weight, eps, trace.num_rows)
        # The one group spans all shards, and each holds only its own part of the weight.
        x, gates = (jax_view(gather_columns(torch_view(each))) for each in (x, gate.values()))
        whole = kernel(x, Columns.whole(gates), jnp.ones(norm.group_size), eps, trace.num_rows)
        result: jax.Array = jax_view(own_columns(torch_view(whole))) * weight
        return result
