"""Checkpoints for tests: published ones from the hub, and tiny random ones made with transformers."""

import contextlib
import copy
import json
from pathlib import Path
from unittest import mock

from huggingface_hub import snapshot_download

from tests.support.multimodal import as_published, tiny_towers

DISTILGPT2 = "distilbert/distilgpt2"

# The vocabulary is no multiple of 64, so that vLLM pads it.
TINY = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
UNGROUPED = {"head_dim": None, "num_key_value_heads": None}  # For an architecture that has neither setting.


def published_checkpoint(name):
    if Path(name).is_dir():  # The stand-in for the default model.
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


@contextlib.contextmanager
def _transformers_own_configs():
    """Once vLLM has read a config of some types, transformers would use vLLM's class for that type."""
    from transformers import CONFIG_MAPPING

    with mock.patch.dict(CONFIG_MAPPING._extra_content, clear=True):
        yield


@_transformers_own_configs()
def tiny_config(model_type, **settings):
    """With a `text_config` it is multimodal, and any tower that is not given is tiny too."""
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto

    if "text_config" in settings:
        classes = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
        settings = tiny_towers(model_type) | settings | {"text_config": _tiny(settings["text_config"])}
    else:
        classes, settings = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, _tiny(settings)
    return AutoConfig.for_model(model_type, **({"architectures": [classes[model_type]]} | settings))


def _tiny(settings):
    """A setting of None leaves the architecture's own default."""
    return copy.deepcopy({name: value for name, value in (TINY | settings).items() if value is not None})


def auto_class(config):
    """The one of transformers' that builds the config's model, with its LM head."""
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

    return AutoModelForMultimodalLM if "text_config" in config.sub_configs else AutoModelForCausalLM


def tiny_checkpoint(folder, model_type, *, dtype="bfloat16", seed=0, **settings):
    """Saves a model whose every parameter is random, norms and biases too, so that each one matters."""
    import torch

    config = tiny_config(model_type, **settings)
    model = auto_class(config).from_config(config, dtype=getattr(torch, dtype))
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*_mean_and_spread(name, parameter), generator=generator)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0.0, 0.15, generator=generator)
        elif name.endswith("balancing_biases"):  # On loading, transformers sets the last to -1 again.
            buffer[:-1].normal_(0.0, 0.15, generator=generator)
        elif name.endswith("layer_scalar"):
            buffer.normal_(1.0, 0.15, generator=generator)
        elif name.endswith("tid2eid"):  # Each token's experts.
            ranks = torch.rand(len(buffer), config.n_routed_experts, generator=generator).argsort()
            buffer.copy_(ranks[:, : buffer.shape[1]])
    model.save_pretrained(folder)
    as_published(Path(folder), model_type)
    return Path(folder)


def _mean_and_spread(name, parameter):
    if name.endswith("dt_bias"):  # Recurrent states then last for tens of tokens.
        return -3.0, 0.5
    if "conv" in name and parameter.ndim == 3 and parameter.shape[1] == 1:  # It sums only a few inputs.
        return 0.0, 0.5
    return float(parameter.ndim == 1 and name.endswith("weight")), 0.15


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """A value of None removes the tensor."""
    from safetensors.torch import load_file, save_file

    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None}, path, {"format": "pt"}
    )


@_transformers_own_configs()
def transformers_logits(folder, token_ids, dtype="float32"):
    """float32 [len(token_ids), vocabulary], in one pass with no cache."""
    import torch
    from transformers import AutoConfig

    model_class = auto_class(AutoConfig.from_pretrained(folder, trust_remote_code=False))
    model = model_class.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", trust_remote_code=False
    )
    with torch.no_grad():
        return model(torch.tensor(token_ids)[None], use_cache=False).logits[0].float().numpy()
