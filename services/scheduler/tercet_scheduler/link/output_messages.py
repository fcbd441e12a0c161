"""Translates the engine's outputs, errors and model to and from the messages of the link."""

import time
from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, chain, pairwise

from tercet.v1 import front_pb2, worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_scheduler.core.inputs.images import Tower
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.engine.interface import (
    EngineOutput,
    Failure,
    LoraLimits,
    PhaseChange,
    Preemption,
    Score,
    ServedModel,
    TokenOutput,
)
from tercet_scheduler.engine.request_state import RequestState
from tercet_scheduler.engine.step_messages import decode_scores
from tercet_scheduler.errors import Reason, RequestError

# The fields that a ServedModel and a CellModel hold alike.
_PLAIN_MODEL_FIELDS = (
    *("architecture", "vocab_size", "max_model_len", "kv_cache_tokens", "head_kind"),
    *("takes_new_weights", "max_logprobs"),
)


def encode_output(output: EngineOutput, id_offset: int) -> front_pb2.JoinResponse:
    message = front_pb2.JoinResponse()
    event = message.events.add(request_id=output.request_id - id_offset)
    if isinstance(output, TokenOutput):
        own = event.output
        own.token_ids.extend(output.token_ids)
        own.num_cached_tokens, own.finished = output.num_cached_tokens, output.finished
        _encode_scores(output.scores, own.scores)
        _encode_scores(output.prompt_scores, own.prompt_scores)
        if output.value is not None:
            own.value = output.value
    elif isinstance(output, PhaseChange):
        event.phase.phase, event.phase.worker, event.phase.at = (
            output.phase.value,
            output.worker,
            time.monotonic(),
        )
    elif isinstance(output, Failure):
        event.failure.CopyFrom(encode_error(output.error))
    else:
        event.was_preempted = True
    return message


def decode_output(event: front_pb2.SchedulerEvent, clock_offset: float) -> EngineOutput:
    """`clock_offset` turns the scheduler's monotonic time into this process's."""
    match event.WhichOneof("body"):
        case "output":
            own = event.output
            return TokenOutput(
                event.request_id,
                own.token_ids[:],
                decode_scores(own.scores) if own.HasField("scores") else (),
                decode_scores(own.prompt_scores) if own.HasField("prompt_scores") else (),
                own.num_cached_tokens,
                own.finished,
                own.value if own.HasField("value") else None,
            )
        case "phase":
            entered = event.phase
            return PhaseChange(
                event.request_id, Phase(entered.phase), entered.worker, entered.at + clock_offset
            )
        case "failure":
            return Failure(event.request_id, decode_error(event.failure))
        case _:
            return Preemption(event.request_id)


def encode_tokens(states: Collection[RequestState], id_offset: int, batch: front_pb2.TokenBatch) -> None:
    """Take each request's new tokens. This runs for every stream, so it makes no object that it can avoid."""
    runs = list(map(RequestState.take_tokens, states))
    batch.request_ids.extend([state.request_id - id_offset for state in states])
    batch.counts.extend(list(map(len, runs)))
    batch.token_ids = b"".join(runs)


def decode_tokens(batch: front_pb2.TokenBatch) -> Iterator[TokenOutput]:
    token_ids, bounds = array("I", batch.token_ids).tolist(), pairwise(accumulate(batch.counts[:], initial=0))
    for request_id, (start, end) in zip(batch.request_ids[:], bounds, strict=True):
        if start < end:  # A sequence that is being recomputed has steps with no token.
            yield TokenOutput(request_id, token_ids[start:end], (), (), 0, False)


def encode_error(error: RequestError) -> front_pb2.RequestFailure:
    message = error.message.encode(errors="surrogatepass")
    return front_pb2.RequestFailure(
        reason=error.reason.name, message=message, field=error.field, code=error.code
    )


def decode_error(failure: front_pb2.RequestFailure) -> RequestError:
    message = failure.message.decode(errors="surrogatepass")
    return RequestError(Reason[failure.reason], message, failure.field, failure.code)


def encode_model(model: ServedModel) -> front_pb2.CellModel:
    message = front_pb2.CellModel(
        input_kinds=model.input_kinds,
        pooling=model.pooling.encode() if model.pooling else b"",
        tower=worker_pb2.TowerInfo(**model.tower._asdict()) if model.tower else None,
        **{name: getattr(model, name) for name in _PLAIN_MODEL_FIELDS},
    )
    if lora := model.lora_limits:
        message.lora_limits.max_rank = lora.max_rank
        for name, (num_inputs, num_outputs) in lora.targets.items():
            message.lora_limits.targets.add(name=name, num_inputs=num_inputs, num_outputs=num_outputs)
    return message


def decode_model(message: front_pb2.CellModel) -> ServedModel:
    targets = {each.name: (each.num_inputs, each.num_outputs) for each in message.lora_limits.targets}
    tower = Tower(*(getattr(message.tower, name) for name in Tower._fields))
    return ServedModel(
        lora_limits=LoraLimits(message.lora_limits.max_rank, targets) if targets else None,
        input_kinds=tuple(message.input_kinds),
        pooling=PoolingConfig.decode(message.pooling) if message.pooling else None,
        tower=tower if message.HasField("tower") else None,
        **{name: getattr(message, name) for name in _PLAIN_MODEL_FIELDS},
    )


def _encode_scores(scores: Sequence[Score], message: worker_pb2.Logprobs) -> None:
    if scores:
        logprobs, ranks, top_token_ids, top_logprobs = zip(*scores, strict=True)
        message.logprobs.extend(logprobs)
        message.ranks.extend(ranks)
        message.top_token_ids.extend(list(chain.from_iterable(top_token_ids)))
        message.top_logprobs.extend(list(chain.from_iterable(top_logprobs)))
