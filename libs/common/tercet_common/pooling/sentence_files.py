"""Reads the files that sentence-transformers saves beside a model, as that library reads them."""

from dataclasses import dataclass, field
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.model_files import MODULE_WEIGHTS, MODULES_FILE, read_json, read_modules
from tercet_common.pooling.config import MODES, HeadLayer, TextInputs
from tercet_common.pooling.json_fields import Fields

# The first of these that exists has the Transformer module's settings.
_TRANSFORMER_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# For each of its tasks that Tercet has, the model's output that it passes on.
_OUTPUTS = {
    "feature-extraction": "last_hidden_state",
    "sequence-classification": "logits",
    "text-generation": "logits",
}
# Older files have a switch for each of MODES.
_MODE_SWITCHES = (
    "pooling_mode_cls_token",
    "pooling_mode_max_tokens",
    "pooling_mode_mean_tokens",
    "pooling_mode_mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens",
    "pooling_mode_lasttoken",
)
_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
# The modules that may follow each. The first that comes after the Transformer depends on its task.
_AFTER_POOLING = ("Dense", "LayerNorm", "Normalize")
_FOLLOWERS = {
    "feature-extraction": ("Pooling",),
    "text-generation": ("LogitScore",),
    **dict.fromkeys(("Pooling", "Dense", "LayerNorm"), _AFTER_POOLING),
}


@dataclass(kw_only=True)
class SentenceFiles:
    is_cross_encoder: bool
    transformer_task: str
    max_seq_length: int  # This and `truncate_dim` are 0 if they are not set.
    truncate_dim: int
    similarity: str
    score_activation: str | None  # The path of a class.
    text: TextInputs
    modes: tuple[str, ...] = ()
    layers: list[HeadLayer] = field(default_factory=list)
    normalizes: bool = False
    true_token_id: int | None = None
    false_token_id: int | None = None


def read_sentence_files(folder: Path) -> SentenceFiles | None:
    """Return None for a checkpoint that sentence-transformers did not save."""
    if not (modules := read_modules(folder)):
        return None
    model = _fields(folder, "config_sentence_transformers.json")
    model.require("model_type", "SentenceTransformer", "CrossEncoder")
    transformer = _transformer_settings(folder)
    task = transformer.get("transformer_task", str, "feature-extraction")
    later = _later_modules(folder, modules, task)
    pooling = next((_fields(folder, path, "config.json") for kind, path in later if kind == "Pooling"), None)
    tokenizer = transformer.nested(
        "tokenizer_args" if "tokenizer_args" in transformer.values else "processor_kwargs"
    )
    tokenizer.allow_only(("model_max_length", "padding_side", "trust_remote_code"))
    files = SentenceFiles(
        is_cross_encoder=model.get("model_type", str, "") == "CrossEncoder",
        transformer_task=task,
        max_seq_length=tokenizer.size("model_max_length", transformer.size("max_seq_length", 0)),
        truncate_dim=model.size("truncate_dim", 0),
        similarity=model.get("similarity_fn_name", str, "cosine"),
        score_activation=model.get("activation_fn", str, None),
        text=_text_inputs(model, transformer, pooling),
        modes=_modes(pooling) if pooling else (),
    )
    for kind, path in later:
        _add_module(files, kind, folder, path)
    return files


def torch_class(path: str) -> str:
    """Return the name of a class of torch.nn. Any other path is left whole, and so matches none."""
    return path.rpartition(".")[2] if path.startswith("torch.nn.") else path


def _fields(folder: Path, *path: str) -> Fields:
    return Fields(str(file := folder.joinpath(*path)), read_json(file))


def _transformer_settings(folder: Path) -> Fields:
    name = next((each for each in _TRANSFORMER_FILES if read_json(folder / each)), _TRANSFORMER_FILES[0])
    settings = _fields(folder, name)
    tasks = ("transformer_task", "modality_config", "module_output_name")
    text = ("max_seq_length", "do_lower_case", "processing_kwargs", "tokenizer_args", "processor_kwargs")
    settings.allow_only((*tasks, *text, "unpad_inputs", "model_args", "model_kwargs"))
    settings.require("transformer_task", *_OUTPUTS)
    for name in ("model_args", "model_kwargs"):
        settings.nested(name).allow_only(("dtype", "torch_dtype", "attn_implementation", "trust_remote_code"))
    for modality in ("text", "message"):
        call = settings.nested("modality_config").nested(modality)
        call.require("method", "forward")
        call.require(
            "method_output_name", _OUTPUTS[settings.get("transformer_task", str, "feature-extraction")]
        )
    return settings


