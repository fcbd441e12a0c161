"""Every change that Tercet makes to vLLM, transformers or torch where they offer no supported way in.

Layers are replaced through `register_oot` (`oot_layers.py`), and attention through a back end
(`attention_backend.py`). What those cannot reach is here, and nowhere else. Each patch declares what it
relies on, and tests/runtime/test_vllm_patches.py checks that against the installed versions.
One change must precede vLLM's import, and so is in `plugin.py`: torch says that it has no GPU.
"""

from tercet_runtime.vllm_bridge.patches.draft_heads import (
    adapt_eagle3,
    adapt_mtp,
    add_nemotron_mtp_vocabulary,
    configure_draft_head,
    request_inner_hidden_states,
)
from tercet_runtime.vllm_bridge.patches.families import (
    adapt_indexer,
    adapt_kimi_linear,
    adapt_olmo_hybrid,
    approximate_bloom_gelu,
    extend_transformers_backend,
    feed_per_layer_inputs,
    hide_generation_config,
    ignore_top_k_events,
    load_tower_by_either_name,
    rotate_llama4_in_pairs,
)
from tercet_runtime.vllm_bridge.patches.general import (
    ROUTING_BIAS,
    after_finding_model_class,
    allow_ungated_experts,
    call_shared_experts,
    clear_rotary_cache,
    drop_attention_buffers,
    drop_unused_towers,
    excuse_unused_towers,
    hide_gpus,
    init_process_groups,
    intercept_loading,
    make_loaded_buffers_parameters,
    make_saved_buffers_parameters,
    mend_type_as,
    replace_forward,
    replace_transformers_rotary,
    shorten_rotary_tables,
    skip_mla_weight_processing,
    tower_names,
    use_tensor_parallel_group,
    wrap_transformers_rotation,
)
from tercet_runtime.vllm_bridge.patches.pooling import adapt_encoder, classify, filter_loaded_tensors
from tercet_runtime.vllm_bridge.patches.registry import PATCHES

__all__ = [
    "PATCHES",
    "ROUTING_BIAS",
    "adapt_eagle3",
    "adapt_encoder",
    "adapt_indexer",
    "adapt_kimi_linear",
    "adapt_mtp",
    "adapt_olmo_hybrid",
    "add_nemotron_mtp_vocabulary",
    "after_finding_model_class",
    "allow_ungated_experts",
    "approximate_bloom_gelu",
    "call_shared_experts",
    "classify",
    "clear_rotary_cache",
    "configure_draft_head",
    "drop_attention_buffers",
    "drop_unused_towers",
    "excuse_unused_towers",
    "extend_transformers_backend",
    "feed_per_layer_inputs",
    "filter_loaded_tensors",
    "hide_generation_config",
    "hide_gpus",
    "ignore_top_k_events",
    "init_process_groups",
    "intercept_loading",
    "load_tower_by_either_name",
    "make_loaded_buffers_parameters",
    "make_saved_buffers_parameters",
    "mend_type_as",
    "replace_forward",
    "replace_transformers_rotary",
    "request_inner_hidden_states",
    "rotate_llama4_in_pairs",
    "shorten_rotary_tables",
    "skip_mla_weight_processing",
    "tower_names",
    "use_tensor_parallel_group",
    "wrap_transformers_rotation",
]
