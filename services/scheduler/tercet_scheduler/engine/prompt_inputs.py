"""Checks the spans of a request against the model, hashes them, and finds the views of its images."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from tercet.v1 import worker_pb2
from tercet_common.inputs.span_data import IMAGE
from tercet_scheduler.core import kinds
from tercet_scheduler.core.inputs import HashedSpan
from tercet_scheduler.core.inputs.images import Tower, View, find_views
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.interface import EngineRequest, ServedModel
from tercet_scheduler.errors import Reason, RequestError

logger = logging.getLogger(__name__)

_MOST_UNREMARKED_STEPS = 16


class PromptInputs(NamedTuple):
    spans: tuple[HashedSpan, ...] = ()
    views: tuple[View, ...] = ()


def check_processor(info: worker_pb2.WorkerInfo, options: str) -> None:
    """Refuse a worker that would cut an image into other features than the scheduler counts."""
    if info.HasField("tower") and (own := info.tower.processor_options) != options:
        raise ProtocolError(f"its --mm-processor-kwargs is {own[:200]} and the scheduler's is {options}")


def warn_of_slow_views(tower: Tower | None, step_tokens: int) -> None:
    """Some processors, such as Qwen's, keep a photo at its full size by default."""
    if tower and (steps := tower.cost(tower.max_view_features) // step_tokens) > _MOST_UNREMARKED_STEPS:
        logger.warning(
            "the largest image, of %d tokens, takes as long to encode as about %d full steps, and streams "
            "wait for it; a lower max_pixels or size in --mm-processor-kwargs shortens that",
            tower.max_view_features,
            steps,
        )


def read_inputs(requests: Sequence[EngineRequest], model: ServedModel) -> list[PromptInputs]:
    """Return each request's. The choices of one prompt follow each other, and share the work."""
    inputs: list[PromptInputs] = []
    last_prompt = None
    for request in requests:
        prompt = request.spans and (request.spans, request.prompt_token_ids, request.cache_salt)
        inputs.append(inputs[-1] if prompt == last_prompt else _read(request, model))
        last_prompt = prompt
    return inputs


def _read(request: EngineRequest, model: ServedModel) -> PromptInputs:
    spans = []
    for span in request.spans:
        if span.kind not in model.input_kinds:
            raise RequestError(Reason.INVALID, f"this model takes no input of kind {span.kind!r}")
        kind = kinds.INPUTS[span.kind]
        spans.append(HashedSpan(span, kind.content_hash(span), kind))
    images = [each for each in spans if each.span.kind == IMAGE]
    if not (images and model.tower):
        return PromptInputs(tuple(spans))
    views = tuple(find_views(images, request.prompt_token_ids, request.cache_salt, model.tower))
    _check_views(views, len(images), model.tower)
    return PromptInputs(tuple(spans), views)


def _check_views(views: Sequence[View], num_images: int, tower: Tower) -> None:
    are_whole = all(view.num_features == tower.view_features for view in views) or not tower.view_features
    if not are_whole or len({view.image.number for view in views}) < num_images:
        message = "the model's processor and its config.json disagree on an image's token or their number"
        raise RequestError(Reason.INVALID, message)
    for view in views:
        if view.num_features > tower.max_view_features:
            raise RequestError(
                Reason.INVALID,
                f"image {view.image.number} of the prompt takes {view.num_features} tokens, "
                f"but the limit is {tower.max_view_features}",
            )
