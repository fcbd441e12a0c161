"""One step stream's offers, pulls and saves: checks each, runs it in its turn, and answers it once."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from tercet.v1 import worker_pb2
from tercet_common.kv_cache.block_counts import bytes_of
from tercet_worker.device import Device
from tercet_worker.errors import ProtocolError, TransferError
from tercet_worker.inbox import Inbox
from tercet_worker.kv_tiers.messages import TierMessages
from tercet_worker.kv_transfer.block_copier import Selection
from tercet_worker.kv_transfer.endpoint import Addresses, Endpoint, Transfer, join_addresses
from tercet_worker.step_loop import StepLoop
from tercet_worker.validation import TransferMessage, peer_placement, transfer_blocks, transfer_hashes

_REMEMBERED_IDS = 1 << 14
_MAX_ERROR_CHARACTERS = 500
_ENDED = "the transfer was ended"


class Transfers:
    def __init__(self, device: Device, endpoint: Endpoint, inbox: Inbox, step_loop: StepLoop) -> None:
        self._endpoint = endpoint
        self._capacity = device.capacity
        self._layout = device.layout
        self._inbox = inbox
        self._step_loop = step_loop
        self._used_ids: OrderedDict[int, None] = OrderedDict()
        self._offered_ids: set[int] = set()  # Not yet ended.
        # Both not yet answered.
        self._copies: dict[int, asyncio.Future[Any]] = {}  # Of offers and saves.
        self._pulls: dict[int, asyncio.Task[worker_pb2.Pulled]] = {}
        self._num_unanswered = 0
        self._answers: asyncio.Queue[worker_pb2.StepResponse | BaseException] = asyncio.Queue()
        self.tiers = TierMessages(endpoint, device.layout, inbox, self._report)

    @property
    def num_staged_blocks(self) -> int:
        return self._endpoint.num_staged_blocks

    def offer(self, offer: worker_pb2.Offer) -> None:
        transfer = self._admit(offer, offer.peer)
        self._offered_ids.add(transfer.id)
        if transfer.hashes:
            self._await_offer(transfer.id, asyncio.create_task(self._offer_from_tiers(offer, transfer)))
        else:
            self._inbox.put_action(partial(self._copy, offer, transfer))

    def save(self, save: worker_pb2.Save) -> None:
        self._inbox.put_action(partial(self._save, self._admit(save, "host memory")))
        self.tiers.note_save()

    def pull(self, pull: worker_pb2.Pull) -> None:
        # Restores are not one peer, or those that wait for a disk would hold up those from host memory.
        transfer = self._admit(pull, f"restore {pull.transfer_id}" if pull.hashes else pull.address)
        in_turn = asyncio.Event()
        self._inbox.put_action(in_turn.set)
        seconds = pull.timeout_ms / 1000
        task = asyncio.create_task(self._pull(transfer, pull.timeout_ms, in_turn, time.monotonic() + seconds))
        timer = asyncio.get_running_loop().call_later(seconds, task.cancel)
        task.add_done_callback(partial(self._answer_pull, pull, timer))
        self._pulls[pull.transfer_id] = task

    def end(self, end: worker_pb2.EndTransfer) -> None:
        self._end_offer(end.transfer_id, failed=end.failed)
        if task := self._pulls.pop(end.transfer_id, None):
            task.cancel()

    async def answer(self, send: Callable[[worker_pb2.StepResponse], Awaitable[None]]) -> BaseException:
        """Send answers as they come, ahead of any step's. Return only if a write to the cache failed."""
        while not isinstance(answer := await self._answers.get(), BaseException):
            self._num_unanswered -= not answer.HasField("tier_report")
            await send(answer)
        return answer

    async def keep_sweeping(self) -> NoReturn:
        await self._endpoint.keep_sweeping()

    def close(self) -> None:
        for task in self._pulls.values():
            task.cancel()
        for copy in self._copies.values():
            copy.cancel()
        self._endpoint.close()

    def _admit(self, message: TransferMessage, peer: str) -> Transfer:
        if message.transfer_id in self._used_ids:
            raise ProtocolError(f"transfer {message.transfer_id} was already begun")
        if max(len(self._offered_ids), self._num_unanswered) == self._capacity.max_open_transfers:
            raise ProtocolError(f"{self._capacity.max_open_transfers} transfers are already open")
        block_ids, placement = transfer_blocks(message, self._capacity), peer_placement(message, self._layout)
        if hashes := transfer_hashes(message, block_ids):
            self.tiers.check_open()
        by_layer = self._layout.placements[message.data_rank].moves_by_layer(placement)
        if hashes and by_layer:
            raise ProtocolError(f"transfer {message.transfer_id} has hashes, and a peer with other stages")
        self._num_unanswered += 1
        self._used_ids[message.transfer_id] = None
        if len(self._used_ids) > _REMEMBERED_IDS:
            self._used_ids.popitem(last=False)
        blocks = Selection(message.data_rank, block_ids, by_layer)
        return Transfer(message.transfer_id, blocks, peer, placement, hashes)

    def _report(self, report: worker_pb2.TierReport) -> None:
        self._answers.put_nowait(worker_pb2.StepResponse(tier_report=report))

    def _put_answer(self, answer: worker_pb2.StepResponse) -> None:
        self.tiers.flush()
        self._answers.put_nowait(answer)

    async def _copy(self, offer: worker_pb2.Offer, transfer: Transfer) -> None:
        """Queue an offer's copy. Later plans wait for that, and the answer for the copy to be complete."""
        if offer.sequence_id:
            if not offer.sequence_stays:
                self._step_loop.hand_over(offer.sequence_id)
            located = await self._step_loop.locate(offer.sequence_id, transfer.blocks.block_ids)
            transfer = transfer._replace(blocks=transfer.blocks._replace(block_ids=located))
        try:
            await self._endpoint.start()
            await self._endpoint.wait_to_gather(transfer)
            self._check_offered(transfer.id)
            copy = self._endpoint.offer(transfer)
        except TransferError as error:
            self._refuse_offer(transfer.id, error)
        else:
            self._await_offer(transfer.id, asyncio.create_task(_offered(copy)))

    async def _offer_from_tiers(self, offer: worker_pb2.Offer, transfer: Transfer) -> worker_pb2.Offered:
        await self._endpoint.start()
        self._check_offered(transfer.id)
        try:
            async with asyncio.timeout(offer.timeout_ms / 1000):
                seconds = await self._endpoint.fetch(transfer, offer.timeout_ms)
        except TimeoutError:
            raise TransferError(f"the blocks took more than {offer.timeout_ms} ms") from None
        self._check_offered(transfer.id)
        return await _offered(self._endpoint.offer(transfer), seconds)

    def _check_offered(self, transfer_id: int) -> None:
        if transfer_id not in self._offered_ids:
            raise TransferError(_ENDED)

    def _await_offer(self, transfer_id: int, copy: asyncio.Task[worker_pb2.Offered]) -> None:
        self._copies[transfer_id] = copy
        copy.add_done_callback(partial(self._answer_offer, transfer_id))

    def _answer_offer(self, transfer_id: int, copy: asyncio.Future[worker_pb2.Offered]) -> None:
        del self._copies[transfer_id]
        if error := TransferError(_ENDED) if copy.cancelled() else copy.exception():
            self._refuse_offer(transfer_id, error)
        else:
            copy.result().transfer_id = transfer_id
            self._put_answer(worker_pb2.StepResponse(offered=copy.result()))

    def _refuse_offer(self, transfer_id: int, error: BaseException) -> None:
        self._end_offer(transfer_id, failed=False)
        offered = worker_pb2.Offered(transfer_id=transfer_id, error=str(error)[:_MAX_ERROR_CHARACTERS])
        self._put_answer(worker_pb2.StepResponse(offered=offered))

    def _end_offer(self, transfer_id: int, *, failed: bool) -> None:
        if transfer_id in self._offered_ids:
            self._offered_ids.remove(transfer_id)
            self._endpoint.end(transfer_id, failed)

    async def _pull(
        self, transfer: Transfer, timeout_ms: int, in_turn: asyncio.Event, deadline: float
    ) -> worker_pb2.Pulled:
        """Pull from a peer or the tiers. Nothing is written if it is cancelled or raises TransferError.

        `in_turn` is set once the plans sent before it, which may still use its blocks, are on the device.
        """
        try:
            seconds = await self._endpoint.fetch(transfer, timeout_ms)
            await in_turn.wait()
            await self._endpoint.wait_to_copy(transfer)
            if time.monotonic() > deadline:  # As when this process was itself paused.
                raise TransferError(f"the blocks took more than {timeout_ms} ms")
        except BaseException:
            self._endpoint.end(transfer.id, True)
            raise
        self._endpoint.write(transfer)
        size_bytes = bytes_of(map(len, transfer.blocks.block_ids), self._capacity.block_bytes)
        return worker_pb2.Pulled(size_bytes=size_bytes, fetch_seconds=seconds)

    def _answer_pull(
        self, pull: worker_pb2.Pull, timer: asyncio.TimerHandle, task: asyncio.Task[worker_pb2.Pulled]
    ) -> None:
        timer.cancel()
        was_ended = self._pulls.pop(pull.transfer_id, None) is None
        pulled = worker_pb2.Pulled(transfer_id=pull.transfer_id)
        if task.cancelled():
            pulled.error = _ENDED if was_ended else f"the blocks took more than {pull.timeout_ms} ms"
        elif (error := task.exception()) is None:
            pulled.MergeFrom(task.result())
        elif isinstance(error, TransferError):
            pulled.error = str(error)[:_MAX_ERROR_CHARACTERS]
        else:
            self._answers.put_nowait(error)
            return
        self._put_answer(worker_pb2.StepResponse(pulled=pulled))

    async def _save(self, transfer: Transfer) -> None:
        """Queue a save's copy. Later plans wait only for that."""
        try:
            await self._endpoint.wait_to_gather(transfer)
            self._copies[transfer.id] = copy = self._endpoint.save(transfer)
        except TransferError as error:
            self._answer_save(transfer.id, error)
        else:
            copy.add_done_callback(partial(self._finish_save, transfer.id))

    def _finish_save(self, transfer_id: int, copy: asyncio.Future[None]) -> None:
        del self._copies[transfer_id]
        if not copy.cancelled():  # If it was, the stream has ended.
            self._answer_save(transfer_id, copy.exception())

    def _answer_save(self, transfer_id: int, error: BaseException | None) -> None:
        cause = (str(error) or repr(error))[:_MAX_ERROR_CHARACTERS] if error else ""
        saved = worker_pb2.Saved(transfer_id=transfer_id, error=cause)
        self._put_answer(worker_pb2.StepResponse(saved=saved))


async def _offered(copy: Awaitable[Addresses], fetch_seconds: float = 0) -> worker_pb2.Offered:
    return worker_pb2.Offered(address=join_addresses(await copy), fetch_seconds=fetch_seconds)
