"""A sequence's sampling parameters: checked, and turned once into the forms that the programs take."""

import math
from collections import abc
from typing import Any, cast

import jax
import numpy as np
from jax import lax
from numpy.typing import DTypeLike, NDArray

from tercet.v1 import worker_pb2
from tercet_common.protocol import (
    DEFAULT_MAX_LOGPROBS,
    MAX_BIAS_ENTRIES,
    MAX_LOGPROB_TOKEN_IDS,
    MAX_STOP_TOKEN_IDS,
)
from tercet_kernels.sampling import NO_TOKEN, RowOptions, SeqSlotState
from tercet_kernels.sampling.options import GREEDY_TEMPERATURE, IN_PROMPT, PER_OUTPUT
from tercet_runtime.execution.packing import Int32Array
from tercet_worker.errors import ProtocolError
from tercet_worker.sequences import Sequence
from tercet_worker.validation import check_range, check_token_ids

_MAX_INT32 = 2**31 - 1
_MAX_BIAS = 100
# Open ends are closed here, since an extreme but valid value can round to them in float32.
_RANGES = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0, math.inf),
}

_FIRST_FLOAT = RowOptions._fields.index("temperature")
# One row's options on the host. Every field is one word wide, so a row travels as int32.
_OPTION_DTYPES = {
    **dict.fromkeys(RowOptions._fields[:_FIRST_FLOAT], np.int32),
    **dict.fromkeys(("seed_high", "seed_low", "choice"), np.uint32),
    **dict.fromkeys(RowOptions._fields[_FIRST_FLOAT:], np.float32),
}
_OPTIONS_RECORD = np.dtype(list(_OPTION_DTYPES.items()))


class SampledSequence(Sequence):
    def __init__(
        self,
        new: worker_pb2.NewSequence,
        seq_slot: int,
        vocab_size: int,
        max_logprobs: int = DEFAULT_MAX_LOGPROBS,
    ) -> None:
        _check(new, vocab_size)
        _check_logprobs(new.sampling, max_logprobs)
        super().__init__(new, seq_slot)
        params = self.params
        self.end_token_ids = list(new.end_token_ids)
        self.options = row_options(params, seq_slot, new.num_prompt_tokens)
        has_penalty = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
        bans_stops = params.min_tokens and params.stop_token_ids
        self.has_head_state = bool(has_penalty or params.bias_token_ids or bans_stops)
        self.needs_full_sampler = params.temperature >= GREEDY_TEMPERATURE or self.has_head_state
        self.logprobs = params.logprobs if params.HasField("logprobs") else None
        self.logprob_token_ids = list(params.logprob_token_ids)
        self.read_until = new.num_prompt_tokens - 1 if params.HasField("prompt_logprobs") else 0

    def slot_state(self, vocab_size: int) -> SeqSlotState:
        """The sampler's state for its seq slot, on the host. It counts output from before a preemption."""
        occurrences = np.zeros((1, vocab_size), np.int32)
        occurrences[0, self.token_ids[: self.num_prompt_tokens]] = IN_PROMPT
        np.add.at(occurrences[0], self.token_ids[self.num_prompt_tokens :], PER_OUTPUT)
        biases = sorted(zip(self.params.bias_token_ids, self.params.bias_values, strict=True))
        rows: tuple[Any, ...] = (
            occurrences,
            _padded_row([token_id for token_id, _ in biases], MAX_BIAS_ENTRIES, np.int32),
            _padded_row([value for _, value in biases], MAX_BIAS_ENTRIES, np.float32),
            _padded_row(sorted(self.params.stop_token_ids), MAX_STOP_TOKEN_IDS, np.int32),
        )
        return SeqSlotState(*rows)


def sampled(sequence: Sequence) -> SampledSequence:
    """Narrow the type of a sequence that the sampling head made."""
    return cast(SampledSequence, sequence)


def row_options(params: worker_pb2.SamplingParams, seq_slot: int, num_prompt_tokens: int) -> Int32Array:
    """Pack a sequence's `RowOptions`. Each step fills in the position and the draft."""
    options = {
        "seq_slot": seq_slot,
        "position": 0,
        "draft": NO_TOKEN,
        "seed_high": params.seed >> 32,
        "seed_low": params.seed & 0xFFFFFFFF,
        "top_k": min(params.top_k, _MAX_INT32),
        "num_biases": len(params.bias_token_ids),
        "num_stop_ids": len(params.stop_token_ids) if params.min_tokens else 0,
        "first_stop_position": min(num_prompt_tokens + params.min_tokens, _MAX_INT32),
    }
    values = tuple(options[name] if name in options else getattr(params, name) for name in _OPTION_DTYPES)
    return np.array([values], _OPTIONS_RECORD).view(np.int32)


def unpack_options(packed: jax.Array) -> RowOptions:
    """Unpack int32 [rows, fields], inside a program."""
    columns = enumerate(_OPTION_DTYPES.values())
    return RowOptions(*(lax.bitcast_convert_type(packed[:, column], dtype) for column, dtype in columns))


def _check(new: worker_pb2.NewSequence, vocab_size: int) -> None:
    params = new.sampling
    for name, (lowest, highest) in _RANGES.items():
        check_range(name, getattr(params, name), lowest, highest)
    for name, token_ids, most in (
        ("end_token_ids", new.end_token_ids, MAX_STOP_TOKEN_IDS),
        ("stop_token_ids", params.stop_token_ids, MAX_STOP_TOKEN_IDS),
        ("bias_token_ids", params.bias_token_ids, MAX_BIAS_ENTRIES),
        ("logprob_token_ids", params.logprob_token_ids, MAX_LOGPROB_TOKEN_IDS),
    ):
        check_range(f"the number of {name}", len(token_ids), 0, most)
        check_token_ids(name, token_ids, vocab_size)
    if not len(set(params.bias_token_ids)) == len(params.bias_token_ids) == len(params.bias_values):
        raise ProtocolError("bias_token_ids must be distinct, with one of bias_values for each")
    for value in params.bias_values:
        check_range("each of bias_values", value, -_MAX_BIAS, _MAX_BIAS)


def _check_logprobs(params: worker_pb2.SamplingParams, max_alternatives: int) -> None:
    check_range("prompt_logprobs", params.prompt_logprobs, 0, max_alternatives)
    if not params.logprob_token_ids:
        check_range("logprobs", params.logprobs, 0, max_alternatives)
    elif params.logprobs != len(params.logprob_token_ids):
        raise ProtocolError("logprobs must be the number of logprob_token_ids")


def _padded_row(values: abc.Sequence[float], width: int, dtype: DTypeLike) -> NDArray[Any]:
    row = np.zeros((1, width), dtype)
    row[0, : len(values)] = values
    return row
