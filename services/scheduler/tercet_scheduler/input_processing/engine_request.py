"""Builds the engine's request for one choice."""

from tercet.v1 import worker_pb2
from tercet_scheduler.engine.interface import EngineRequest
from tercet_scheduler.input_processing.prompts import Prompt
from tercet_scheduler.input_processing.resuming import Resumed
from tercet_scheduler.input_processing.sampling_params import RequestOptions


def make_engine_request(
    request_id: int,
    index: int,
    prompt: Prompt,
    options: RequestOptions,
    resumed: Resumed | None,
    traceparent: str,
    *,
    check_only: bool,
) -> EngineRequest:
    # The choice is numbered within its prompt, so that its tokens do not depend on the other prompts.
    sampling = worker_pb2.SamplingParams(choice=index % options.n)
    sampling.MergeFrom(options.sampling)
    if resumed:
        sampling.ClearField("prompt_logprobs")  # They came with the first token.
    return EngineRequest(
        request_id=request_id,
        prompt_token_ids=prompt.token_ids,
        # The engine always samples a token. A choice that wants only its prompt discards it.
        max_tokens=max(1, min(options.max_tokens, prompt.room)),
        sampling=sampling,
        spans=prompt.spans,
        stop_token_ids=options.end_token_ids(constrained=prompt.grammar is not None),
        grammar=prompt.grammar,
        rules=prompt.rules,
        ignore_eos=options.ignore_eos,
        resumed_token_ids=resumed.token_ids if resumed and not resumed.finished else (),
        resumed_field=resumed.field if resumed else "",
        weight_version=options.weight_version,
        check_only=check_only,
        lora_name=options.lora_name,
        priority=options.priority,
        tenant=options.tenant,
        is_urgent=options.is_urgent,
        cache_salt=options.cache_salt,
        client_salt=options.client_salt,
        traceparent=traceparent,
    )
