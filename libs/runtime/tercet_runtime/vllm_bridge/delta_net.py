"""The gated delta net and KDA, on the platform's kernels."""

import itertools
from typing import Any

import torch
from torchax.interop import jax_view, torch_view
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

from tercet_kernels.recurrent import Columns, Decay
from tercet_runtime.state.recurrent import Section
from tercet_runtime.vllm_bridge.errors import refuse_features
from tercet_runtime.vllm_bridge.recurrent import DUMMY_DT_BIAS, RecurrentLayer, project
from tercet_runtime.vllm_bridge.trace_context import current_trace
from tercet_runtime.weight_sharding import ShardSpec


class _DeltaRuleLayer(RecurrentLayer):
    def declare_rule(self, keys: Section, values: Section, kernel_size: int, decays_by_head: int) -> None:
        del self.tp_rank  # It is shard 0's.
        heads, matrix_shape = values.num_heads, (keys.head_dim, values.head_dim)
        self.declare_state("conv1d", heads, kernel_size, [keys, keys, values], matrix_shape)
        if keys.num_heads % self.num_shards:  # vLLM's projections hold no copies of a head.
            raise self.uneven_heads(keys.num_heads)
        self.require_silu(self.activation)
        self.add_by_head("A_log", Section(heads, 1), loader=self.A_log.weight_loader)
        self.add_by_head("dt_bias", Section(heads, decays_by_head), DUMMY_DT_BIAS)

    def run_rule(
        self,
        qkv: Columns,
        a: Columns,
        b: Columns,
        gate: Columns,
        norm: torch.nn.Module,
        beta_scale: float = 1.0,
    ) -> torch.Tensor:
        """Return the rule's output, normalized in each head and then gated."""
        trace, decay = current_trace.get(), Decay(jax_view(self.A_log), jax_view(self.dt_bias))
        kernel, weight = trace.platform.gated_delta_rule, jax_view(norm.weight)
        mixed = self.advance(kernel, qkv, a, b, self.conv1d.arrays(), decay, beta_scale=beta_scale)
        options = {"group_size": len(weight), "norm_before_gate": True, "activation": norm.activation}
        inputs = mixed, gate, weight, self.layer_norm_epsilon, trace.num_rows
        return torch_view(trace.platform.gated_rms_norm(*inputs, **options))


class TercetGatedDeltaNet(_DeltaRuleLayer, QwenGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        keys, values = Section(self.num_k_heads, self.head_k_dim), Section(self.num_v_heads, self.head_v_dim)
        self.declare_rule(keys, values, self.conv_kernel_size, decays_by_head=1)
        if self.gqa_interleaved_layout:
            each = self.num_v_heads // self.num_k_heads
            widths = [self.head_k_dim] * 2 + [each * self.head_v_dim] * 2
            self.shard_specs["in_proj_qkvz.weight"] = self._deinterleaved(widths)
            self.shard_specs["in_proj_ba.weight"] = self._deinterleaved([each, each])

    def _deinterleaved(self, widths: list[int]) -> ShardSpec:
        """Qwen3-Next stores a run of each width for each key head in turn. Put like runs together instead."""
        heads = [range(head * sum(widths), (head + 1) * sum(widths)) for head in range(self.num_k_heads)]
        runs = list(itertools.pairwise([0, *itertools.accumulate(widths)]))
        by_shard = itertools.batched(heads, len(heads) // self.num_shards)
        return ShardSpec(0, tuple(tuple(head[a:b] for a, b in runs for head in own) for own in by_shard))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        qkvz = project(self.in_proj_qkvz, hidden_states)
        qkv, z = Columns.split(qkvz, self.conv_dim // self.num_shards, self.value_dim // self.num_shards)
        b, a = Columns.split(
            project(self.in_proj_ba, hidden_states), *[self.num_v_heads // self.num_shards] * 2
        )
        return self.out_proj(self.run_rule(qkv, a, b, z, self.norm, self.beta_scale))[0]


class TercetOlmoDeltaNet(OlmoHybridGatedDeltaNetAttention):  # type: ignore[misc]
    """vLLM's hides its base class's `forward` in a custom op."""

    forward = TercetGatedDeltaNet.forward


class TercetKimiDeltaAttention(_DeltaRuleLayer, KimiGatedDeltaNetAttention):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        heads = Section(self.num_heads, self.head_dim)
        self.declare_rule(heads, heads, self.conv_size, decays_by_head=self.head_dim)
        variants = {"a bounded KDA gate": self.use_safe_gate, "a full-rank KDA gate": self.use_full_rank_gate}
        refuse_features(self.architecture, variants)
        # Its last rows are the first half of the decay's low-rank projection, which every shard needs.
        self.shard(
            "in_proj_qkvgfab.weight", [*[heads] * 3, Section(self.num_heads, 1), Section(1, self.head_dim)]
        )
        self.o_norm.weight.dummy_weight_value = 1.0

    def forward(self, hidden_states: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        widths = 3 * self.local_projection_size, self.local_num_heads, self.head_dim
        qkv, b, low_rank = Columns.split(project(self.in_proj_qkvgfab, hidden_states), *widths)
        a = project(self.f_b_proj, low_rank.values())
        gate = project(self.g_b_proj, project(self.g_a_proj, hidden_states))
        return self.o_proj(self.run_rule(qkv, Columns.whole(a), b, Columns.whole(gate), self.o_norm))[0]
