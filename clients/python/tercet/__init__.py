"""Client for Tercet, an LLM inference service. Replies are the messages of `tercet.v1.inference_pb2`."""

from tercet._clients import AsyncClient, Client
from tercet._errors import TercetError
from tercet._options import (
    ChatOptions,
    ClassifyOptions,
    EmbedOptions,
    GenerateOptions,
    RerankOptions,
    ResumedChoice,
    ScoreOptions,
    StructuredOutputs,
    TokenizeOptions,
)
from tercet._streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "ChatOptions",
    "ClassifyOptions",
    "Client",
    "EmbedOptions",
    "GenerateOptions",
    "RerankOptions",
    "ResumedChoice",
    "ScoreOptions",
    "Stream",
    "StructuredOutputs",
    "TercetError",
    "TokenizeOptions",
]
