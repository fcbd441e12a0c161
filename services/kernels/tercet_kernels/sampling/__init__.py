"""Turns logits into tokens and logprobs, on the device. docs/sampling.md gives the rules."""

from tercet_kernels.sampling.logprobs import TokenScores, score_tokens
from tercet_kernels.sampling.options import RowOptions, SlotState
from tercet_kernels.sampling.samplers import sample_full, sample_greedy

__all__ = ["RowOptions", "SlotState", "TokenScores", "sample_full", "sample_greedy", "score_tokens"]
