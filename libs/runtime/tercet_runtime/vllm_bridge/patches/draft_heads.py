"""Patches for EAGLE3 heads and MTP layers, and for the hidden states that they read."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import EagleModelMixin

from tercet_runtime.vllm_bridge.patches.registry import MODELS, patch


@patch(f"{MODELS}.interfaces:EagleModelMixin._set_aux_hidden_state_layers(self, layers)")
def request_inner_hidden_states(module: torch.nn.Module, layer_ids: tuple[int, ...]) -> bool:
    """Ask a multimodal class's decoder for what the class does not offer. Return whether it has them."""
    decoder = next((each for each in module.modules() if isinstance(each, EagleModelMixin)), None)
    if decoder is not None:
        decoder._set_aux_hidden_state_layers(layer_ids)
    return decoder is not None


@patch(
    "vllm.config:SpeculativeConfig.draft_model_config",
    "vllm.config:SpeculativeConfig.target_model_config",
    "vllm.config:SpeculativeConfig.num_speculative_tokens",
    "vllm.config:SpeculativeConfig.enable_adaptive_verification",
    "vllm.config:SpeculativeConfig.use_multi_module_mtp(self)",
)
def configure_draft_head(config: VllmConfig) -> None:
    """Give a draft head the settings that it reads. A real SpeculativeConfig would need a target."""
    config.speculative_config = SimpleNamespace(
        draft_model_config=config.model_config,
        target_model_config=None,
        num_speculative_tokens=1,
        enable_adaptive_verification=False,
        use_multi_module_mtp=lambda: False,
    )


@patch(f"{MODELS}.llama_eagle3:Eagle3LlamaForCausalLM.draft_id_to_target_id")
def adapt_eagle3(module: torch.nn.Module) -> None:
    """Keep an EAGLE3 head's logits in its own vocabulary. vLLM would scatter them over the target's."""
    module.draft_id_to_target_id = None
    module.draft_logits = functools.partial(module.logits_processor, module.lm_head)


@patch(
    f"{MODELS}.nemotron_h_mtp:NemotronHMTP.is_unused_checkpoint_weight(self, name)",
    f"{MODELS}.nemotron_h_mtp:NemotronHMTP.lm_head",
    f"{MODELS}.nemotron_h_mtp:NemotronHMultiTokenPredictor.embed_tokens",
)
def add_nemotron_mtp_vocabulary(module: torch.nn.Module) -> None:
    """Give Nemotron-H's MTP layer an embedding and an LM head to load. vLLM would lend it the target's."""
    if type(module).__name__ == "NemotronHMTP":
        sizes = module.config.vocab_size, module.config.hidden_size
        module.model.embed_tokens, module.lm_head = VocabParallelEmbedding(*sizes), ParallelLMHead(*sizes)
        module.is_unused_checkpoint_weight = lambda _: False


@patch(f"{MODELS}.deepseek_mtp:DeepSeekMTP.forward(self, input_ids, positions, hidden_states)")
def adapt_mtp(module: torch.nn.Module) -> None:
    """Give an MTP layer the methods of an EAGLE3 head, and count its positions from 1."""
    run = module.forward

    def forward(input_ids: torch.Tensor, positions: torch.Tensor, states: torch.Tensor) -> Any:
        # Some classes blank the token at position 0, which here is the first of any window, and a real one.
        # Rotary attention sees only distances, so the shift changes nothing else.
        output = run(input_ids, positions + 1, states)
        return (
            output if isinstance(output, tuple) else (output, output)
        )  # For logits, and for the next draft.

    module.forward = forward
    module.combine_hidden_states = lambda states: states
    module.draft_logits = module.compute_logits
