"""Sampling the plain way, in NumPy, with a sort."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    """One row to sample. The fields of SamplingParams keep their names."""

    logits: np.ndarray
    prompt: list = field(default_factory=lambda: [0])
    output: list = field(default_factory=list)
    allowed: list | None = None
    seed: int = 0
    choice: int = 0
    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    bias: dict = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: list = field(default_factory=list)

    @property
    def position(self):
        return len(self.prompt) + len(self.output)


def processed_logits(case):
    """float64, with -inf for each token that cannot be sampled."""
    logits = case.logits.astype(np.float64)
    if case.allowed is not None:
        logits[np.setdiff1d(np.arange(len(logits)), case.allowed)] = -np.inf
    for token, value in case.bias.items():
        logits[token] += value
    if len(case.output) < case.min_tokens and np.isfinite(np.delete(logits, case.stop_token_ids)).any():
        logits[case.stop_token_ids] = -np.inf
    for token in {*case.prompt, *case.output}:
        logits[token] *= 1 / case.repetition_penalty if logits[token] > 0 else case.repetition_penalty
    for token in set(case.output):
        logits[token] -= case.presence_penalty + case.frequency_penalty * case.output.count(token)
    return _truncate(logits / case.temperature, case) if case.temperature else logits


def _truncate(logits, case):
    order = np.argsort(-logits)
    weights = np.exp(logits[order] - logits.max())
    weights[weights < case.min_p] = 0
    weights[case.top_k or len(logits) :] = 0
    if case.top_p < 1:
        weights[np.cumsum(weights) - weights >= case.top_p * weights.sum()] = 0
    logits[order[weights == 0]] = -np.inf
    return logits


def integer_draws(case):
    """The noise function of docs/sampling.md, in Python's own integers and NumPy."""
    first, second = threefry((case.seed >> 32, case.seed % 2**32), (case.choice, case.position))
    return _mix(_mix(np.arange(len(case.logits), dtype=np.uint32) ^ np.uint32(first)) + np.uint32(second))


def threefry(key, counter):
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = (counter[0] + keys[0]) % 2**32, (counter[1] + keys[1]) % 2**32
    for stage in range(1, 6):
        for shift in (13, 15, 26, 6) if stage % 2 else (17, 29, 16, 24):
            a = (a + b) % 2**32
            b = (b << shift | b >> 32 - shift) % 2**32 ^ a
        a, b = (a + keys[stage % 3]) % 2**32, (b + keys[(stage + 1) % 3] + stage) % 2**32
    return a, b


def _mix(x):
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def expected_token(case):
    uniform = ((integer_draws(case) >> 1) + 0.5) / 2**31
    noise = -np.log(-np.log1p(-uniform)) if case.temperature else 0
    return int(np.argmax(processed_logits(case) + noise))
