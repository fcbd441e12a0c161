"""The scheduler's end of a step stream, reduced to what tests of the worker need."""

import asyncio
import contextlib
import itertools
from collections import defaultdict, deque

import grpc
import numpy as np

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_common.protocol import PROTOCOL_VERSION

HELLO = worker_pb2.StepRequest(hello=worker_pb2.Hello(protocol_version=PROTOCOL_VERSION))
_SPARE = 2**40
_TRANSFER_IDS = itertools.count(2**63)


def new_sequence(
    sequence_id,
    token_ids,
    *,
    epoch=0,
    num_prompt_tokens=None,
    num_computed_tokens=0,
    drafter=None,
    data_rank=0,
    end_token_ids=(),
    **sampling,
):
    return worker_pb2.NewSequence(
        sequence_id=sequence_id,
        epoch=epoch,
        token_ids=token_ids,
        num_prompt_tokens=len(token_ids) if num_prompt_tokens is None else num_prompt_tokens,
        num_computed_tokens=num_computed_tokens,
        drafter=drafter,
        data_rank=data_rank,
        end_token_ids=end_token_ids,
        sampling=worker_pb2.SamplingParams(**{"top_p": 1, "repetition_penalty": 1, **sampling}),
    )


class StepClient:
    """Numbers the plans, and gives each row the blocks that it lacks, in a scattered order."""

    def __init__(self, call, info):
        self.call = call
        self.info = info
        self.blocks = {}
        self.drafters = {}  # The latest state of each, by index.
        self._computed = {}  # As if the drafts in flight were all kept.
        self._max_extra = {}  # By step id.
        self._unread = defaultdict(deque)
        self._step_ids = itertools.count(1)
        self._free_blocks = np.random.default_rng(0).permutation(info.block_pools[0].num_blocks).tolist()

    @classmethod
    async def connect(cls, channel, drafter_addresses=(), **hello):
        call = worker_pb2_grpc.WorkerServiceStub(channel).Step()
        hello = worker_pb2.Hello(
            protocol_version=PROTOCOL_VERSION, drafter_addresses=drafter_addresses, **hello
        )
        await call.write(worker_pb2.StepRequest(hello=hello))
        return cls(call, (await call.read()).info)

    @classmethod
    async def connect_when_free(cls, channel, **hello):
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):
                return await cls.connect(channel, **hello)
            await asyncio.sleep(0.05)

    def plan(
        self,
        rows,
        *,
        added=(),
        removed=(),
        prefixes=None,
        awaits_masks=False,
        max_drafts=None,
        burst_tokens=0,
    ):
        """`rows` and `max_drafts` map sequence ids to numbers, and `prefixes` to their first blocks."""
        extra = dict.fromkeys(rows, burst_tokens - 1) if burst_tokens else dict(max_drafts or {})
        for sequence_id in removed:
            self._free_blocks += self.blocks.pop(sequence_id)
            for in_flight in self._max_extra.values():
                in_flight.pop(sequence_id, None)
        for new in added:
            self.blocks[new.sequence_id], self._computed[new.sequence_id] = [], new.num_computed_tokens
        new_blocks = worker_pb2.NewBlocks()
        for sequence_id, num_tokens in rows.items():
            self._computed[sequence_id] += num_tokens + extra.get(sequence_id, 0)
            needed = -(-self._computed[sequence_id] // self.info.cache_groups[0].block_size_tokens)
            fresh = list((prefixes or {}).get(sequence_id, ()))
            fresh += [
                self._free_blocks.pop() for _ in range(needed - len(self.blocks[sequence_id]) - len(fresh))
            ]
            self.blocks[sequence_id] += fresh
            new_blocks.counts.append(len(fresh))
            new_blocks.block_ids.extend(fresh)
        step_id = next(self._step_ids)
        self._max_extra[step_id] = extra
        return worker_pb2.Plan(
            step_id=step_id,
            removed_sequence_ids=removed,
            added=added,
            sequence_ids=rows.keys(),
            num_tokens=rows.values(),
            new_blocks=[new_blocks],
            awaits_masks=awaits_masks,
            max_drafts=[max_drafts.get(sequence_id, 0) for sequence_id in rows] if max_drafts else [],
            burst_tokens=burst_tokens,
        )

    async def send(self, rows, **changes):
        plan = self.plan(rows, **changes)
        await self.call.write(worker_pb2.StepRequest(plan=plan))
        return plan.step_id

    def masks(self, step_id, allowed):
        """`allowed` maps sequence ids to the tokens that they may sample, or lists such pairs."""
        allowed = list(allowed.items()) if isinstance(allowed, dict) else allowed
        bits = np.zeros((len(allowed), -(-self.info.vocab_size // 32) * 32), bool)
        for row, (_, token_ids) in zip(bits, allowed, strict=True):
            row[list(token_ids)] = True
        bitmasks = np.packbits(bits, bitorder="little").tobytes()
        return worker_pb2.Masks(step_id=step_id, sequence_ids=[key for key, _ in allowed], bitmasks=bitmasks)

    async def send_masks(self, step_id, allowed):
        await self.call.write(worker_pb2.StepRequest(masks=self.masks(step_id, allowed)))

    async def read(self, body):
        """The next message of that kind. Others are kept for later."""
        while not self._unread[body]:
            response = await self.call.read()
            kind = response.WhichOneof("body")
            self._unread[kind].append(getattr(response, kind))
        return self._unread[body].popleft()

    async def write(self, **body):
        await self.call.write(worker_pb2.StepRequest(**body))

    def take_blocks(self, count):
        return [self._free_blocks.pop() for _ in range(count)]

    async def offer(self, sequence_id, block_ids=None, peer="peer", **fields):
        """Gives the Offered."""
        block_ids = block_ids or self.blocks[sequence_id]
        await self.write(
            offer={
                "transfer_id": next(_TRANSFER_IDS),
                "sequence_id": sequence_id,
                "block_ids": block_ids,
                "peer": peer,
                **fields,
            }
        )
        return await self.read("offered")

    async def send_pull(self, offered, block_ids, timeout_ms=60_000, **fields):
        await self.write(
            pull={
                "transfer_id": offered.transfer_id,
                "address": offered.address,
                "block_ids": block_ids,
                "timeout_ms": timeout_ms,
                **fields,
            }
        )

    async def pull(self, offered, block_ids, timeout_ms=60_000, **fields):
        await self.send_pull(offered, block_ids, timeout_ms, **fields)
        return await self.read("pulled")

    async def end(self, offered, failed=False):
        await self.write(end_transfer={"transfer_id": offered.transfer_id, "failed": failed})

    async def result(self):
        result = await self.read("result")
        self.drafters |= {state.drafter: state for state in result.drafters}
        num_sampled = dict(zip(result.sequence_ids, result.num_sampled, strict=True))
        for sequence_id, most in self._max_extra.pop(result.step_id, {}).items():
            self._computed[sequence_id] -= most and most + 1 - num_sampled[sequence_id]
        return result

    async def step(self, rows, **changes):
        await self.send(rows, **changes)
        return await self.result()

    async def decode(self, sequence_ids, num_steps, **changes):
        """Runs steps of one token for each sequence, two in flight, and gives their results."""
        rows = dict.fromkeys(sequence_ids, 1)
        await self.send(rows, **changes)
        results = [await self.step(rows, **changes) for _ in range(num_steps - 1)]
        return [*results, await self.result()]

    async def wait_for_drafter(self, condition=lambda state: state.live):
        """Runs steps of a spare sequence, since these streams ask for no heartbeats."""
        async with asyncio.timeout(30):
            while 0 not in self.drafters or not condition(self.drafters[0]):
                await asyncio.sleep(0.005)
                removed = [_SPARE] if _SPARE in self.blocks else []
                await self.step({_SPARE: 1}, added=[new_sequence(_SPARE, [1])], removed=removed)
        return self.drafters[0]

    async def close(self):
        await self.call.done_writing()
        return await self.call.code()
