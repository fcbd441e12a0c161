"""The scheduler's core over real workers in this process, with nothing else between them."""

import asyncio
import contextlib
from collections import defaultdict, deque

from tercet.v1 import worker_pb2
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.kv_transfers import EndTransfer
from tercet_scheduler.core.step import StepPlan
from tercet_scheduler.core.tiers.saves import Touch
from tercet_scheduler.engine import step_messages
from tests.support.step_client import StepClient
from tests.worker.conftest import serving


class CoreCell(contextlib.AsyncExitStack):
    """Results wait for the transfers that are under way, as if the network were faster than any step."""

    def __init__(self, drafter_addresses=(), prefix_caching=True, min_handover_tokens=1, **sampling):
        super().__init__()
        self.cell = Cell(prefix_caching=prefix_caching, min_handover_tokens=min_handover_tokens)
        self._drafters = drafter_addresses
        self.logprobs = defaultdict(list)  # By sequence id.
        self.pulled_bytes = 0
        self.sampling = worker_pb2.SamplingParams(top_p=1, repetition_penalty=1, **sampling)
        self._clients, self._reads = {}, {}
        self._results = deque()
        self._unanswered = set()  # Transfers, by worker and id. A listing of tiers has the id None.

    async def join(self, name, replica, role=None, **limits):
        """A replica that was killed may join again, under another name. `limits` lower its WorkerInfo's."""
        worker = await self.enter_async_context(serving(replica))
        hello = {"drafter_addresses": self._drafters, "heartbeat_interval_ms": 20 if self._drafters else 0}
        client = self._clients[name] = await StepClient.connect_when_free(worker.channel, **hello)
        self.callback(self._disconnect, name)
        async with asyncio.timeout(30):
            while self._drafters and not (await client.call.read()).heartbeat.drafters[0].live:
                pass
        client.info.role = role or client.info.role
        client.info.MergeFrom(worker_pb2.WorkerInfo(**limits))
        self.cell.add_worker(
            name, step_messages.decode_capacity(client.info, has_drafters=bool(self._drafters))
        )
        self._reads[name] = asyncio.create_task(client.call.read())
        if client.info.tiers:
            self._unanswered.add((name, None))
            await client.call.write(
                worker_pb2.StepRequest(open_tiers={"cache_epoch": client.info.cache_epoch})
            )
            await self.run(until=lambda: (name, None) not in self._unanswered)

    def kill(self, name):
        """Ends its stream, and with that its offers and its pulls."""
        self._disconnect(name)
        self._results = deque(each for each in self._results if each[0] != name)
        self._unanswered = {each for each in self._unanswered if each[0] != name}
        assert self.cell.remove_worker(name) == []

    @property
    def is_transferring(self):
        return bool(self._unanswered)

    async def run(self, until=lambda: False):
        """Runs until the condition holds, or every worker is empty and has saved its blocks."""
        async with asyncio.timeout(120):
            while True:
                await self._send_all()
                if until() or (
                    not self._unanswered and all(each.is_empty for each in self.cell.workers.values())
                ):
                    return
                if self._results and not self._unanswered:
                    self._apply(*self._results.popleft())
                    continue
                await asyncio.wait(self._reads.values(), return_when=asyncio.FIRST_COMPLETED)
                for name, read in list(self._reads.items()):
                    if read.done():
                        self._reads[name] = asyncio.create_task(self._clients[name].call.read())
                        self._receive(name, read.result())

    def _disconnect(self, name):
        if client := self._clients.pop(name, None):
            self._reads.pop(name).cancel()
            client.call.cancel()

    async def _send_all(self):
        while dirty := [name for name in self.cell.take_dirty() if name in self._clients]:
            for name in dirty:
                while command := self.cell.next_command(name):
                    await self._clients[name].call.write(self._encode(name, command))

    def _encode(self, name, command):
        if isinstance(command, StepPlan):
            return step_messages.encode_plan(
                command,
                lambda _: {"sampling": self.sampling},
                awaits_masks=False,
                num_drafters=len(self._drafters),
            )
        if not isinstance(command, EndTransfer | Touch):
            self._unanswered.add((name, command.transfer_id))
        return step_messages.encode_transfer(command, 60)

    def _receive(self, name, response):
        if response.HasField("offered"):
            self._unanswered.remove((name, response.offered.transfer_id))
            self.cell.offered(name, response.offered.transfer_id, response.offered.address)
        elif response.HasField("pulled"):
            self._unanswered.remove((name, response.pulled.transfer_id))
            self.cell.pulled(name, response.pulled.transfer_id, succeeded=not response.pulled.error)
            self.pulled_bytes += response.pulled.size_bytes
        elif response.HasField("saved"):
            self._unanswered.remove((name, response.saved.transfer_id))
            self.cell.saved(name, response.saved.transfer_id, succeeded=not response.saved.error)
        elif response.HasField("tier_report"):
            report = response.tier_report
            changes = step_messages.decode_tier_changes(report, self.cell.workers[name].capacity)
            self.cell.update_tiers(name, changes, is_listing=report.is_listing)
            if not report.is_listing:
                self._unanswered.discard((name, None))
        elif response.HasField("result"):
            self._results.append((name, response.result))

    def _apply(self, name, result):
        decoded = step_messages.decode_result(result, self._clients[name].info.vocab_size)
        advanced = [sequence.id for sequence in self.cell.apply(name, decoded)]
        for entry in result.logprobs:
            self.logprobs[entry.sequence_id] += entry.logprobs if entry.sequence_id in advanced else []
