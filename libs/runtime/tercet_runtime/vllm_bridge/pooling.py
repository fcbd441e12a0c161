"""Builds vLLM's class as a pooling model, and gives it the layers that follow the pooling.

vLLM's own poolers loop over requests on the host, so they are not traced. The worker pools, and then calls
`project`, which runs the class's classifier or the checkpoint's sentence-transformers modules.
"""

import functools
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import EncoderOnlyAttention

from tercet_common.errors import StartupError
from tercet_common.pooling.config import HeadLayer, PoolingConfig
from tercet_runtime.pooling_checkpoint import HEAD_LAYERS
from tercet_runtime.vllm_bridge import patches
from tercet_runtime.vllm_bridge.attention import attention_layers
from tercet_runtime.vllm_bridge.weight_loading import NamedTensors


def model_options(pooling: PoolingConfig) -> dict[str, str]:
    """Return the keywords for vLLM's ModelConfig. A model that scores by its logits keeps its LM head."""
    if pooling.score_token_ids:
        return {"runner": "generate"}
    return {"runner": "pooling", "convert": "classify" if pooling.has_classifier else "embed"}


def config_overrides(pooling: PoolingConfig) -> dict[str, Any]:
    overrides = {"architectures": [pooling.architecture], "head_dtype": "model"}
    # transformers no longer saves this setting, which vLLM reads.
    return (
        overrides | {"position_embedding_type": "absolute"}
        if "Roberta" in pooling.architecture
        else overrides
    )


def limit_input(config: ModelConfig, pooling: PoolingConfig, max_model_len: int | None) -> None:
    """Set the longest input. --max-model-len may be past the checkpoint's own choice, up to the context."""
    config.encoder_config = None  # vLLM would take that choice for the context.
    context = pooling.max_positions or config.get_and_verify_max_len(None)
    if max_model_len and max_model_len > context:
        raise StartupError(
            f"--max-model-len is {max_model_len}, but must be from 1 to this model's context, {context}."
        )
    config.max_model_len = max_model_len or min(pooling.max_input_tokens or context, context)


def add_head(module: torch.nn.Module, pooling: PoolingConfig) -> None:
    """Give the module the method `project`, and any layers that it needs."""
    if any(isinstance(each, EncoderOnlyAttention) != pooling.is_encoder for each in attention_layers(module)):
        raise StartupError(f"vLLM's class for {pooling.architecture} overlooks `is_causal` in config.json.")
    patches.adapt_encoder(module)
    layers = torch.nn.Sequential(*map(_HeadLayer, pooling.layers))
    module.add_module(HEAD_LAYERS, layers)
    patches.filter_loaded_tensors(module, functools.partial(_load_head_tensors, layers))
    if pooling.has_classifier:
        module.project = functools.partial(patches.classify, module)
    elif pooling.score_token_ids:
        module.project = functools.partial(_token_scores, module, pooling)
    else:
        module.project = layers.forward


class _HeadLayer(torch.nn.Module):  # type: ignore[misc]
    """Its parameters have the names that sentence-transformers saves them under."""

    def __init__(self, layer: HeadLayer) -> None:
        super().__init__()
        self._layer, sizes = layer, (layer.num_inputs, layer.num_outputs)
        if layer.kind == "layer_norm":
            self.norm = torch.nn.LayerNorm(layer.num_inputs)
            return
        self.linear = torch.nn.Linear(*sizes, bias=layer.has_bias)
        self.activation = getattr(torch.nn, layer.activation)()
        if layer.has_residual:
            self.residual = (
                torch.nn.Identity() if len(set(sizes)) == 1 else torch.nn.Linear(*sizes, bias=False)
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self._layer.kind == "layer_norm":
            return self.norm(x)
        output = self.activation(self.linear(x))
        return output + self.residual(x) if self._layer.has_residual else output


def _token_scores(module: torch.nn.Module, pooling: PoolingConfig, x: torch.Tensor) -> torch.Tensor:
    logits = module.compute_logits(x)
    scores = torch.stack([logits[:, each] for each in pooling.score_token_ids], dim=1).float()
    baseline = pooling.baseline_token_id
    return scores if baseline is None else scores - logits[:, baseline, None].float()


def _load_head_tensors(layers: torch.nn.Module, tensors: NamedTensors) -> NamedTensors:
    """Load the layers' own tensors as they pass, and yield the others."""
    own = dict(layers.named_parameters(HEAD_LAYERS))
    for name, tensor in tensors:
        if name.startswith(HEAD_LAYERS):
            own[name].weight_loader(own[name], tensor)
        else:
            yield name, tensor
