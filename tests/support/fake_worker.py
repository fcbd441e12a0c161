"""A FakeDevice behind the real step stream."""

import asyncio
from collections import Counter
from itertools import chain, repeat, zip_longest

import grpc

from tercet.v1 import worker_pb2, worker_pb2_grpc
from tercet_common.protocol import PROTOCOL_VERSION
from tercet_common.rpc import UNLIMITED, RpcServer
from tests.support.fake_device import FakeDevice, count_up, pool_sizes
from tests.support.fake_pooling import bag_of_tokens
from tests.support.fake_states import RECURRENT
from tests.support.fake_tiers import BLOCK_BYTES, FakeTiers
from tests.support.fake_transfers import FakeTransfers

_NETWORK = {}  # Transfer ids are unique across cells.
_UNITS_IN_A_STATE = 2  # Of staging.


def draft_limits(per_row=4, per_step=16, doubling_tokens=8):
    return worker_pb2.DraftLimits(
        max_drafts_per_row=per_row, max_drafts_per_step=per_step, doubling_tokens=doubling_tokens
    )


def bursting(max_rows=4, max_tokens=8):
    """Arguments of `worker_info`."""
    return {"burst_limits": worker_pb2.BurstLimits(max_rows=max_rows, max_tokens=max_tokens)}


class Chunks(int):
    """In place of a window, for layers that attend within chunks of so many tokens."""


def worker_info(
    *,
    num_blocks=4096,
    block_size=16,
    data_ranks=1,
    groups=None,
    save_interval=0,
    is_sparse=False,
    shares_tiers=True,
    **fields,
):
    """`groups` has each cache group's number of blocks by its window, by None, or by RECURRENT."""
    groups = groups or {None: num_blocks}
    first, *later = groups.values()
    weight = _UNITS_IN_A_STATE * fields.get("staging_unit_blocks", 1)
    recurrent = {"state_kind": RECURRENT, "save_interval_tokens": save_interval, "staging_weight": weight}
    defaults = {
        "protocol_version": PROTOCOL_VERSION,
        "role": worker_pb2.WORKER_ROLE_BOTH,
        "architecture": "FakeForCausalLM",
        "platform": "fake",
        "vocab_size": 49152,
        "max_model_len": 8192,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 512,
        "max_steps_in_flight": fields.get("pipeline_stages", 1) + 1,
        "compilations": 7,
        "staging_blocks": 8 * num_blocks,
        "block_pools": [
            worker_pb2.BlockPool(
                num_blocks=first, later_num_blocks=later, tier_rank=0 if shares_tiers else rank
            )
            for rank in range(data_ranks)
        ],
        "cache_groups": [
            worker_pb2.CacheGroup(
                block_size_tokens=block_size,
                dtype="float16",
                block_size_bytes=BLOCK_BYTES,
                **recurrent if key == RECURRENT else {"window_tokens": key},
                **{"state_kind": "chunked_attention"} if isinstance(key, Chunks) else {},
                **{"state_kind": "sparse_index"} if is_sparse and key is None else {},
            )
            for key in groups
        ],
    }
    return worker_pb2.WorkerInfo(**defaults | fields)


