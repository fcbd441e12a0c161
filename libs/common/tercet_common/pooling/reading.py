"""Decides whether a checkpoint is served as a pooling model, and works out its `PoolingConfig`.

What sentence-transformers would compute is the standard. vLLM's flags override it.
"""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from tercet_common.errors import StartupError
from tercet_common.model_files import MODULES_FILE, read_json, read_overrides
from tercet_common.pooling.config import PoolingConfig, Task, TextInputs
from tercet_common.pooling.json_fields import Fields
from tercet_common.pooling.params import check_dimensions
from tercet_common.pooling.sentence_files import SentenceFiles, read_sentence_files, torch_class
from tercet_common.settings import PoolingSettings

_ENCODER = re.compile(r"(Bert|Roberta|XLMRoberta|ModernBert)(Model|For[A-Z]\w*)")
_DECODER = re.compile(r"(\w+?)(Model|ForCausalLM|ForSequenceClassification)")
_CLASSIFIER = "ForSequenceClassification"
_POOLING_TYPES = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}  # By vLLM's names.
_SCORE_ACTIVATIONS = ("Identity", "Sigmoid", "Softmax", "Tanh")
_PROBLEM_ACTIVATIONS = {"regression": "identity", "multi_label_classification": "sigmoid"}


def read_pooling(folder: Path, settings: PoolingSettings) -> PoolingConfig | None:
    """Return None for a model that generates."""
    config = Fields(str(folder / "config.json"), read_json(folder / "config.json"))
    names = config.values.get("architectures")
    architecture = str(names[0]) if names and isinstance(names, list) else ""
    if not _pools(folder, architecture, settings):
        if settings.pooler_config:
            raise StartupError(
                "--pooler-config is only for a pooling model. Give --runner pooling, or leave it out."
            )
        return None
    files = read_sentence_files(folder)
    task = _task(folder, architecture, files, settings)
    if files and files.is_cross_encoder != (task == "classify"):
        files = None  # As sentence-transformers does, since they describe the other use of the model.
    pooling = _Reader(folder, config, architecture, task, files).read()
    return _with_pooler_config(pooling, Fields("--pooler-config", json.loads(settings.pooler_config or "{}")))


def _pools(folder: Path, architecture: str, settings: PoolingSettings) -> bool:
    is_converted = settings.convert in ("embed", "classify")
    if settings.runner == "generate" and is_converted:
        raise StartupError(f"--convert {settings.convert} makes a pooling model, but --runner is generate.")
    if settings.runner != "auto":
        return settings.runner == "pooling"
    is_pooling_class = _ENCODER.fullmatch(architecture) or architecture.endswith(_CLASSIFIER)
    return bool(is_converted or is_pooling_class or (folder / MODULES_FILE).exists())


def _task(folder: Path, architecture: str, files: SentenceFiles | None, settings: PoolingSettings) -> Task:
    if settings.convert in ("embed", "classify"):
        return "embed" if settings.convert == "embed" else "classify"
    encoder = _ENCODER.fullmatch(architecture)
    if not files and encoder and encoder[2] not in ("Model", "ForMaskedLM", _CLASSIFIER):
        raise StartupError(
            f"{architecture} has a head that Tercet does not support. --convert embed leaves it out."
        )
    is_classifier = architecture.endswith(_CLASSIFIER)
    # sentence-transformers' files know better than the name, unless the operator has given that.
    is_overridden = "architectures" in read_overrides(folder)
    is_scorer = files.is_cross_encoder if files and not is_overridden else is_classifier
    return "classify" if is_scorer else "embed"


