"""A tiny random Llama, loaded as a worker loads any model, on all of the platform's tensor shards."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tercet_platform import Platform
from tercet_runtime.conformance import numpy_reference
from tercet_runtime.conformance.pool import budget_for, lengths_for, mixed_steps
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.conformance.tolerances import Array, random_weight, require, require_close, tolerance
from tercet_runtime.vllm_bridge.loader import load_model

_ERROR_GROWTH = 3  # From one kernel to the logits.


class TinyLlama:
    def __init__(self, platform: Platform, context: int) -> None:
        self.tolerance = _ERROR_GROWTH * tolerance(platform, weights=True, cache=True)
        self._cache_dtype = platform.kv_cache_dtype
        self._config = _config(context, platform.meshes.parallelism.shards)
        self._tensors = _tensors(self._config, platform, np.random.default_rng(0))
        with tempfile.TemporaryDirectory(prefix="tercet-") as folder:
            Path(folder, "config.json").write_text(json.dumps(self._config))
            save_file(self._tensors, Path(folder, "model.safetensors"))
            self.model = load_model(Path(folder), platform)

    def exact_logits(self, token_ids: Array) -> Array:
        return numpy_reference.llama_logits(self._config, self._tensors, token_ids, self._cache_dtype)


def check_model(platform: Platform) -> None:
    """Check the model's logits and, on a batch-invariant platform, their bits in another batch."""
    lengths, rng = lengths_for(platform.block_size), np.random.default_rng(0)
    llama = TinyLlama(platform, max(lengths))
    stepper = Stepper(llama.model, platform, context=max(lengths))
    prompts = [rng.integers(llama.model.vocab_size, size=length) for length in lengths]
    bucket = platform.token_buckets(budget_for(platform.block_size))[-1]
    steps = [
        stepper.step({seq: prompts[seq][chunk] for seq, chunk in chunks.items()}, bucket)
        for chunks in mixed_steps(lengths, bucket)
    ]
    logits = [np.concatenate([step[seq][1] for step in steps if seq in step]) for seq in range(len(prompts))]
    for prompt, own in zip(prompts, logits, strict=True):
        what = f"the model's output for {len(prompt)} tokens"
        require_close(what, own, llama.exact_logits(prompt), llama.tolerance)
    if platform.is_batch_invariant:
        _, alone = stepper.run(prompts[0], [1] * lengths[0], platform.token_buckets(64)[0])
        require(alone.tobytes() == logits[0].tobytes(), "a sequence has other bits alone than in a batch")


def _config(context: int, shards: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 320 * shards - 20,  # It is padded to a multiple of 64, which the shards must divide.
        "hidden_size": 128 * shards,
        "intermediate_size": 256 * shards,
        "num_hidden_layers": 2,
        "num_attention_heads": 4 * shards,
        "num_key_value_heads": 2 * shards,
        "head_dim": 64,
        "max_position_embeddings": context,
        "rope_theta": 500.0,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
    }


def _tensors(config: dict[str, Any], platform: Platform, rng: np.random.Generator) -> dict[str, Array]:
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    layer = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    norms = ["model.norm"]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
        norms += [f"model.layers.{index}.{name}_layernorm" for name in ("input", "post_attention")]
    tensors = {name: random_weight(platform, rng, *shape) for name, shape in shapes.items()}
    tensors |= {name: rng.normal(1, 0.15, hidden).astype(tensors["lm_head"].dtype) for name in norms}
    return {f"{name}.weight": tensor for name, tensor in tensors.items()}
