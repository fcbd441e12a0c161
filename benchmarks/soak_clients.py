"""The kinds of client that a soak sends to a cell. Each checks what it gets, and tells how it went."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence

from benchmarks.errors import BenchmarkError
from benchmarks.known_requests import KnownRequest, KnownRequests
from benchmarks.resuming_client import Api, BadRequestError, OverloadError, ResumingClient
from tercet.v1 import inference_pb2 as pb

ANSWERED = "Answered rightly"
OVERLOADED = "Refused as overload, with a retry hint"

_BAD_FIELDS: Sequence[dict[str, object]] = (
    {"temperature": -1},
    {"stop_token_ids": [10**9]},
    {"max_tokens": 10**9},
    {"structured_outputs": {"regex": "(a"}},
    {"prompts": [{"text": "a " * 10**5}]},
)


class SoakClients:
    def __init__(
        self, client: ResumingClient, requests: KnownRequests, pause_seconds: float, rng: random.Random
    ) -> None:
        self._client = client
        self._requests = requests
        self._pause_seconds = pause_seconds
        self._rng = rng

    async def any(self) -> str:
        kinds: dict[Callable[[], Awaitable[str]], int] = {
            self.plain: 5,
            self._over_http: 3,
            self._slow: 1,
            self._cancelling: 1,
            self._bad: 1,
        }
        try:
            return await self._rng.choices(list(kinds), list(kinds.values()))[0]()
        except OverloadError:
            return OVERLOADED

    async def plain(self) -> str:
        await self._send()
        return ANSWERED

    async def _over_http(self) -> str:
        await self._send(self._rng.choice((self._client.over_http, self._client.over_http_stream)))
        return f"{ANSWERED}, over HTTP"

    async def _slow(self) -> str:
        await self._send(pause_seconds=self._pause_seconds)
        return f"{ANSWERED}, to a reader that stalled"

    async def _cancelling(self) -> str:
        try:
            async with asyncio.timeout(self._rng.uniform(0, self._pause_seconds)):
                return await self.plain()
        except TimeoutError:
            return "Cancelled"

    async def _bad(self) -> str:
        request = self._draw().request
        request.MergeFrom(pb.GenerateRequest(**self._rng.choice(_BAD_FIELDS)))  # type: ignore[arg-type]
        try:
            await self._client.send(request)
        except BadRequestError:
            return "Refused as bad"
        raise BenchmarkError("a bad request was answered")

    async def _send(self, api: Api | None = None, pause_seconds: float = 0) -> None:
        known = self._draw()
        known.check(await self._client.send(known.request, api, pause_seconds=pause_seconds))

    def _draw(self) -> KnownRequest:
        known = self._requests.draw()
        known.request.priority = self._rng.choice((-1, 0, 0, 1))
        return known
