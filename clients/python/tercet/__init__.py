"""Tercet, an LLM inference service, from Python.

`Client` calls a running cell, and replies with the messages of `tercet.v1.inference_pb2`. `LLM` starts a cell
of its own, and has the interface of vLLM's class of that name.
"""

from tercet._clients import AsyncClient, Client
from tercet._engine_args import EngineArgs
from tercet._errors import TercetError
from tercet._llm import LLM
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
from tercet.inputs import PromptType, TextPrompt, TokensPrompt
from tercet.lora.request import LoRARequest
from tercet.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tercet.pooling_params import PoolingParams
from tercet.private_cell import CellError
from tercet.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncClient",
    "AsyncStream",
    "CellError",
    "ChatOptions",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "ClassifyOptions",
    "Client",
    "CompletionOutput",
    "EmbedOptions",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "GenerateOptions",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "PromptType",
    "RequestOutput",
    "RerankOptions",
    "ResumedChoice",
    "SamplingParams",
    "ScoreOptions",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Stream",
    "StructuredOutputs",
    "StructuredOutputsParams",
    "TercetError",
    "TextPrompt",
    "TokenizeOptions",
    "TokensPrompt",
]
