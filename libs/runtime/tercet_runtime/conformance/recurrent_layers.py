"""One layer of each recurrent kind, with random weights: how to call its kernel, and its exact output."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tercet_kernels.layout import TokenLayout
from tercet_kernels.recurrent import Columns, Conv, Decay
from tercet_runtime.conformance import recurrent_reference as exact
from tercet_runtime.conformance.tolerances import Array

_MARGIN = 3  # A kernel's inputs begin after so many columns of the projection, which it must not read.


@dataclass(frozen=True, kw_only=True)
class Layer(ABC):
    kernel_size: int = 4
    has_bias: bool = False

    @property
    @abstractmethod
    def widths(self) -> tuple[int, ...]:
        """Those of the kernel's inputs, which lie side by side. The first is the convolution's."""

    @abstractmethod
    def _call(self, kernels: Any, inputs: list[Columns], states: Any, layout: TokenLayout) -> Any: ...

    @abstractmethod
    def _exact(self, *inputs: Array) -> Array: ...

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return ((self.kernel_size - 1, self.widths[0]),)

    @functools.cached_property
    def conv(self) -> Conv:
        weight: Any = _uniform(-1, 1, self.kernel_size + 1, self.widths[0])
        return Conv(weight[1:], weight[0] if self.has_bias else None)

    def random_rows(self, rng: np.random.Generator, count: int, dtype: Any) -> Array:
        rows = rng.standard_normal((count, _MARGIN + sum(self.widths))).astype(dtype)
        rows[:, :_MARGIN] = np.nan
        return rows

    def call(self, kernels: Any, rows: jax.Array, states: Any, layout: TokenLayout) -> Any:
        """Return the output and the new states. `kernels` is a platform, or a module with such functions."""
        return self._call(kernels, Columns.split(rows, _MARGIN, *self.widths)[1:], states, layout)

    def exact_output(self, rows: Array) -> Array:
        inputs = np.split(rows[:, _MARGIN:].astype(np.float64), np.cumsum(self.widths)[:-1], axis=1)
        return self._exact(*inputs).reshape(len(rows), -1)

    def _convolved(self, x: Array) -> Array:
        weight, bias = jax.tree.map(np.float64, self.conv)
        return exact.causal_conv(x, weight, bias)


@dataclass(frozen=True)
class ShortConv(Layer):
    channels: int
    is_gated: bool = True

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.channels,) * 3

    def _call(self, kernels: Any, inputs: list[Columns], states: Any, layout: TokenLayout) -> Any:
        gates = tuple(inputs[1:]) if self.is_gated else None
        out, state = kernels.causal_conv(inputs[0], self.conv, states[0], layout, gates=gates)
        return out, (state,)

    def _exact(self, *inputs: Array) -> Array:
        x, before, after = inputs
        return self._convolved(x * before) * after if self.is_gated else self._convolved(x)


@dataclass(frozen=True)
class _ScanLayer(Layer):
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        return *super().state_shapes, (self.num_heads, self.key_dim, self.value_dim)

    @functools.cached_property
    def decay(self) -> Decay:
        """The heads keep a token for about one to a hundred later ones."""
        a_log: Any = np.linspace(-4, 0.5, self.num_heads, dtype=np.float32)
        dt_bias: Any = _uniform(-2, 1, self.widths[1])
        return Decay(a_log, dt_bias)

    @property
    def _channels(self) -> int:
        return 2 * self.num_key_heads * self.key_dim + self.num_heads * self.value_dim

    def _keys_by_head(self, both: Array) -> Array:
        """Turn two sets of keys [T, 2 * Hk * K] into [2, T, H, K]."""
        by_group = both.reshape(len(both), 2, self.num_key_heads, self.key_dim).swapaxes(0, 1)
        return by_group.repeat(self.num_heads // self.num_key_heads, axis=2)

    def _time_steps(self, projection: Array) -> Array:
        return np.logaddexp(0, projection + np.asarray(self.decay.dt_bias))

    @property
    def _rates(self) -> Array:
        return -np.exp(np.asarray(self.decay.a_log, np.float64))


@dataclass(frozen=True)
class DeltaNet(_ScanLayer):
    decays_by_channel: bool = False  # As in KDA.
    beta_scale: float = 1.0

    @property
    def widths(self) -> tuple[int, ...]:
        return (
            self._channels,
            self.num_heads * (self.key_dim if self.decays_by_channel else 1),
            self.num_heads,
        )

    def _call(self, kernels: Any, inputs: list[Columns], states: Any, layout: TokenLayout) -> Any:
        weights = self.conv, self.decay
        return kernels.gated_delta_rule(*inputs, *weights, states, layout, beta_scale=self.beta_scale)

    def _exact(self, *inputs: Array) -> Array:
        qkv, a, b = inputs
        by_head = len(qkv), self.num_heads, -1
        both, v = np.split(exact.silu(self._convolved(qkv)), [-self.num_heads * self.value_dim], axis=1)
        q, k = self._keys_by_head(both)
        decays = np.exp(self._rates[:, None] * self._time_steps(a).reshape(by_head))
        return exact.delta_rule(q, k, v.reshape(by_head), decays, self.beta_scale * exact.sigmoid(b))


@dataclass(frozen=True)
class Mamba2(_ScanLayer):
    dt_limit: tuple[float, float] = (0.1, 1.5)

    @property
    def widths(self) -> tuple[int, ...]:
        return self._channels, self.num_heads

    def _call(self, kernels: Any, inputs: list[Columns], states: Any, layout: TokenLayout) -> Any:
        weights = self.conv, self.decay, _uniform(1, 3, self.num_heads)
        return kernels.mamba2_scan(*inputs, *weights, states, layout, dt_limit=self.dt_limit)

    def _exact(self, *inputs: Array) -> Array:
        xbc, dt = inputs
        x, both = np.split(exact.silu(self._convolved(xbc)), [self.num_heads * self.value_dim], axis=1)
        x, (b, c) = x.reshape(len(x), self.num_heads, -1), self._keys_by_head(both)
        scanned = exact.mamba2(x, b, c, np.clip(self._time_steps(dt), *self.dt_limit), self._rates)
        return scanned + _uniform(1, 3, self.num_heads)[:, None] * x


def _uniform(low: float, high: float, *shape: int) -> Array:
    """The same numbers on every call."""
    return np.random.default_rng(0).uniform(low, high, shape).astype(np.float32)