class _Reader:
    def __init__(
        self, folder: Path, config: Fields, architecture: str, task: Task, files: SentenceFiles | None
    ) -> None:
        self._folder, self._config, self._task, self._files = folder, config, task, files
        self._is_encoder = bool(encoder := _ENCODER.fullmatch(architecture))
        if not (match := encoder or _DECODER.fullmatch(architecture)) or "vision_config" in config.values:
            raise StartupError(
                f"Tercet cannot pool {architecture or 'a model with no `architectures`'}. "
                "It pools BERT, RoBERTa, XLM-R, ModernBERT and decoders of text alone."
            )
        self._family, self._suffix = match.groups()

    def read(self) -> PoolingConfig:
        files, config = self._files, self._config
        head = self._head()
        if self._is_encoder:
            architecture = self._family + (_CLASSIFIER if head.get("has_classifier") else "Model")
            self._check_encoder(has_classifier=head.get("has_classifier", False))
        else:
            architecture = f"{self._family}ForCausalLM"
        return PoolingConfig(
            task=self._task,
            architecture=architecture,
            is_encoder=self._is_encoder or not config.get("is_causal", bool, True),
            **head,
            **(self._for_vectors() if self._task == "embed" else self._for_scores(head["size"])),
            has_token_types=self._family != "ModernBert" and self._is_encoder and self._num_token_types > 1,
            max_input_tokens=self._max_input_tokens(),
            max_positions=self._max_positions(),
            text=files.text if files else TextInputs(),
        )

    @property
    def _num_token_types(self) -> int:
        return self._config.size("type_vocab_size", 2)

    def _head(self) -> dict[str, Any]:
        """Return the fields that say what is pooled, and what is then made of it."""
        files, config = self._files, self._config
        if files and files.transformer_task == "feature-extraction":
            return self._modules(files)
        if self._task == "embed":
            is_causal = self._suffix == "ForCausalLM" and config.get("is_causal", bool, True)
            return {"modes": ("lasttoken" if is_causal else "mean",), "size": config.size("hidden_size")}
        if not self._is_encoder and (tokens := self._score_tokens()):
            return {"modes": ("lasttoken",), **tokens}
        if self._suffix != _CLASSIFIER:
            raise StartupError(f"{self._family}{self._suffix} has no weights that give scores.")
        mode = config.get("classifier_pooling", str, "cls") if self._is_encoder else "lasttoken"
        size = len(config.get("id2label", dict, {})) or config.size("num_labels", 2)
        return {"modes": (mode,), "has_classifier": True, "size": size}

    def _modules(self, files: SentenceFiles) -> dict[str, Any]:
        size = self._config.size("hidden_size") * len(files.modes)
        for layer in files.layers:
            if layer.num_inputs != size:
                given = f"takes {layer.num_inputs} numbers, and is given {size}"
                raise StartupError(f"The module in {self._folder / layer.folder} {given}.")
            size = layer.num_outputs
        size = min(size, files.truncate_dim or size) if self._task == "embed" else size
        return {"modes": files.modes, "layers": tuple(files.layers), "size": size}

    def _score_tokens(self) -> dict[str, Any]:
        """Return the fields of a decoder that scores by its logits, or none if it has a classifier."""
        files, config = self._files, self._config
        baseline: int | None = None
        if words := config.items("classifier_from_token", str):
            config.require("method", "from_2_way_softmax", "no_post_processing")
            ids = self._token_ids(words)
            if config.get("method", str, "from_2_way_softmax") == "from_2_way_softmax":
                if len(ids) != 2:
                    raise StartupError("`classifier_from_token` must have the tokens for no and for yes.")
                baseline, *ids = ids
        elif files and files.true_token_id is not None:
            baseline, ids = files.false_token_id, [files.true_token_id]
        elif self._suffix == "ForCausalLM":
            baseline, *ids = self._token_ids(("no", "yes"))
        else:
            return {}
        if not all(0 <= each < config.size("vocab_size") for each in (*ids, baseline or 0)):
            raise StartupError("The tokens that give this model's scores are not in its vocabulary.")
        return {"score_token_ids": tuple(ids), "baseline_token_id": baseline, "size": len(ids)}

    def _token_ids(self, words: tuple[str, ...]) -> list[int]:
        tokenizer = read_json(self._folder / "tokenizer.json")
        vocabulary = tokenizer.get("model", {}).get("vocab") or read_json(self._folder / "vocab.json")
        if isinstance(vocabulary, list):  # Unigram's has pieces with their scores.
            vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
        vocabulary |= {each["content"]: each["id"] for each in tokenizer.get("added_tokens", ())}
        if missing := [word for word in words if word not in vocabulary]:
            raise StartupError(
                f"Scores are to come from the token {missing[0]!r}, which the tokenizer lacks. "
                "Name others in `classifier_from_token` of --hf-overrides."
            )
        return [vocabulary[word] for word in words]

    def _for_vectors(self) -> dict[str, Any]:
        files = self._files
        return {
            "activation": "normalize",
            "uses_activation": bool(files and files.normalizes),
            "allowed_dimensions": self._config.items("matryoshka_dimensions", int),
            "similarity": files.similarity if files else "cosine",
        }

    def _for_scores(self, size: int) -> dict[str, Any]:
        config = self._config
        if self._files and self._files.normalizes:
            Fields(str(self._folder / MODULES_FILE), {}).refuse("the module Normalize in a cross-encoder")
        path = (
            (self._files and self._files.score_activation)
            or config.nested("sentence_transformers").get("activation_fn", str, None)
            or config.get("sbert_ce_default_activation_function", str, None)
        )
        if path and torch_class(path) not in _SCORE_ACTIVATIONS:
            raise StartupError(f"The model's scores go through {path}, which Tercet does not support.")
        # With several labels, sentence-transformers would leave logits where vLLM gives probabilities.
        default = _PROBLEM_ACTIVATIONS.get(config.get("problem_type", str, ""), "softmax")
        names = config.nested("id2label")
        has_names = len(names.values) == size
        return {
            "activation": torch_class(path).lower() if path else "sigmoid" if size == 1 else default,
            "labels": tuple(
                str(names.values.get(str(i), i)) if has_names else f"LABEL_{i}" for i in range(size)
            ),
        }

    def _check_encoder(self, *, has_classifier: bool) -> None:
        """Refuse the settings that vLLM's classes overlook."""
        config = self._config
        config.require("position_embedding_type", "absolute")
        if has_classifier and self._family == "ModernBert":
            config.require("classifier_activation", "gelu")
            config.require("classifier_pooling", "cls", "mean")
        if config.get("is_decoder", bool, False):
            config.refuse("`is_decoder`")

    def _max_positions(self) -> int | None:
        if not self._is_encoder:
            return None
        positions = self._config.size("max_position_embeddings")
        # RoBERTa counts its positions on from the id of its padding token.
        return (
            positions - self._config.get("pad_token_id", int, 1) - 1
            if "Roberta" in self._family
            else positions
        )

    def _max_input_tokens(self) -> int | None:
        if self._files and self._files.max_seq_length:
            return self._files.max_seq_length
        limit = read_json(self._folder / "tokenizer_config.json").get("model_max_length")
        return int(limit) if isinstance(limit, int | float) and 1 <= limit < 2**31 else None  # Or it is 1e30.


def _with_pooler_config(pooling: PoolingConfig, given: Fields) -> PoolingConfig:
    given.allow_only(
        ("pooling_type", "seq_pooling_type", "use_activation", "normalize", "dimensions", "task")
    )
    given.require("task", pooling.task)
    for name in ("pooling_type", "seq_pooling_type"):
        given.require(name, *_POOLING_TYPES)
        if pooling_type := given.get(name, str, None):
            if len(pooling.modes) > 1:
                given.refuse(f"`{name}` for a model that joins several poolings")
            pooling = replace(pooling, modes=(_POOLING_TYPES[pooling_type],))
    if dimensions := given.size("dimensions", 0):
        try:
            check_dimensions(dimensions, pooling)
        except ValueError as error:
            raise StartupError(f"--pooler-config: {error}.") from None
    uses_activation = given.get("use_activation", bool, given.get("normalize", bool, pooling.uses_activation))
    return replace(pooling, dimensions=dimensions, uses_activation=uses_activation)
