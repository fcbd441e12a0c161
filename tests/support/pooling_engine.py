"""The real engine over real or fake workers, driven through its plain-data interface as a frontend would."""

import asyncio
import contextlib
import functools
import itertools

import numpy as np

from tercet.v1 import worker_pb2
from tercet_common.cell_credentials import CellCredentials
from tercet_common.pooling.params import VALUE_DTYPE, PoolingParams
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.interface import EngineRequest, Failure, TokenOutput
from tercet_scheduler.engine.worker_connection import keep_connected
from tercet_scheduler.engine.worker_registry import WorkerRegistry


class _NoGrammars(GrammarMasks):
    def __init__(self):
        pass

    async def matchers(self, requests, vocab_size):
        return {}


class PoolingEngine:
    def __init__(self, addresses, tokenizer_fingerprint):
        self.settings = SchedulerSettings(
            source=ModelSource(model="any"), worker_addresses=tuple(addresses), worker_wait_timeout=0
        )
        self.cell, self.registry = Cell(), WorkerRegistry([], tokenizer_fingerprint)
        self.engine = Engine(self.cell, self.registry, _NoGrammars(), None, self.settings)
        self.engine.connect(self._receive)
        self._ids, self._pending = itertools.count(), {}

    async def pool(self, prompts, params=None, **fields):
        """Return an array or a RequestError for each prompt. `params` is one for all, or a list."""
        each_params = params if isinstance(params, list) else [params or PoolingParams()] * len(prompts)
        fields |= {"max_tokens": 0, "sampling": worker_pb2.SamplingParams(), "head_kind": "pool"}
        requests = [
            EngineRequest(
                request_id=next(self._ids), prompt_token_ids=prompt, head_params=own.encode(), **fields
            )
            for prompt, own in zip(prompts, each_params, strict=True)
        ]
        results = [self._pending.setdefault(each.request_id, asyncio.Future()) for each in requests]
        await self.engine.add_requests(requests)
        return await asyncio.gather(*results)

    def _receive(self, output):
        if isinstance(output, Failure):
            self._pending.pop(output.request_id).set_result(output.error)
        elif isinstance(output, TokenOutput):
            self._pending.pop(output.request_id).set_result(np.frombuffer(output.value, VALUE_DTYPE))


@contextlib.asynccontextmanager
async def pooling_engine(*workers, tokenizer_fingerprint=""):
    """A worker has a FakeWorker's `start`, `stop` and `address`. Yields once each has joined or not."""
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        for worker in workers:
            await worker.start()
            stack.push_async_callback(worker.stop)
        served = PoolingEngine([worker.address for worker in workers], tokenizer_fingerprint)
        connect = functools.partial(
            keep_connected, served.engine, served.settings, CellCredentials.read(None, None)
        )
        for worker in workers:
            changes = asyncio.Queue()
            served.registry.expect(worker.address)
            connection = connect(functools.partial(changes.put, None), worker.address, lambda: True)
            stack.callback(asyncio.create_task(connection).cancel)
            await changes.get()
        yield served
