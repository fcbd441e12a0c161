"""Registers Tercet's layers as out-of-tree (OOT) replacements for vLLM's."""

import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from vllm.model_executor.custom_op import CustomOp, PluggableLayer, maybe_get_oot_by_class

from tercet_runtime.vllm_bridge import linear, moe, norms, rotary, row_means
from tercet_runtime.vllm_bridge.vision.layers import TercetTowerAttention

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
    TercetTowerAttention,
    moe.TercetRoutedExperts,
    moe.TercetMoERunner,
    moe.TercetTransformersMoERunner,
)
# These modules of vLLM's layers are slow to import, so each waits until a model has imported its module.
_LAZY_LAYERS = {
    "mamba.gdn.qwen_gdn_linear_attn": "delta_net:TercetGatedDeltaNet",
    "mamba.gdn.olmo_gdn_linear_attn": "delta_net:TercetOlmoDeltaNet",
    "mamba.gdn.kimi_gdn_linear_attn": "delta_net:TercetKimiDeltaAttention",
    "mamba.mamba_mixer2": "mamba2:TercetMambaMixer2",
    "mamba.short_conv": "short_conv:TercetShortConv",
    "mla": "sparse_mla:TercetMLAWrapper",
}


def register_layers() -> None:
    """Replace each of those vLLM classes and its subclasses. Call it once the model's class is imported.

    vLLM looks a replacement up by the exact class name, so each subclass needs one of its own. That one puts
    Tercet's layer between the subclass and its base, which leaves the subclass's overrides in force.
    """
    own = (*_LAYERS, *_lazy_layers())
    replacements = {layer.__bases__[-1]: layer for layer in own}  # By the vLLM class that each extends.
    for kind in [*_subclasses(CustomOp), *_subclasses(PluggableLayer)]:
        layers = [replacements[base] for base in kind.__mro__ if base in replacements]
        if layers and not issubclass(kind, own) and maybe_get_oot_by_class(kind) is kind:
            bases = layers if kind in replacements else [kind, *layers]
            kind.register_oot(type(kind.__name__, tuple(bases), {"__module__": __name__}))


def _lazy_layers() -> Iterator[type]:
    for module, layer in _LAZY_LAYERS.items():
        if f"vllm.model_executor.layers.{module}" in sys.modules:
            yield pkgutil.resolve_name(f"{__package__}.{layer}")


def _subclasses(base: type) -> Iterator[Any]:
    kinds: list[Any] = base.__subclasses__()
    for kind in kinds:
        yield kind
        yield from _subclasses(kind)
