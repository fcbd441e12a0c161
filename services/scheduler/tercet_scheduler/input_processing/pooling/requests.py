"""Checks that a pooling request suits the model, and reads its options."""

from dataclasses import dataclass

from tercet.v1 import inference_pb2 as pb
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.params import PoolingParams, check_dimensions
from tercet_scheduler import limits
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import RequestError, bad_field, invalid
from tercet_scheduler.input_processing.pooling.formats import Truncation
from tercet_scheduler.input_processing.validation import check_size

type PairsRequest = pb.ScoreRequest | pb.RerankRequest
type PoolingRequest = pb.EmbedRequest | pb.ClassifyRequest | PairsRequest


@dataclass(frozen=True, kw_only=True)
class PoolingTask:
    """What one request asks of the model."""

    config: PoolingConfig
    field: str  # The list that errors about the whole request name.
    num_inputs: int
    num_queries: int  # If the model embeds queries and documents apart, so many inputs come first. Else 0.
    width: int  # The numbers in each input's value.
    params: PoolingParams
    truncation: Truncation
    may_truncate: bool  # If not, an input that needs it is refused.


def wrong_call(model: ServedModel, wanted: str) -> RequestError:
    """Build the refusal of a call that the model cannot answer. It names those that it can."""
    scoring = "/v1/rerank and /score (on gRPC, "
    if (config := model.pooling) is None:
        does = "generates text. Embeddings and scores need a cell that serves a pooling model"
    elif config.task == "embed":
        does = f"gives embeddings. Use /v1/embeddings, {scoring}Embed, Rerank and Score)"
    elif config.size == 1:
        does = f"gives a score. Use /classify, {scoring}Classify, Rerank and Score)"
    else:
        does = f"gives a score for each of {config.size} labels. Use /classify (on gRPC, Classify)"
    return invalid("model", f"model cannot {wanted}, since it {does}")


def read_task(request: PoolingRequest, model: ServedModel) -> PoolingTask:
    config, options = _check_model(request, model), request.options
    check_size("options.request_id", len(options.request_id), limits.MAX_LABEL_CHARS, "characters")
    check_size("options.cache_salt", len(options.cache_salt), limits.MAX_LABEL_CHARS, "characters")
    check_size("options.instruction", len(options.instruction), limits.MAX_INSTRUCTION_CHARS, "characters")
    may_truncate, num_queries = options.HasField("truncate_prompt_tokens"), 0
    if isinstance(request, pb.EmbedRequest | pb.ClassifyRequest):
        field, num_inputs = "prompts", _count("prompts", len(request.prompts))
    else:
        field, num_inputs = "documents", _count("documents", len(request.documents))
        count = _count_queries(request)
        num_queries = count if config.task == "embed" else 0
        may_truncate |= request.max_tokens_per_doc > 0
    dimensions = _dimensions(request, config)
    return PoolingTask(
        config=config,
        field=field,
        num_inputs=num_queries + num_inputs,
        num_queries=num_queries,
        width=dimensions or config.size,
        params=PoolingParams(
            dimensions, options.use_activation if options.HasField("use_activation") else None
        ),
        truncation=_truncation(options, model.max_sequence_len),
        may_truncate=may_truncate,
    )


def _check_model(request: PoolingRequest, model: ServedModel) -> PoolingConfig:
    config = model.pooling
    if isinstance(request, pb.EmbedRequest):
        wanted, is_able = "embed", config and config.task == "embed"
    elif isinstance(request, pb.ClassifyRequest):
        wanted, is_able = "classify", config and config.task == "classify"
    else:
        wanted, is_able = "score pairs of texts", config and (config.task == "embed" or config.size == 1)
    if not (config and is_able):
        raise wrong_call(model, wanted)
    return config


def _count(field: str, count: int) -> int:
    if not count:
        raise bad_field(field, "is empty, but a request needs at least 1")
    check_size(field, count, limits.MAX_POOLED_INPUTS, "entries")
    return count


def _count_queries(request: PairsRequest) -> int:
    """Validate the fields that only a request with pairs has, and return its number of queries."""
    for name in ("max_tokens_per_query", "max_tokens_per_doc", "top_n"):
        if (value := getattr(request, name, 0)) < 0:
            raise bad_field(name, f"is {value}, but must be positive, or 0 for no limit")
    count = len(request.queries) if isinstance(request, pb.ScoreRequest) else 1
    if count not in (1, len(request.documents)):
        cause = f"must have 1, or one for each of the {len(request.documents)} documents"
        raise bad_field("queries", f"has {count} entries, but {cause}")
    return count


def _dimensions(request: PoolingRequest, config: PoolingConfig) -> int:
    if not (isinstance(request, pb.EmbedRequest) and request.HasField("dimensions")):
        return config.dimensions
    try:
        check_dimensions(request.dimensions, config)
    except ValueError as error:
        raise invalid("dimensions", str(error)) from None
    return request.dimensions


def _truncation(options: pb.PoolingOptions, context: int) -> Truncation:
    keep = options.truncate_prompt_tokens if options.HasField("truncate_prompt_tokens") else -1
    if keep != -1 and not 1 <= keep <= context:
        raise bad_field("options.truncate_prompt_tokens", f"is {keep}, but must be -1 or from 1 to {context}")
    if (side := options.truncation_side) not in pb.TruncationSide.values():
        raise bad_field("options.truncation_side", f"is {side}, which is not a TruncationSide")
    return Truncation(context if keep == -1 else keep, cuts_left=side == pb.TRUNCATION_SIDE_LEFT)
