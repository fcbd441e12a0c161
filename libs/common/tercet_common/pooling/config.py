"""What a pooling model computes. A worker reads it from the checkpoint, and sends it in its handshake."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

type Task = Literal["embed", "classify"]

# By sentence-transformers' names.
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


@dataclass(frozen=True, kw_only=True)
class HeadLayer:
    """A Dense or LayerNorm module of sentence-transformers, which follows the pooling."""

    kind: Literal["dense", "layer_norm"]
    folder: str  # Within the checkpoint's. It has the layer's weights.
    num_inputs: int
    num_outputs: int
    has_bias: bool = True
    activation: str = "Identity"  # A class of torch.nn.
    has_residual: bool = False


@dataclass(frozen=True, kw_only=True)
class TextInputs:
    """How sentence-transformers turns text into this model's tokens. Workers only pass it on."""

    prompts: Mapping[str, str] = field(default_factory=dict)  # What goes before a text, by name.
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # If not, a prompt's tokens are `PoolingParams.num_skipped_tokens`.
    lowers_case: bool = False  # Before the tokenizer's own normalizer.
    # The keywords for the chat template, or None if texts do not go through it.
    chat_template_kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """Hidden states are pooled, go through any classifier or `layers`, and then through the activation."""

    task: Task
    architecture: str  # The class of vLLM's that is built. config.json may name another of its family.
    is_encoder: bool  # It attends in both directions, and has no KV cache.
    modes: tuple[str, ...]  # Out of MODES. Their results are joined in this order.
    has_classifier: bool = False  # The model's class has the layers that give scores.
    layers: tuple[HeadLayer, ...] = ()
    # If there are any, the scores are the LM head's logits of these, less that of any baseline.
    score_token_ids: tuple[int, ...] = ()
    baseline_token_id: int | None = None
    size: int  # The numbers in a result. For a vector, any further ones are dropped after the activation.
    labels: tuple[str, ...] = ()  # One for each score.
    activation: Literal["normalize", "softmax", "sigmoid", "tanh", "identity"]
    uses_activation: bool = True  # This and the next are the defaults of `PoolingParams`.
    dimensions: int = 0
    allowed_dimensions: tuple[int, ...] = ()  # If there are none, any up to `size` are.
    similarity: str = "cosine"  # How two vectors compare: cosine, dot, euclidean or manhattan.
    has_token_types: bool = False
    max_input_tokens: int | None = None  # The default of --max-model-len. None is the model's context.
    max_positions: int | None = None  # An encoder's context.
    text: TextInputs = field(default_factory=TextInputs, hash=False)

    @property
    def can_split(self) -> bool:
        """Whether an input may be computed in chunks, and so begin from the prefix cache."""
        return not self.is_encoder and self.modes == ("lasttoken",)

    @property
    def description(self) -> str:
        noun = "score" if self.task == "classify" else "dimension"
        pooled = f"{self.size} {noun}{'s' if self.size > 1 else ''} by {' and '.join(self.modes)} pooling"
        is_plain = self.activation == "identity" or not self.uses_activation
        return pooled if is_plain else f"{pooled}, then {self.activation}"

    def encode(self) -> bytes:
        return json.dumps(asdict(self), sort_keys=True).encode()

    @classmethod
    def decode(cls, encoded: bytes) -> Self:
        """Undo `encode`. Raises ValueError."""
        try:
            values = json.loads(encoded)
            values["layers"] = [HeadLayer(**each) for each in values["layers"]]
            values["text"] = TextInputs(**values["text"])
            fields: dict[str, Any] = {
                name: tuple(value) if isinstance(value, list) else value for name, value in values.items()
            }
            return cls(**fields)
        except (KeyError, TypeError, RecursionError) as error:
            raise ValueError(repr(error)) from error
