"""A `StepClient` that also speaks to a worker's tiers, and mirrors them from their reports."""

import asyncio
import hashlib
import itertools
from collections import defaultdict

from tercet.v1.worker_pb2 import Offered
from tercet_common.protocol import MAX_REPORTED_HASHES
from tercet_worker.validation import split_hashes
from tests.support.step_client import StepClient

_TRANSFER_IDS = itertools.count(2**62)


def hashes_of(name, count):
    return [hashlib.sha256(f"{name}/{index}".encode()).digest() for index in range(count)]


class TierClient(StepClient):
    def __init__(self, call, info):
        super().__init__(call, info)
        self.held = defaultdict(set)  # By tier.
        self.report = None  # The latest.

    @classmethod
    async def open(cls, channel, epoch=None):
        client = await cls.connect_when_free(channel)
        await client.write(open_tiers={"cache_epoch": client.info.cache_epoch if epoch is None else epoch})
        await client.until(lambda: client.report and not client.report.is_listing)
        return client

    async def until(self, condition):
        async with asyncio.timeout(30):
            while not condition():
                self._mirror(await self.read("tier_report"))

    async def answer(self, body):
        """Reads the next answer of that kind, and the reports that came before it."""
        answer = await self.read(body)
        while self._unread["tier_report"]:
            self._mirror(self._unread["tier_report"].popleft())
        return answer

    async def save(self, block_ids, hashes, **fields):
        await self.write(save=self._transfer(hashes, block_ids=block_ids, **fields))
        return await self.answer("saved")

    async def send_restore(self, block_ids, hashes, timeout_ms=60_000, **fields):
        pull = self._transfer(hashes, block_ids=block_ids, timeout_ms=timeout_ms, **fields)
        await self.write(pull=pull)
        return Offered(transfer_id=pull["transfer_id"])

    async def restore(self, block_ids, hashes, **fields):
        await self.send_restore(block_ids, hashes, **fields)
        return await self.answer("pulled")

    async def offer_saved(self, hashes, timeout_ms=60_000, **fields):
        await self.write(offer=self._transfer(hashes, peer="peer", timeout_ms=timeout_ms, **fields))
        return await self.answer("offered")

    async def touch(self, hashes):
        await self.write(touch={"hashes": b"".join(hashes)})

    def _transfer(self, hashes, **fields):
        return {"transfer_id": next(_TRANSFER_IDS), "hashes": b"".join(hashes), **fields}

    def _mirror(self, report):
        self.report = report
        assert sum(len(change.hashes) for change in report.changes) <= 32 * MAX_REPORTED_HASHES
        for change in report.changes:
            held, hashes = self.held[change.tier], split_hashes("hashes", change.hashes)
            held.difference_update(hashes) if change.removed else held.update(hashes)