def _later_modules(folder: Path, modules: list[tuple[str, str]], task: str) -> list[tuple[str, str]]:
    """Check the order of the modules. Return the class and folder of each that follows the Transformer."""
    listing = Fields(str(folder / MODULES_FILE), {})
    named = [
        (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, path)
        for kind, path in modules
    ]
    if named[0] != ("Transformer", ""):
        listing.refuse(f"the first module {named[0][0]} in the folder {named[0][1]!r}")
    later = [(kind, path) for kind, path in named[1:] if kind != "Dropout"]
    before = task
    for kind, _ in later:
        if kind not in _FOLLOWERS.get(before, ()):
            listing.refuse(f"the module {kind} after {before}")
        before = kind
    if not later and task in _FOLLOWERS:
        listing.refuse(f"no {_FOLLOWERS[task][0]} module")
    return later


def _text_inputs(model: Fields, transformer: Fields, pooling: Fields | None) -> TextInputs:
    named = model.nested("prompts")
    prompts = {name: named.get(name, str, "") for name in model.get("prompts", dict, {})}
    if (default := model.get("default_prompt_name", str, None)) not in (None, *prompts):
        raise StartupError(f"`default_prompt_name` in {model.source} is {default!r}, which is not a prompt.")
    processing = transformer.nested("processing_kwargs")
    processing.allow_only(("chat_template",))
    has_messages = "message" in transformer.nested("modality_config").values
    return TextInputs(
        prompts=prompts,
        default_prompt_name=default,
        pools_prompt=pooling is None or pooling.get("include_prompt", bool, True),
        lowers_case=transformer.get("do_lower_case", bool, False),
        chat_template_kwargs=processing.nested("chat_template").values if has_messages else None,
    )


def _modes(pooling: Fields) -> tuple[str, ...]:
    if not pooling.values:
        raise StartupError(f"{pooling.source} is missing or empty, so the pooling mode is not known.")
    sizes = ("embedding_dimension", "word_embedding_dimension")
    pooling.allow_only((*sizes, "pooling_mode", "include_prompt", *_MODE_SWITCHES))
    named = pooling.values.get("pooling_mode")
    modes = (named,) if isinstance(named, str) else pooling.items("pooling_mode", str)
    if unknown := [mode for mode in modes if mode not in MODES]:
        pooling.refuse(f"the pooling mode {unknown[0]!r}")
    switched = (
        mode for mode, name in zip(MODES, _MODE_SWITCHES, strict=True) if pooling.get(name, bool, False)
    )
    return modes or tuple(switched) or ("mean",)


def _add_module(files: SentenceFiles, kind: str, folder: Path, path: str) -> None:
    settings = _fields(folder, path, "config.json") if path else Fields(f"the module {kind}", {})
    if kind == "LogitScore":
        settings.require("module_input_name", "causal_logits")
        files.true_token_id = settings.get("true_token_id", int, -1)
        files.false_token_id = settings.get("false_token_id", int, None)
        return
    settings.require("module_input_name", "sentence_embedding")
    settings.require("module_output_name", "sentence_embedding", *["scores"] * files.is_cross_encoder)
    if kind == "Normalize":
        files.normalizes = True
    elif kind != "Pooling":
        if (folder / path / "pytorch_model.bin").exists() and not (folder / path / MODULE_WEIGHTS).exists():
            raise StartupError(f"{folder / path} has no {MODULE_WEIGHTS}; other formats are not loaded.")
        files.layers.append(_dense(settings, path) if kind == "Dense" else _layer_norm(settings, path))


def _dense(settings: Fields, path: str) -> HeadLayer:
    activation = torch_class(settings.get("activation_function", str, "torch.nn.Tanh"))
    if activation not in _DENSE_ACTIVATIONS:
        settings.refuse(f"the activation {activation}")
    return HeadLayer(
        kind="dense",
        folder=path,
        num_inputs=settings.size("in_features"),
        num_outputs=settings.size("out_features"),
        has_bias=settings.get("bias", bool, True),
        activation=activation,
        has_residual=settings.get("use_residual", bool, False),
    )


def _layer_norm(settings: Fields, path: str) -> HeadLayer:
    size = settings.size("dimension")
    return HeadLayer(kind="layer_norm", folder=path, num_inputs=size, num_outputs=size)
