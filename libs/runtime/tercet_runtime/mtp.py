"""Where each family keeps its multi-token prediction (MTP) layer. Importing this does not import JAX."""

from pathlib import Path
from typing import NamedTuple

from tercet_common.errors import StartupError
from tercet_common.protocol import FINAL_STATE_ID
from tercet_runtime.config_file import read_size, read_text_config
from tercet_runtime.target_shape import TargetShape

# The model's own layers that an MTP layer shares, as checkpoints name them.
EMBEDDINGS = ("model.embed_tokens.", "model.language_model.embed_tokens.", "backbone.embeddings.")
LM_HEAD = "lm_head."


class MtpLayout(NamedTuple):
    """`{n}` in a name stands for the number of the model's layers, after which the MTP layer is numbered."""

    architecture: str  # vLLM's class.
    prefix: str = "model.layers.{n}."  # That of its tensors.
    # The names by which the class takes these two. If the layer has none of its own, the model's serves.
    embedding: str = "model.embed_tokens.weight"
    lm_head: str = "lm_head.weight"
    count_key: str = "num_nextn_predict_layers"
    default_count: int = 0  # For a family whose config.json does not count its MTP layers.
    # Whether `layers.N.` under the prefix counts the parts of an MTP layer, and not the MTP layers.
    has_sublayers: bool = False


_DEEPSEEK = MtpLayout(
    "DeepSeekMTPModel",
    embedding="model.layers.{n}.embed_tokens.weight",
    lm_head="model.layers.{n}.shared_head.head.weight",
)
_QWEN3_5 = MtpLayout("Qwen3_5MTP", "mtp.", count_key="mtp_num_hidden_layers")
# By the `model_type` of the language model.
_LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "exaone_moe": MtpLayout("ExaoneMoeMTP", "mtp."),
    "glm_moe_dsa": _DEEPSEEK,
    "glm4_moe": _DEEPSEEK._replace(architecture="Glm4MoeMTPModel"),
    "glm4_moe_lite": _DEEPSEEK._replace(architecture="Glm4MoeLiteMTPModel"),
    "hy_v3": MtpLayout("HYV3MTPModel"),
    "mimo_v2_flash": MtpLayout("MiMoV2MTPModel", "model.mtp.layers.0.", default_count=1),
    "nemotron_h": MtpLayout("NemotronHMTPModel", "mtp.", has_sublayers=True),
    "qwen3_next": MtpLayout("Qwen3NextMTP", "mtp.", default_count=1),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5._replace(architecture="Qwen3_5MoeMTP"),
}


def read_layout(folder: Path) -> MtpLayout:
    """Return the layout of the model's first MTP layer, or refuse a model that has none of a known kind."""
    config = read_text_config(folder)
    layout = _LAYOUTS.get(model_type := str(config.get("model_type")))
    key, default = (layout or _DEEPSEEK).count_key, (layout or _DEEPSEEK).default_count
    if not config.get(key, default):
        raise StartupError(
            f"--speculative mtp needs a model with an MTP layer, but {folder / 'config.json'} "
            f"names none under `{key}`."
        )
    if layout is None:
        raise StartupError(f"Tercet runs the MTP layers of {', '.join(_LAYOUTS)}, and not of {model_type!r}.")
    if "{n}" not in layout.prefix:  # Nemotron-H's config.json may list its layers, and not count them.
        return layout
    n = read_size(config, "num_hidden_layers", folder)
    return layout._replace(
        prefix=layout.prefix.format(n=n),
        embedding=layout.embedding.format(n=n),
        lm_head=layout.lm_head.format(n=n),
    )


def target_shape(folder: Path) -> TargetShape:
    """Return the model's shape, or refuse it as `read_layout` does."""
    read_layout(folder)
    config = read_text_config(folder)
    return TargetShape(
        vocab_size=read_size(config, "vocab_size", folder),
        hidden_size=read_size(config, "hidden_size", folder),
        hidden_layer_ids=(FINAL_STATE_ID,),
    )
