"""The replies of the /render routes, in the shape of vLLM's GenerateRequest.

A router reads the token ids and the images' hashes, and looks them up among the KV events that it has seen.
"""

from typing import Any, NotRequired, TypedDict

from tercet.v1 import inference_pb2 as pb
from tercet_common.inputs.span_data import IMAGE
from tercet_scheduler.core import kinds
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.input_processing.prompts import Prompt
from tercet_scheduler.input_processing.sampling_params import RequestOptions, has_seed
from tercet_scheduler.request_handler import PreparedRequest

_FLOAT_FIELDS = (
    "temperature",
    "top_p",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


class Placeholder(TypedDict):
    offset: int
    length: int
    is_embed: list[bool] | None  # Which positions take the image's features, unless all do.


class ImageFeatures(TypedDict):
    mm_hashes: dict[str, list[str]]
    mm_placeholders: dict[str, list[Placeholder]]


class RenderedRequest(TypedDict):
    request_id: str
    token_ids: list[int]
    features: ImageFeatures | None
    sampling_params: dict[str, Any]
    model: str | None
    stream: bool
    cache_salt: NotRequired[str]
    priority: int


def describe_prompts(
    request: pb.GenerateRequest, prepared: PreparedRequest, *, stream: bool
) -> list[RenderedRequest]:
    prompts, options, model = prepared
    shared = _sampling_params(request, options)
    replies = []
    for index, prompt in enumerate(prompts):
        reply = RenderedRequest(
            request_id=request.request_id if len(prompts) == 1 else f"{request.request_id}-{index}",
            token_ids=list(prompt.token_ids),
            features=_features(prompt, model) if prompt.spans else None,
            sampling_params=shared | {"max_tokens": max(1, min(options.max_tokens, prompt.room))},
            model=request.model or None,
            stream=stream,
            priority=request.priority,
        )
        if request.cache_salt:
            reply["cache_salt"] = request.cache_salt
        replies.append(reply)
    return replies


def _sampling_params(request: pb.GenerateRequest, options: RequestOptions) -> dict[str, Any]:
    """The options with the cell's defaults filled in. Grammars and other masks are left out."""
    sampling = options.sampling
    bias = zip(sampling.bias_token_ids, sampling.bias_values, strict=True)
    return {
        **{name: _shortest(getattr(sampling, name)) for name in _FLOAT_FIELDS},
        "n": options.n,
        "seed": request.seed if has_seed(request) else None,
        "top_k": sampling.top_k,
        "min_tokens": sampling.min_tokens,
        "logit_bias": {str(token_id): _shortest(value) for token_id, value in bias} or None,
        "logprobs": sampling.logprobs if sampling.HasField("logprobs") else None,
        "prompt_logprobs": sampling.prompt_logprobs if sampling.HasField("prompt_logprobs") else None,
        "stop": options.stop,
        "stop_token_ids": sorted(options.stop_token_ids),
        "ignore_eos": options.ignore_eos,
        "include_stop_str_in_output": options.include_stop,
        "skip_special_tokens": options.skip_special_tokens,
    }


def _shortest(value: float) -> float:
    """Drop the digits that float32 added, as in 0.699999988 for 0.7."""
    return float(f"{value:.7g}")


def _features(prompt: Prompt, model: ServedModel) -> ImageFeatures:
    """An image's hash is the one in the `extra_keys` of its blocks' events."""
    return ImageFeatures(
        mm_hashes={IMAGE: [kinds.INPUTS[IMAGE].content_hash(span).hex() for span in prompt.spans]},
        mm_placeholders={IMAGE: [_placeholder(prompt, span, model) for span in prompt.spans]},
    )


def _placeholder(prompt: Prompt, span: InputSpan, model: ServedModel) -> Placeholder:
    assert model.tower is not None
    token_ids = prompt.token_ids[span.start : span.start + span.length]
    is_feature = [each == model.tower.feature_token_id for each in token_ids]
    return Placeholder(
        offset=span.start, length=span.length, is_embed=None if all(is_feature) else is_feature
    )
