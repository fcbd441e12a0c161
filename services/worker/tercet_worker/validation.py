"""Checks of a new sequence. JAX clamps a bad index silently, so none may reach the device."""

import math
from collections.abc import Sequence

from tercet.v1 import worker_pb2
from tercet_serving.protocol import MAX_BIAS_ENTRIES, MAX_LOGPROBS, MAX_STOP_TOKEN_IDS
from tercet_worker.capacity import Capacity
from tercet_worker.errors import ProtocolError

# Open ends are closed here, since an extreme but valid value can round to them in float32.
_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, math.inf),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}
_MAX_BIAS = 100


def check_new_sequence(new: worker_pb2.NewSequence, capacity: Capacity) -> None:
    try:
        _check_range("the number of token_ids", len(new.token_ids), 1, capacity.max_model_len)
        _check_range("num_prompt_tokens", new.num_prompt_tokens, 1, len(new.token_ids))
        _check_range("num_computed_tokens", new.num_computed_tokens, 0, len(new.token_ids) - 1)
        _check_token_ids("token_ids", new.token_ids, capacity.vocab_size)
        _check_sampling(new.sampling, capacity.vocab_size)
    except ProtocolError as error:
        raise ProtocolError(f"sequence {new.sequence_id}: {error}") from None


def _check_sampling(params: worker_pb2.SamplingParams, vocab_size: int) -> None:
    for name, (lowest, highest) in _RANGES.items():
        _check_range(name, getattr(params, name), lowest, highest)
    _check_range("the number of stop_token_ids", len(params.stop_token_ids), 0, MAX_STOP_TOKEN_IDS)
    _check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)
    _check_range("the number of bias_token_ids", len(params.bias_token_ids), 0, MAX_BIAS_ENTRIES)
    _check_token_ids("bias_token_ids", params.bias_token_ids, vocab_size)
    if not len(set(params.bias_token_ids)) == len(params.bias_token_ids) == len(params.bias_values):
        raise ProtocolError("bias_token_ids must be distinct, with one of bias_values for each")
    for value in params.bias_values:
        _check_range("each of bias_values", value, -_MAX_BIAS, _MAX_BIAS)


def _check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int) -> None:
    _check_range(f"each of {name}", max(token_ids, default=0), 0, vocab_size - 1)


def _check_range(name: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise ProtocolError(f"{name} must be from {lowest} to {highest}, not {value}")