class FakeReplica(FakeDevice):
    """Adds the rules of data ranks and pipeline stages. The ranks' pools lie end to end in one cache."""

    def __init__(self, info, script=count_up, drafter=None):
        self._limits = info
        whole, num_ranks = worker_pb2.WorkerInfo(), len(info.block_pools)
        whole.CopyFrom(info)
        whole.max_num_seqs *= num_ranks
        whole.max_num_batched_tokens *= num_ranks
        whole.draft_limits.max_drafts_per_step *= num_ranks
        self._sizes, pool = pool_sizes(info.block_pools[0]), whole.block_pools[0]
        pool.num_blocks, *pool.later_num_blocks[:] = (size * num_ranks for size in self._sizes)
        super().__init__(whole, script, drafter)
        self._data_ranks = {}  # By sequence id.
        self._sampled_in = {}  # The step of each sequence's last sample, by its id.
        self.foreign_blocks = set()  # Those that came from another mesh, or were computed from some that did.

    def mark_foreign(self, blocks, is_foreign):
        (self.foreign_blocks.update if is_foreign else self.foreign_blocks.difference_update)(blocks)

    def cache_blocks(self, data_rank, blocks):
        assert data_rank < len(self._limits.block_pools)
        assert all(block < self._sizes[group] for group, block in blocks)
        return [(group, data_rank * self._sizes[group] + block) for group, block in blocks]

    def begin(self, plan, last_answered):
        """`last_answered` is the last step of which the scheduler can have known when it made the plan."""
        for sequence_id in plan.removed_sequence_ids[:]:
            del self._data_ranks[sequence_id], self._sampled_in[sequence_id]
        for added in plan.added[:]:
            assert added.data_rank < len(self._limits.block_pools)
            self._data_ranks[added.sequence_id], self._sampled_in[added.sequence_id] = added.data_rank, 0
        if self._limits.pipeline_stages > 1:
            sampled_in = max(self._sampled_in[sequence_id] for sequence_id in plan.sequence_ids)
            assert sampled_in <= last_answered, "a row reads a token that is still in the pipeline"
        return super().begin(self._join_ranks(plan) if len(self._limits.block_pools) > 1 else plan)

    def finish(self, plan, drafts, masks=None):
        result = super().finish(plan, drafts, masks)
        if self.info.block_fingerprint:
            self._spread_foreign(plan)
        if self._limits.pipeline_stages > 1:
            rows = zip(result.sequence_ids, result.num_sampled, strict=True)
            self._sampled_in.update({sequence_id: plan.step_id for sequence_id, count in rows if count})
        return result

    def _spread_foreign(self, plan):
        def blocks(sequence, start, end):
            return [each for table in sequence.tables for each in table[start // size : -(-end // size)]]

        size = self._block_size
        for added in plan.added:
            sequence = self.sequences[added.sequence_id]
            sequence.is_foreign = not self.foreign_blocks.isdisjoint(blocks(sequence, 0, sequence.row_start))
        for sequence in map(self.sequences.get, plan.sequence_ids):
            self.mark_foreign(
                blocks(sequence, sequence.row_start, sequence.num_computed_tokens), sequence.is_foreign
            )

    def _join_ranks(self, plan):
        ranks = [self._data_ranks[sequence_id] for sequence_id in plan.sequence_ids]
        tokens, drafts = Counter(), Counter()
        for rank, num_tokens, max_drafts in zip_longest(ranks, plan.num_tokens, plan.max_drafts, fillvalue=0):
            tokens[rank] += num_tokens + max_drafts
            drafts[rank] += max_drafts
        assert max(tokens.values()) <= self._limits.max_num_batched_tokens
        assert max(drafts.values()) <= self._limits.draft_limits.max_drafts_per_step
        assert max(Counter(self._data_ranks.values()).values()) <= self._limits.max_num_seqs
        joined = worker_pb2.Plan()
        joined.CopyFrom(plan)
        for size, new_blocks in zip(self._sizes, joined.new_blocks, strict=True):
            assert all(block < size for block in new_blocks.block_ids)
            owners = chain.from_iterable(map(repeat, ranks, new_blocks.counts))
            blocks = zip(owners, new_blocks.block_ids, strict=True)
            new_blocks.block_ids[:] = [rank * size + block for rank, block in blocks]
        return joined


class StandIn(worker_pb2_grpc.WorkerServiceServicer):
    """Whatever a test puts where the scheduler expects a worker."""

    def __init__(self):
        self.errors = []  # Breaches of the protocol by the scheduler.
        self.address = None
        self._server = None

    def bind(self, port):
        return RpcServer("127.0.0.1", port, [], max_request_bytes=UNLIMITED)

    async def start(self, port=0):
        self._server = self.bind(port)
        worker_pb2_grpc.add_WorkerServiceServicer_to_server(self, self._server.server)
        await self._server.start()
        self.address = self._server.address

    async def stop(self):
        await self._server.server.stop(None)


class FakeWorker(StandIn):
    """Its public attributes may be changed from any thread."""

    def __init__(self, info, script=None):
        super().__init__()
        self.info = info
        self.script = script or (bag_of_tokens if info.head_kind == "pool" else count_up)
        self.drafter = lambda sequence, most: []
        self.step_seconds = 0
        self.paused = False  # Takes plans and does not answer them.
        self.silent = False  # Sends no heartbeats.
        self.draining = False  # Says so with its heartbeats.
        self.staging_blocks_used = 0  # The same.
        self.pull_error = ""  # None leaves pulls unanswered, until they are ended.
        self.tiers = FakeTiers()  # Used if `info` has any.
        self.tamper = None  # Called with each result before it is sent.
        self.plans = []
        self.num_answered = 0
        self.num_streams_closed = 0  # By the scheduler, in good order.
        self._last_answered = 0  # The id of a step of the open stream.

    async def Step(self, requests, context):
        hello = (await context.read()).hello
        await context.write(worker_pb2.StepResponse(info=self.tiers.connect(self.info)))
        device = FakeReplica(
            self.info, lambda sequence: self.script(sequence), lambda *row: self.drafter(*row)
        )
        transfers = FakeTransfers(self.address, device, _NETWORK, self.tiers)
        self._last_answered = 0
        inbox, masks, outbox = asyncio.Queue(), asyncio.Queue(), asyncio.Queue()
        work = [
            self._work(device, transfers, inbox, masks, outbox),
            self._beat(hello.heartbeat_interval_ms / 1000, outbox),
            self._write(outbox, context),
        ]
        tasks = [asyncio.create_task(each) for each in work]
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                if request.HasField("plan"):
                    self.plans.append(request.plan)
                if request.HasField("masks"):
                    masks.put_nowait(request)
                elif not self.take_weights(request, outbox):
                    inbox.put_nowait((request, self._last_answered))
            self.num_streams_closed += 1
        finally:
            transfers.close()
            for task in tasks:
                task.cancel()

    def take_weights(self, request, outbox):
        """See fake_weights.py."""
        return False

    async def _write(self, outbox, context):
        while not isinstance(response := await outbox.get(), Exception):
            await context.write(response)
        self.errors.append(response)
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, repr(response))

    async def _beat(self, seconds, outbox):
        while True:
            await asyncio.sleep(seconds)
            if not self.silent:
                heartbeat = {"draining": self.draining, "staging_blocks_used": self.staging_blocks_used}
                outbox.put_nowait(worker_pb2.StepResponse(heartbeat=heartbeat))

    async def _work(self, device, transfers, inbox, masks, outbox):
        try:
            while True:
                request, last_answered = await inbox.get()
                if device.slots.take(request):
                    continue
                if request.HasField("plan"):
                    await self._step(request.plan, last_answered, device, masks, outbox)
                else:
                    for response in transfers.take(request) + self._end_transfer(request, transfers):
                        outbox.put_nowait(response)
        except Exception as error:
            outbox.put_nowait(error)

    def _end_transfer(self, request, transfers):
        if request.HasField("save"):
            return transfers.end_save(request.save.transfer_id)
        if not request.HasField("pull") or self.pull_error is None:
            return []
        if request.pull.hashes and self.tiers.is_stuck(request.pull):
            return []
        return transfers.end_pull(request.pull.transfer_id, self.pull_error)

    async def _step(self, plan, last_answered, device, masks, outbox):
        await asyncio.sleep(self.step_seconds)
        while self.paused:  # noqa: ASYNC110 (set from other threads, so it cannot be an asyncio.Event)
            await asyncio.sleep(0.005)
        assert self.plans[-1].step_id - plan.step_id < self.info.max_steps_in_flight
        drafts = device.begin(plan, last_answered)
        if plan.awaits_masks and plan.max_drafts:
            report = worker_pb2.Drafts(
                step_id=plan.step_id, counts=map(len, drafts), token_ids=chain(*drafts)
            )
            outbox.put_nowait(worker_pb2.StepResponse(drafts=report))
        result = device.finish(plan, drafts, (await masks.get()).masks if plan.awaits_masks else None)
        if self.tamper:
            self.tamper(result)
        self.num_answered += 1
        self._last_answered = plan.step_id
        outbox.put_nowait(worker_pb2.StepResponse(result=result))
