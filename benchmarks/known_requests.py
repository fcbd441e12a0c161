"""Requests with recorded replies, drawn so that their prefixes are found in every tier and in none."""

import random
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from benchmarks.errors import BenchmarkError
from benchmarks.replies import Reply, RequestShape, draw_request
from tercet.v1 import inference_pb2 as pb

_CONVERSATIONS = 8
# Over --min-handover-tokens. So a prefill worker takes a second turn, and only its peer has the first reply.
_FOLLOW_UP_TOKENS = 70
_NEW_SHARE = 0.5
_REMEMBERED = 128


class KnownRequest(NamedTuple):
    request: pb.GenerateRequest  # The caller's to change.
    expected: Reply
    is_new: bool  # No cache has any of its prompt.

    def check(self, reply: Reply) -> None:
        if reply != self.expected:
            raise BenchmarkError(f"request {self.request.seed} gave {reply}, and undisturbed {self.expected}")


class KnownRequests:
    """Conversations of two turns. A new `cache_salt` gives one new blocks, and the same replies."""

    def __init__(self, shape: RequestShape, vocabulary: Sequence[int], rng: random.Random) -> None:
        self._shape, self._vocabulary, self._rng = shape, vocabulary, rng
        self._conversations: list[list[tuple[pb.GenerateRequest, Reply]]] = []
        self._begun: deque[tuple[int, str]] = deque(maxlen=_REMEMBERED)  # With their salts, the latest first.

    async def record(self, send: Callable[[pb.GenerateRequest], Awaitable[Reply]]) -> None:
        """Take each reply from a cell that has nothing else to do, and none of its prompt."""
        for number in range(_CONVERSATIONS):
            first, second = (
                draw_request(each, self._shape, self._vocabulary, self._rng)
                for each in (number, number + _CONVERSATIONS + 1)
            )
            reply = await send(_salted(first, secrets.token_hex()))
            follow_up = self._rng.choices(self._vocabulary, k=_FOLLOW_UP_TOKENS)
            prompt = [*first.prompts[0].token_ids.ids, *reply.token_ids, *follow_up]
            second.prompts[0].token_ids.ids[:] = prompt
            self._conversations.append(
                [(first, reply), (second, await send(_salted(second, secrets.token_hex())))]
            )

    def draw(self) -> KnownRequest:
        """Begin a conversation, or return to one. Each doubling of its age is as likely as any other."""
        if not self._begun or self._rng.random() < _NEW_SHARE:
            return self.new()
        number, salt = self._begun[int((len(self._begun) + 1) ** self._rng.random()) - 1]
        request, expected = self._rng.choice(self._conversations[number])
        return KnownRequest(_salted(request, salt), expected, is_new=False)

    def new(self) -> KnownRequest:
        number, salt = self._rng.randrange(_CONVERSATIONS), secrets.token_hex()
        self._begun.appendleft((number, salt))
        request, expected = self._conversations[number][0]
        return KnownRequest(_salted(request, salt), expected, is_new=True)


def _salted(request: pb.GenerateRequest, cache_salt: str) -> pb.GenerateRequest:
    salted = pb.GenerateRequest(cache_salt=cache_salt)
    salted.MergeFrom(request)
    return salted
