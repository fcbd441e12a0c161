"""A drafter over real gRPC that proposes what a script says, and remembers all that it is told."""

import asyncio
from dataclasses import dataclass, field

import grpc
import numpy as np

from tercet.v1 import drafter_pb2, drafter_pb2_grpc
from tercet_drafter.stream_validation import ProtocolError, StreamRules


@dataclass
class ToldSequence:
    id: int
    options: drafter_pb2.DraftOptions
    token_ids: list = field(default_factory=list)
    hidden_states: dict = field(default_factory=dict)  # By position.


class FakeDrafter(drafter_pb2_grpc.DrafterServiceServicer):
    """`script(sequence, most drafts)` gives drafts. The worker is held to the real drafter's rules."""

    def __init__(self, script):
        self.script = script
        self.tamper = lambda response: response
        self.refusal = None
        self.needs_hidden_states = True
        self.running = asyncio.Event()  # Clear it to pause the drafter.
        self.running.set()
        self._arrived = asyncio.Event()
        self.targets, self.batches, self.violations = [], [], []
        self.sequences = {}  # Of the latest stream.
        self.left = []  # The sequences whose last update said so.
        self.address = "127.0.0.1:0"

    async def start(self):
        """After a kill, at the same address."""
        self._server = grpc.aio.server()
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port(self.address)}"
        await self._server.start()

    async def kill(self):
        await self._server.stop(None)

    async def wait_for_batches(self, count):
        async with asyncio.timeout(30):
            while len(self.batches) < count:
                self._arrived.clear()
                await self._arrived.wait()

    async def Draft(self, requests, context):
        target = (await anext(requests)).target
        self.targets.append(target)
        if self.refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, self.refusal)
        rules, self.sequences = StreamRules(target), {}
        info = {"method": "fake", "needs_hidden_states": self.needs_hidden_states, "compilations": 5}
        yield drafter_pb2.DraftResponse(info=info)
        async for request in requests:
            self.batches.append(request.batch)
            self._arrived.set()
            try:
                rules.admit(request.batch)
            except ProtocolError as error:
                self.violations.append(error)
                raise
            await self.running.wait()
            yield self.tamper(drafter_pb2.DraftResponse(proposals=self.propose(request.batch, target)))

    def propose(self, batch, target):
        for sequence_id in batch.removed_sequence_ids:
            del self.sequences[sequence_id]
        proposals = drafter_pb2.Proposals(compilations=5)
        for update in batch.updates:
            key = update.sequence_id
            sequence = self.sequences.setdefault(key, ToldSequence(key, update.options))
            sequence.token_ids += update.token_ids
            width = target.hidden_size * len(target.hidden_layer_ids)
            states = np.frombuffer(update.hidden_states, "<f2").reshape(-1, width or 1)
            sequence.hidden_states |= enumerate(states, len(sequence.token_ids) - 1 - len(states))
            if update.leaves:
                self.left.append(sequence)
            drafts = self.script(sequence, update.num_drafts)
            proposals.counts.append(len(drafts))
            proposals.token_ids.extend(drafts)
        return proposals
