"""Repeats the leader's calls of its transfer `Endpoint` on the followers', and brings their answers back.

The calls travel among those of `Device`, and so keep their place in its order. No block passes through them.
"""

import asyncio
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from tercet_worker.errors import TransferError
from tercet_worker.kv_tiers.journal import Update
from tercet_worker.kv_tiers.tiers import Tiers
from tercet_worker.kv_transfer.block_copier import BlockCopier
from tercet_worker.kv_transfer.endpoint import Addresses, Endpoint, TierListener, Transfer
from tercet_worker.kv_transfer.staging import Staging
from tercet_worker.kv_transfer.transport import Transport


class EndpointCall(NamedTuple):
    method: str  # One of `Endpoint`'s, or "open" for a new stream's.
    arguments: tuple[Any, ...] = ()
    number: int | None = None  # Set if it is to be answered: once, or for "watch_tiers" with each `Update`.


class Answer(NamedTuple):
    number: int
    value: Any = None
    error: str | None = None


class FollowerEndpoints:
    """The leader's link to the followers' endpoints. It outlives streams."""

    def __init__(self, send: Callable[[EndpointCall], None], num_followers: int) -> None:
        self._send = send
        self._hosts = range(1, num_followers + 1)
        self._numbers = itertools.count()
        self._unanswered: dict[tuple[int, int], Future[Any]] = {}  # By host and number.
        self._watch: tuple[int, TierListener] | None = None  # The latest call's number, and who listens.

    def tell(self, method: str, *arguments: Any) -> None:
        self._send(EndpointCall(method, arguments))

    def ask(self, method: str, *arguments: Any) -> list[Future[Any]]:
        number, futures = next(self._numbers), list[Future[Any]]()
        for host in self._hosts:
            futures.append(self._unanswered.setdefault((host, number), Future()))
            futures[-1].set_running_or_notify_cancel()  # An answer comes even if it is no longer wanted.
        self._send(EndpointCall(method, arguments, number))
        return futures

    def watch_tiers(self, listener: TierListener) -> None:
        self._watch = (number := next(self._numbers)), listener
        self._send(EndpointCall("watch_tiers", number=number))

    def receive(self, host: int, answer: Answer) -> None:
        """Take a follower's answer, on any thread."""
        if isinstance(answer.value, Update):
            if (watch := self._watch) and watch[0] == answer.number:  # If not, it is an earlier stream's.
                watch[1](host, answer.value)
            return
        future = self._unanswered.pop((host, answer.number))
        if answer.error is None:
            future.set_result(answer.value)
        else:
            future.set_exception(TransferError(f"on host {host}, {answer.error}"))


class LeadingEndpoint(Endpoint):
    """The first host's endpoint. An offer, a save or a fetch succeeds only if it does on every host."""

    def __init__(
        self,
        followers: FollowerEndpoints,
        copier: BlockCopier,
        transport: Transport,
        staging: Staging,
        tiers: Tiers | None,
    ) -> None:
        super().__init__(copier, transport, staging, tiers)
        self._followers = followers
        followers.tell("open")

    def offer(self, transfer: Transfer) -> asyncio.Future[Addresses]:
        others = self._followers.ask("offer", transfer)
        return asyncio.create_task(_merged(super().offer(transfer), others))

    def save(self, transfer: Transfer) -> asyncio.Future[None]:
        others = self._followers.ask("save", transfer)
        return asyncio.create_task(_all_saved(super().save(transfer), others))

    def fetch(self, transfer: Transfer, timeout_ms: int) -> asyncio.Future[float]:
        others = self._followers.ask("fetch", transfer, timeout_ms)
        return asyncio.create_task(_slowest(super().fetch(transfer, timeout_ms), others))

    def write(self, transfer: Transfer) -> None:
        self._followers.tell("write", transfer)
        super().write(transfer)

    def end(self, transfer_id: int, failed: bool) -> None:
        self._followers.tell("end", transfer_id, failed)
        super().end(transfer_id, failed)

    def touch(self, hashes_by_rank: list[tuple[int, list[bytes]]]) -> None:
        self._followers.tell("touch", hashes_by_rank)
        super().touch(hashes_by_rank)

    def set_epoch(self, epoch: int) -> None:
        self._followers.tell("set_epoch", epoch)
        super().set_epoch(epoch)

    def watch_tiers(self, listener: TierListener) -> None:
        self._followers.watch_tiers(listener)
        super().watch_tiers(listener)

    def close(self) -> None:
        super().close()
        self._followers.tell("close")


async def _by_host[T](own: asyncio.Future[T], others: list[Future[T]]) -> list[T]:
    return await asyncio.gather(own, *map(asyncio.wrap_future, others))


async def _merged(own: asyncio.Future[Addresses], others: list[Future[Addresses]]) -> Addresses:
    return {host: address for each in await _by_host(own, others) for host, address in each.items()}


async def _all_saved(own: asyncio.Future[None], others: list[Future[None]]) -> None:
    await _by_host(own, others)


async def _slowest(own: asyncio.Future[float], others: list[Future[float]]) -> float:
    return max(await _by_host(own, others))


class EndpointReceiver:
    """A follower's side. Its endpoint has an event loop of its own, so pulls go on between calls."""

    def __init__(self, make_endpoint: Callable[[], Endpoint], send: Callable[[Answer], None]) -> None:
        self._make_endpoint = make_endpoint
        self._send = send
        self._endpoint = make_endpoint()
        self._running: set[asyncio.Future[Any]] = set()  # The event loop keeps only weak references to tasks.
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="transfers", daemon=True).start()

    def __call__(self, call: EndpointCall) -> None:
        """Return once any programs are queued. An exception means that this host is out of step."""
        asyncio.run_coroutine_threadsafe(self._run(call), self._loop).result()

    async def _run(self, call: EndpointCall) -> None:
        if call.method == "open":
            for each in self._running:
                each.cancel()
            self._endpoint = self._make_endpoint()
            self._running = {asyncio.create_task(self._endpoint.keep_sweeping())}
            return
        if call.method == "offer":
            await self._endpoint.start()
        method = getattr(self._endpoint, call.method)
        if call.number is None:
            method(*call.arguments)
            return
        if call.method == "watch_tiers":
            method(partial(self._report, call.number))
            return
        try:
            self._running.add(future := method(*call.arguments))
        except TransferError as error:
            self._send(Answer(call.number, error=str(error)))
        else:
            future.add_done_callback(partial(self._answer, call.number))

    def _report(self, number: int, host: int, update: Update) -> None:
        self._send(Answer(number, update))

    def _answer(self, number: int, future: asyncio.Future[Any]) -> None:
        self._running.discard(future)
        if future.cancelled():
            self._send(Answer(number, error="the transfer was ended"))
        elif error := future.exception():
            self._send(Answer(number, error=str(error)))
        else:
            self._send(Answer(number, future.result()))
