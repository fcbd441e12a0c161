"""How `LLM.embed`, `LLM.classify` and `LLM.score` finish a result."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class PoolingParams:
    """The fields are the client's options of the same names. None takes the checkpoint's default."""

    use_activation: bool | None = None
    dimensions: int | None = None
