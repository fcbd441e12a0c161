"""Toy kinds of input, state and head, served by the real engine and the real worker.

Each is a file in tests/support/toy_kinds and an entry in a table. No source file knows of them.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict

import jax.numpy as jnp
import numpy as np
import pytest

from tercet.v1 import worker_pb2
from tercet_common.cell_credentials import CellCredentials
from tercet_common.errors import StartupError
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_kernels import reference
from tercet_runtime.model import AttentionSpec
from tercet_scheduler.core import kinds as scheduler_kinds
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.core.step import ProtocolError
from tercet_scheduler.engine.engine import Engine
from tercet_scheduler.engine.interface import EngineRequest, Failure, TokenOutput
from tercet_scheduler.engine.step_messages import decode_capacity
from tercet_scheduler.engine.worker_connection import keep_connected
from tercet_scheduler.engine.worker_registry import WorkerRegistry
from tercet_scheduler.errors import RequestError
from tercet_worker import kinds as worker_kinds
from tests.support.toy_kinds import grid_input, last_state_head, moving_average
from tests.support.toy_model import (
    BLOCK_BYTES,
    MAX_MODEL_LEN,
    VOCAB_SIZE,
    toy_model,
    toy_replica,
    toy_settings,
)
from tests.worker.conftest import serving

WIDTH = 32
WEIGHTS = {name: np.asarray(each, np.float64) for name, each in toy_model().weights.items()}
TOKENS = np.random.default_rng(0).integers(0, VOCAB_SIZE, 120).tolist()
GREEDY = worker_pb2.SamplingParams(top_p=1, repetition_penalty=1)
ATTENTION, AVERAGE = AttentionSpec(1, 1, WIDTH), moving_average.MovingAverageLayer(1, 1, WIDTH)


@pytest.fixture(autouse=True)
def toy_kinds(monkeypatch):
    monkeypatch.setitem(scheduler_kinds.STATES, moving_average.KIND, moving_average.MovingAverageManager)
    monkeypatch.setitem(scheduler_kinds.HEADS, last_state_head.KIND, last_state_head.SchedulerHalf)
    monkeypatch.setitem(worker_kinds.HEADS, last_state_head.KIND, last_state_head.WorkerHalf)
    monkeypatch.setitem(scheduler_kinds.INPUTS, grid_input.KIND, grid_input.SchedulerHalf())
    monkeypatch.setitem(worker_kinds.INPUTS, grid_input.KIND, grid_input.WorkerHalf)


@functools.cache
def replica_of(layers, head_kind="sample", **settings):
    """Each layer is a KV cache group of its own."""

    def forward(weights, cache, token_ids, layout):
        rows, columns = weights["positions"][layout.rotary]
        x, cache = weights["tokens"][token_ids] + rows + columns / 2, list(cache)
        for index, layer in enumerate(layers):
            if layer is AVERAGE:
                out, cache[index] = moving_average.moving_average(x, cache[index], layout.of_group(index))
            else:
                qkv = (x @ weights["qkv"])[:, :, None, :]
                out, cache[index] = reference.paged_attention(
                    *qkv, cache[index], layout.of_group(index), scale=0.1
                )
            x = x + out.reshape(x.shape) / 2
        return jnp.sin(x), cache

    model = dataclasses.replace(
        toy_model(forward),
        attention_layers=layers,
        head_kind=head_kind,
        input_kinds=("token_ids", grid_input.KIND),
        rotary_axes=(2,),
    )
    return toy_replica(toy_settings(max_num_seqs=3, max_num_batched_tokens=8, **settings), model)


def expected_states(layers, token_ids, rotary=None):
    """The same model in float64, with no cache."""
    count = len(token_ids)
    rows, columns = WEIGHTS["positions"][np.array(rotary or [range(count)] * 2)[:, :count]]
    x = WEIGHTS["tokens"][token_ids] + rows + columns / 2
    for layer in layers:
        if layer is AVERAGE:
            out = np.tril(moving_average.DECAY ** np.subtract.outer(range(count), range(count))) @ x
        else:
            q, k, v = x @ WEIGHTS["qkv"]
            shares = np.tril(np.exp(q @ k.T * 0.1))
            out = shares @ v / shares.sum(-1, keepdims=True)
        x = x + out / 2
    return np.sin(x)


def assert_greedy(layers, prompt, outputs, count, rotary=None):
    tokens = [token for output in outputs for token in output.token_ids]
    logits = expected_states(layers, prompt + tokens[:-1], rotary) @ WEIGHTS["head"]
    assert (len(tokens), tokens) == (count, logits[len(prompt) - 1 :].argmax(-1).tolist())


class NoGrammars:
    async def matchers(self, requests, vocab_size):
        return {}


class Served:
    def __init__(self, cell, engine):
        self.cell, self.plans, self.most_blocks_used = cell, [], 0
        self._engine, self._outputs, self._ids = engine, asyncio.Queue(), itertools.count()
        engine.connect(self._outputs.put_nowait)
        next_command = cell.next_command

        def record(worker):
            if hasattr(command := next_command(worker), "rows"):
                self.plans.append(command)
                self.most_blocks_used = max(self.most_blocks_used, cell.workers[worker].num_blocks_used)
            return command

        cell.next_command = record

    async def run(self, *prompts, **fields):
        """Returns the outputs for each prompt."""
        requests = [
            EngineRequest(request_id=next(self._ids), prompt_token_ids=prompt, sampling=GREEDY, **fields)
            for prompt in prompts
        ]
        await self._engine.add_requests(requests)
        outputs, left = defaultdict(list), len(requests)
        while left:
            output = await self._outputs.get()
            assert not isinstance(output, Failure)
            if isinstance(output, TokenOutput):
                outputs[output.request_id].append(output)
                left -= output.finished
        return [outputs[request.request_id] for request in requests]


@contextlib.asynccontextmanager
async def served(*replicas):
    cell, registry, changes = Cell(), WorkerRegistry([], "t"), asyncio.Queue()
    async with contextlib.AsyncExitStack() as stack, asyncio.timeout(60):
        addresses = [(await stack.enter_async_context(serving(each))).address for each in replicas]
        settings = SchedulerSettings(source=ModelSource(model="toy"), worker_addresses=tuple(addresses))
        engine = Engine(cell, registry, NoGrammars(), None, settings)
        for address in addresses:
            registry.expect(address)
            connection = keep_connected(
                engine,
                settings,
                CellCredentials.read(None, None),
                lambda: changes.put(None),
                address,
                lambda: True,
            )
            stack.callback(asyncio.create_task(connection).cancel)
        while len(cell.workers) < len(replicas):
            await changes.get()
        yield Served(cell, engine)


@pytest.mark.slow
async def test_a_fixed_size_state_takes_one_block_whatever_the_length():
    replica, prompts = (
        replica_of((AVERAGE,), max_burst_tokens=4),
        [TOKENS[:40], TOKENS[:40], TOKENS[50:53], [7]],
    )
    assert [(pool.num_blocks, *pool.later_num_blocks) for pool in replica.info().block_pools] == [(3,)]
    async with served(replica) as cell:
        for prompt, outputs in zip(prompts, await cell.run(*prompts, max_tokens=24), strict=True):
            assert_greedy((AVERAGE,), prompt, outputs, 24)
    assert (cell.most_blocks_used, cell.cell.totals.cached_tokens) == (3, 0)
    assert any(plan.lookahead for plan in cell.plans)


@pytest.mark.slow
async def test_beside_attention_it_survives_preemption_and_allows_no_prefix_hit():
    layers, prompts = (ATTENTION, AVERAGE), [TOKENS[:21], TOKENS[:22], TOKENS[60:70]]
    async with served(replica_of(layers, role="decode", kv_cache_tokens=64)) as cell:
        for prompt, outputs in zip(prompts, await cell.run(*prompts, max_tokens=30), strict=True):
            assert_greedy(layers, prompt, outputs, 30)
    assert cell.cell.totals.preemptions > 0
    assert cell.cell.totals.cached_tokens == 0


@pytest.mark.slow
async def test_a_hand_over_moves_its_one_block():
    layers = ATTENTION, AVERAGE
    replicas = [replica_of(layers, role=role, kv_cache_tokens=64) for role in ("prefill", "decode")]
    async with served(*replicas) as cell:
        (outputs,) = await cell.run(TOKENS[:30], max_tokens=12)
    assert_greedy(layers, TOKENS[:30], outputs, 12)
    assert (cell.cell.totals.handovers, cell.cell.totals.transferred_bytes) == (
        1,
        8 * BLOCK_BYTES + 4 * WIDTH,
    )
    assert sum(row.num_tokens for plan in cell.plans for row in plan.rows) == 30 + 11


def test_a_state_that_cannot_undo_a_draft_is_refused_by_a_cell_with_drafters():
    info = replica_of((AVERAGE,), max_burst_tokens=4).info()
    info.draft_limits.max_drafts_per_row = 2
    with pytest.raises(ProtocolError, match="'moving_average' state cannot undo a draft"):
        decode_capacity(info, has_drafters=True)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("layers", [(ATTENTION,), (AVERAGE,)], ids=["attention", "average"])
async def test_a_head_gives_a_value_at_the_end_of_the_prompt(layers):
    prompts = [TOKENS[:MAX_MODEL_LEN], TOKENS[70:71], TOKENS[80:99], TOKENS[:17], TOKENS[100:108]]
    fields = {"max_tokens": 0, "head_kind": last_state_head.KIND, "head_params": bytes([5])}
    async with served(replica_of(layers, last_state_head.KIND)) as cell:
        for prompt, (output,) in zip(prompts, await cell.run(*prompts, **fields), strict=True):
            assert output.token_ids == []
            value = np.frombuffer(output.value, np.float32)
            np.testing.assert_allclose(value, expected_states(layers, prompt)[-1, :5], atol=1e-4)
        with pytest.raises(RequestError, match="a 'sample' head, not 'last_state'"):
            await cell.run([1], max_tokens=1)
        (worker,) = cell.cell.workers.values()
        assert (worker.is_empty, cell.cell.totals.generated_tokens) == (True, 0)
        assert worker.num_tokens_computed == sum(map(len, prompts)) - cell.cell.totals.cached_tokens


@pytest.mark.parametrize("settings", [{"speculative": "ngram"}, {"max_burst_tokens": 2}])
def test_a_head_without_tokens_has_no_lookahead(settings):
    with pytest.raises(StartupError, match="'last_state' head"):
        replica_of((ATTENTION,), last_state_head.KIND, **settings)


@pytest.mark.slow
async def test_a_span_has_its_own_rotary_positions_and_hash_and_is_never_split():
    def grid(width):
        """Six tokens from position 5, and the rotary positions of the whole sequence."""
        rows, columns = np.divmod(range(6), width)
        after = 5 + max(rows.max(), columns.max()) + 1
        rotary = [[*range(5), *(5 + own), *range(after, after + 30)] for own in (rows, columns)]
        return [InputSpan(grid_input.KIND, 5, 6, bytes([width]))], rotary

    layers, hits = (ATTENTION,), []
    async with served(replica_of(layers, max_burst_tokens=4)) as cell:
        for length, width in ((18, 2), (18, 3), (18, 3), (11, 3)):
            spans, rotary = grid(width)
            (outputs,) = await cell.run(TOKENS[:length], spans=spans, max_tokens=12)
            assert_greedy(layers, TOKENS[:length], outputs, 12, rotary)
            hits.append(outputs[0].num_cached_tokens)
        with pytest.raises(RequestError, match="no input of kind 'image'"):
            await cell.run([1], spans=[InputSpan("image", 0, 1, b"")], max_tokens=1)
    # Another grid shares only the block before it. A hit that would end inside the grid ends before it.
    assert hits == [0, 4, 16, 4]
    assert [(plan.rows[0].start, plan.rows[0].num_tokens) for plan in cell.plans[:3]] == [
        (0, 5),
        (5, 8),
        (13, 5),
    ]
    assert any(plan.lookahead for plan in cell.plans)
