"""Checks that one seeded request gives the same reply however it is disturbed."""

import itertools
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tercet
from tercet.v1 import inference_pb2 as pb
from tercet_cli.errors import CommandError
from tercet_cli.self_test.children import LoggedCommand

type Reply = Sequence[pb.TokenLogprob]

_TEXT = "The river runs past the mill, under two bridges, and out to the sea. "
_LEAST_PROMPT_TOKENS = 600
_REPLY_TOKENS = 128
_NEIGHBOURS = 7
# Four steps of bfloat16, for a logit between 16 and 32. A wrong block or position moves a logprob far more.
_ROUNDING = 0.5


class PromiseChecks:
    def __init__(self, client: tercet.Client, cell: LoggedCommand) -> None:
        self._client, self._cell = client, cell
        workers, context = client.status().workers, client.model_info().max_model_len
        self._is_exact = all(worker.detail.startswith("cpu ") for worker in workers)
        self._reply_tokens = min(_REPLY_TOKENS, context // 2)
        wanted = max(_LEAST_PROMPT_TOKENS, 2 * max(worker.block_size_tokens for worker in workers) + 1)
        text = itertools.cycle(client.tokenize(_TEXT, add_special_tokens=False).token_ids)
        self._prompt = list(itertools.islice(text, min(wanted, context - self._reply_tokens)))
        self._first_salt = uuid.uuid4().hex
        self._expected = self._generate(self._prompt, self._first_salt).choices[0].logprobs

    @property
    def cases(self) -> dict[str, Callable[[], Reply]]:
        return {
            "after a prefix hit": self._after_prefix_hit,
            "a second time": lambda: self._generate(self._prompt).choices[0].logprobs,
            "in a batch": self._in_a_batch,
            "after its worker is killed": self._after_a_death,
        }

    def judge(self, reply: Reply) -> str:
        return compare_replies(self._expected, reply, must_be_exact=self._is_exact)

    def _after_prefix_hit(self) -> Reply:
        response = self._generate(self._prompt, self._first_salt)
        if not response.usage.cached_tokens:
            raise CommandError(f"none of the prompt's {len(self._prompt)} tokens came from the prefix cache")
        return response.choices[0].logprobs

    def _in_a_batch(self) -> Reply:
        """The shorter prompts go first, so that this one is cut into other chunks than when it is alone."""
        prompts = [self._prompt[: 1 + 11 * number] for number in range(_NEIGHBOURS)] + [self._prompt]
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(self._generate, prompts))[-1].choices[0].logprobs

    def _after_a_death(self) -> Reply:
        victims = self._cell.workers()
        reply: list[pb.TokenLogprob] = []
        with self._client.stream_generate(self._prompt, **self._options()) as stream:
            for message in stream:
                tokens = [token for choice in message.choices for token in choice.logprobs]
                if tokens and not reply:
                    for victim in victims:
                        victim.kill()
                reply += tokens
        if not self._cell.workers() - victims:
            raise CommandError("the reply had ended before its worker died, so nothing was shown")
        return reply

    def _generate(self, prompt: list[int], salt: str | None = None) -> pb.GenerateResponse:
        return self._client.generate(prompt, **self._options(salt))

    def _options(self, salt: str | None = None) -> dict[str, Any]:
        sampling = {"seed": 1, "temperature": 1.0, "logprobs": 5, "ignore_eos": True}
        return sampling | {"max_tokens": self._reply_tokens, "cache_salt": salt or uuid.uuid4().hex}


def compare_replies(expected: Reply, actual: Reply, *, must_be_exact: bool) -> str:
    """Says how well two replies agree, or raises if the promise is broken.

    On an accelerator, rounding may change a token. Up to and at that token, both replies have the same
    context, so there their logprobs must be close.
    """
    if len(actual) != len(expected):
        raise CommandError(f"the reply has {len(actual)} tokens, not {len(expected)}")
    if list(actual) == list(expected):
        return f"all {len(expected)} tokens and their logprobs are identical"
    pairs = list(zip(expected, actual, strict=True))
    same = next((index for index, (a, b) in enumerate(pairs) if a.token_id != b.token_id), len(pairs))
    gap = max(itertools.starmap(_logprob_gap, pairs[: same + 1]))
    verdict = f"the first {same} of {len(pairs)} tokens agree, and logprobs differ by up to {gap:.3g}"
    if must_be_exact or not gap <= _ROUNDING:
        raise CommandError(verdict)
    return f"{verdict}, which is within rounding"


def _logprob_gap(first: pb.TokenLogprob, second: pb.TokenLogprob) -> float:
    """The largest difference among the tokens that both list. It is infinite if there is none."""
    a, b = ({token.token_id: token.logprob for token in (each, *each.top)} for each in (first, second))
    return max((abs(a[token_id] - b[token_id]) for token_id in a.keys() & b.keys()), default=float("inf"))
