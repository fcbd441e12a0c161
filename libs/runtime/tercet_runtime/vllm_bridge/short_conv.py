"""LFM2's short convolution, on the platform's kernel."""

import math
from typing import Any

import torch
from torchax.interop import torch_view
from vllm.model_executor.layers.mamba.short_conv import ShortConv

from tercet_kernels.recurrent import Columns
from tercet_runtime.state.recurrent import Section
from tercet_runtime.vllm_bridge.fusion import copy_with_origin
from tercet_runtime.vllm_bridge.recurrent import RecurrentLayer, project
from tercet_runtime.vllm_bridge.trace_context import current_trace


class TercetShortConv(RecurrentLayer, ShortConv):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Its channels have no heads. Any number of shards that the model allows divides this many.
        heads = math.gcd(self.conv_dim, self.config.num_attention_heads)
        self.declare_state("conv", heads, self.L_cache, [Section(heads, self.conv_dim // heads)])

    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        *gates, x = Columns.split(
            project(self.in_proj, hidden_states), *[self.conv_dim // self.num_shards] * 3
        )
        kernel = current_trace.get().platform.causal_conv
        mixed = self.advance(kernel, x, self.conv.arrays(), gates=tuple(gates))
        copy_with_origin(output, self.out_proj(torch_view(mixed))[0])
