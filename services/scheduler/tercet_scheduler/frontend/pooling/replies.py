"""The JSON of the pooling routes' replies, which are vLLM's, and the functions that write it."""

import base64
import time
from collections.abc import Sequence
from typing import Literal, NotRequired, TypedDict, cast

import orjson

from tercet_scheduler.frontend.openai.reply_types import Timing, Usage
from tercet_scheduler.output_processing.pooling_result import PoolingResult
from tercet_scheduler.telemetry.request_record import timing_fields

_VECTORS_AT_ONCE = 128  # orjson holds the GIL, for about a millisecond over these.


class Summary(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    system_fingerprint: str  # The version of the weights.
    usage: Usage
    timing: Timing
    truncated_inputs: int


class Embedding(TypedDict):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingList(Summary):
    data: list[Embedding]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassificationList(Summary):
    data: list[Classification]


class Score(TypedDict):
    index: int
    object: Literal["score"]
    score: float


class ScoreList(Summary):
    data: list[Score]


class DocumentText(TypedDict):
    text: str


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[DocumentText]


class Ranking(Summary):
    results: list[RankedDocument]


def write_embeddings(result: PoolingResult, *, as_base64: bool) -> bytes:
    """orjson reads NumPy's rows itself, and writes the fewest digits that give a float's bits back."""
    pieces = []
    for start in range(0, len(result.values), _VECTORS_AT_ONCE):
        rows = result.values[start : start + _VECTORS_AT_ONCE]
        vectors = [base64.b64encode(row.data).decode() for row in rows] if as_base64 else list(rows)
        items = [
            Embedding(index=i, object="embedding", embedding=each) for i, each in enumerate(vectors, start)
        ]
        pieces.append(orjson.Fragment(orjson.dumps(items, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]))
    return orjson.dumps({**_summary("embd", result), "data": pieces})


def write_classifications(result: PoolingResult) -> bytes:
    data = [
        Classification(index=index, label=label, probs=probs, num_classes=len(probs))
        for index, (label, probs) in enumerate(zip(result.labels(), result.values.tolist(), strict=True))
    ]
    return orjson.dumps(ClassificationList(**_summary("classify", result), data=data))


def write_scores(result: PoolingResult) -> bytes:
    data = [Score(index=i, object="score", score=score) for i, score in enumerate(result.scores().tolist())]
    return orjson.dumps(ScoreList(**_summary("score", result), data=data))


def write_ranking(result: PoolingResult, *, top_n: int, documents: Sequence[str]) -> bytes:
    """The reply repeats the `documents`, unless there are none."""
    results = [RankedDocument(index=index, relevance_score=score) for index, score in result.ranking(top_n)]
    for each in results if documents else ():
        each["document"] = DocumentText(text=documents[each["index"]])
    return orjson.dumps(Ranking(**_summary("score", result), results=results))


def _summary(id_prefix: str, result: PoolingResult) -> Summary:
    summary = result.summary
    return Summary(
        id=f"{id_prefix}-{summary.request_id}",
        object="list",
        created=int(time.time()),
        model=summary.model,
        system_fingerprint=summary.weight_version,
        usage=Usage(
            prompt_tokens=summary.usage.prompt_tokens,
            completion_tokens=0,
            total_tokens=summary.usage.prompt_tokens,
            prompt_tokens_details={"cached_tokens": summary.usage.cached_tokens},
        ),
        timing=cast(Timing, timing_fields(summary.timing)),
        truncated_inputs=summary.truncated_inputs,
    )
