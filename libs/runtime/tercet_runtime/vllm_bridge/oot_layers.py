"""Registers Tercet's layers as out-of-tree (OOT) replacements for vLLM's."""

from collections.abc import Iterator
from typing import Any

from vllm.model_executor.custom_op import CustomOp, PluggableLayer, maybe_get_oot_by_class

from tercet_runtime.vllm_bridge import delta_net, linear, mamba2, moe, norms, rotary, row_means, short_conv

_LAYERS = (
    linear.TercetLinear,
    linear.TercetRowParallelLinear,
    linear.TercetEmbedding,
    linear.TercetLMHead,
    linear.TercetSiluAndMul,
    linear.TercetNewGELU,
    norms.TercetRMSNorm,
    norms.TercetGemmaRMSNorm,
    norms.TercetShardedNorm,
    norms.TercetLayerNorm,
    rotary.TercetRotaryEmbedding,
    row_means.TercetGeluAndMulSparse,
    moe.TercetRoutedExperts,
    moe.TercetMoERunner,
    moe.TercetTransformersMoERunner,
    delta_net.TercetGatedDeltaNet,
    delta_net.TercetOlmoDeltaNet,
    delta_net.TercetKimiDeltaAttention,
    mamba2.TercetMambaMixer2,
    short_conv.TercetShortConv,
)
_REPLACEMENTS = {layer.__bases__[-1]: layer for layer in _LAYERS}  # By the vLLM class that each extends.


def register_layers() -> None:
    """Replace each of those vLLM classes and its subclasses. Call it once the model's class is imported.

    vLLM looks a replacement up by the exact class name, so each subclass needs one of its own. That one puts
    Tercet's layer between the subclass and its base, which leaves the subclass's overrides in force.
    """
    for kind in [*_subclasses(CustomOp), *_subclasses(PluggableLayer)]:
        layers = [_REPLACEMENTS[base] for base in kind.__mro__ if base in _REPLACEMENTS]
        if layers and not issubclass(kind, _LAYERS) and maybe_get_oot_by_class(kind) is kind:
            bases = layers if kind in _REPLACEMENTS else [kind, *layers]
            kind.register_oot(type(kind.__name__, tuple(bases), {"__module__": __name__}))


def _subclasses(base: type) -> Iterator[Any]:
    kinds: list[Any] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)
