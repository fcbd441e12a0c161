"""Turns logits into tokens and logprobs, on the device. docs/sampling.md gives the rules."""

from tercet_kernels.sampling.draft_verification import NO_TOKEN, NOT_FINITE, is_last_kept, keep_agreeing
from tercet_kernels.sampling.logprobs import TokenScores, score_tokens
from tercet_kernels.sampling.options import RowOptions, SeqSlotState
from tercet_kernels.sampling.samplers import process_logits, sample_full, sample_greedy

__all__ = [
    "NOT_FINITE",
    "NO_TOKEN",
    "RowOptions",
    "SeqSlotState",
    "TokenScores",
    "is_last_kept",
    "keep_agreeing",
    "process_logits",
    "sample_full",
    "sample_greedy",
    "score_tokens",
]
