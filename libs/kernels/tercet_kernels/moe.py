"""A mixture of experts: which experts take a token, and how tokens are grouped for them and joined again.

Every sum runs along one token's own row, in an order that the batch does not change. No token is dropped.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import optimization_barrier as barrier

SCORINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrtsoftplus": lambda logits: jnp.sqrt(jax.nn.softplus(logits)),
}
_WIDTH = 64  # Scores are computed for a multiple of so many experts.


class Choices(NamedTuple):
    """The experts that each token chose, and their weights. Both are [T, top_k]."""

    weights: jax.Array
    experts: jax.Array

    def total_weight_from(self, first_expert: int) -> jax.Array:
        """Return what each token gives to the experts from that one on: [T]."""
        return _sum_in_order(jnp.where(self.experts >= first_expert, self.weights, 0))


@dataclass(frozen=True, kw_only=True)
class Router:
    top_k: int
    scoring: str = "softmax"
    renormalizes: bool = False
    scale: float = 1.0
    # Grouped top-k: experts are in equal groups, and a token chooses within its best `top_groups`.
    num_groups: int = 1
    top_groups: int = 1

    def choose(self, logits: jax.Array, bias: jax.Array | None = None) -> Choices:
        """Choose experts from logits [T, E]. A `bias` [E] affects the choice, but not the weights."""
        scores = self._score(logits.astype(jnp.float32))
        ranked = scores if bias is None else scores + bias
        if self.top_groups < self.num_groups:
            ranked = self._within_best_groups(ranked, num_counted=1 if bias is None else 2)
        return self._weigh(scores, jax.lax.top_k(ranked, self.top_k)[1])

    def weigh(self, logits: jax.Array, experts: jax.Array) -> Choices:
        """Weigh experts [T, top_k] that were chosen in another way."""
        return self._weigh(self._score(logits.astype(jnp.float32)), experts)

    def _weigh(self, scores: jax.Array, experts: jax.Array) -> Choices:
        weights = jnp.take_along_axis(scores, experts, axis=1)
        if self.renormalizes:
            weights /= _sum_in_order(weights)[:, None] + jnp.finfo(jnp.float32).tiny
        return Choices(weights * self.scale, experts)

    def _score(self, logits: jax.Array) -> jax.Array:
        """Score the experts. XLA rounds a few exponentials differently from many, so pad them."""
        num_experts = logits.shape[1]
        wide = jnp.pad(logits, ((0, 0), (0, -num_experts % _WIDTH)), constant_values=-jnp.inf)
        scores: jax.Array = barrier(SCORINGS[self.scoring](barrier(wide)))
        return scores[:, :num_experts]

    def _within_best_groups(self, ranked: jax.Array, num_counted: int) -> jax.Array:
        """Mask all but the best groups, scoring each by its best `num_counted` experts."""
        groups = ranked.reshape(len(ranked), self.num_groups, -1)
        best, _ = jax.lax.top_k(groups, min(num_counted, groups.shape[2]))
        _, chosen = jax.lax.top_k(best.sum(-1), self.top_groups)
        is_chosen = (chosen[:, :, None] == jnp.arange(self.num_groups)).any(1)
        return jnp.where(is_chosen[:, :, None], groups, -jnp.inf).reshape(ranked.shape)


class Groups:
    """Sorts a row for each (token, chosen expert) by expert. Padding and other devices' rows come last."""

    def __init__(self, experts: jax.Array, num_experts: int, num_tokens: jax.Array) -> None:
        """`experts` is [T, top_k]. An id outside `range(num_experts)` belongs to another device."""
        is_real = (jnp.arange(len(experts)) < num_tokens)[:, None]
        self._is_taken = is_real & (experts >= 0) & (experts < num_experts)
        keys = jnp.where(self._is_taken, experts, num_experts).reshape(-1)
        self._order = jnp.argsort(keys, stable=True)
        self.experts = jnp.minimum(keys[self._order], num_experts - 1)  # The expert of each row.
        self.sizes = (keys[:, None] == jnp.arange(num_experts)).sum(0, dtype=jnp.int32)
        self.num_rows = self.sizes.sum()

    def spread(self, x: jax.Array) -> jax.Array:
        """Expand x, which has a row for each token, to the sorted rows."""
        return x[self._order // self._is_taken.shape[1]]

    def sort(self, by_choice: jax.Array) -> jax.Array:
        """Put values [T, top_k] in the order of the sorted rows."""
        return by_choice.reshape(-1)[self._order]

    def join(
        self, rows: jax.Array, weights: jax.Array, rounded: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """Return each token's weighted sum in float32. Each product passes through `rounded` first."""
        places = jnp.argsort(self._order).reshape(self._is_taken.shape)
        terms = rounded(rows[places].astype(jnp.float32) * weights[:, :, None])
        return _sum_in_order(jnp.where(self._is_taken[:, :, None], terms, 0))


def mix_in_passes(
    mix: Callable[[jax.Array, Choices, jax.Array], jax.Array],
    x: jax.Array,
    choices: Choices,
    num_experts: int,
    pass_tokens: int,
) -> jax.Array:
    """Apply `mix(x, choices, number of real tokens)` to the tokens that chose any of `range(num_experts)`.

    The others get zeros. Of all ranks' tokens, few choose a given device's experts. So those few are taken
    `pass_tokens` at a time: memory is bounded whatever the routing, and time follows their number.
    """
    if len(x) <= pass_tokens:
        return mix(x, choices, jnp.int32(len(x)))
    is_here = ((choices.experts >= 0) & (choices.experts < num_experts)).any(1)
    num_here = is_here.sum(dtype=jnp.int32)
    queue = jnp.sort(jnp.where(is_here, jnp.arange(len(x)), len(x)))
    queue = jnp.pad(queue, (0, -len(x) % pass_tokens), constant_values=len(x)).reshape(-1, pass_tokens)

    def run_pass(index: jax.Array, mixed: jax.Array) -> jax.Array:
        tokens = queue[index]
        take = functools.partial(jnp.take, indices=tokens, axis=0, mode="clip")
        rows = mix(take(x), Choices(*map(take, choices)), num_here - index * pass_tokens)
        return mixed.at[tokens].set(rows, indices_are_sorted=True, mode="drop")

    return jax.lax.fori_loop(0, -(-num_here // pass_tokens), run_pass, jnp.zeros_like(x))


def _sum_in_order(terms: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, jnp.unstack(terms, axis=1))
