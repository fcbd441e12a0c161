"""The pool head and an encoder's lack of state, through the engine, with fake workers."""

import asyncio
import dataclasses

import numpy as np
import pytest

from tercet_common.pooling.params import PoolingParams
from tercet_scheduler.errors import Reason, RequestError
from tests.support.fake_pooling import EMBEDDER, RERANKER, bag_of_tokens, pooling
from tests.support.fake_worker import FakeWorker, worker_info
from tests.support.pooling_engine import pooling_engine

DECODER = dataclasses.replace(EMBEDDER, is_encoder=False, modes=("lasttoken",))
PROMPTS = [list(range(first, first + 1 + first * 37 % 100)) for first in range(200)]


def fake(config=EMBEDDER, **fields):
    return FakeWorker(
        worker_info(**pooling(config, **{"max_model_len": 128, "max_num_batched_tokens": 256} | fields))
    )


def expected(prompt):
    counts = np.bincount(np.array(prompt) % 16, minlength=16)
    return counts / np.linalg.norm(counts)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.002)


async def test_a_long_list_is_packed_whole_and_spread_over_workers_and_ranks():
    workers = fake(), fake(data_ranks=2)
    async with pooling_engine(*workers) as served:
        assert served.engine.served_model().pooling == EMBEDDER
        values = await served.pool(PROMPTS)
    np.testing.assert_allclose(values, list(map(expected, PROMPTS)), atol=1e-6)
    plans = [plan for worker in workers for plan in worker.plans]
    assert all(list(plan.num_tokens) == [len(new.token_ids) for new in plan.added] for plan in plans)
    assert not any(plan.new_blocks[0].block_ids for plan in plans)
    total = sum(map(len, PROMPTS))
    assert sum(sum(plan.num_tokens) for plan in workers[0].plans) == pytest.approx(total / 3, rel=0.1)
    assert len(workers[0].plans) < 1.3 * total / 3 / 256


async def test_an_urgent_input_does_not_wait_for_the_whole_list():
    worker = fake()
    worker.paused = True
    async with pooling_engine(worker) as served:
        long_list = asyncio.create_task(served.pool(PROMPTS))
        await until(lambda: len(worker.plans) == 2)
        urgent = asyncio.create_task(served.pool([[7000]], priority=-1))
        await asyncio.sleep(0)
        worker.paused = False
        await asyncio.gather(long_list, urgent)
    assert [7000] in [new.token_ids for new in worker.plans[2].added]


@pytest.mark.parametrize("is_lost", [True, False], ids=["lost", "draining"])
async def test_another_worker_takes_over(is_lost):
    leaving, staying = fake(), fake()
    leaving.paused = True
    async with pooling_engine(leaving, staying) as served:
        values = asyncio.create_task(served.pool(PROMPTS))
        await until(lambda: len(leaving.plans) == 2)
        if is_lost:
            await leaving.stop()
        else:
            served.cell.drain_worker(leaving.address)
            assert not served.cell.workers[leaving.address].is_empty
            leaving.paused = False
        np.testing.assert_allclose(await values, list(map(expected, PROMPTS)), atol=1e-6)
    assert served.cell.totals.migrations > 50


@pytest.mark.parametrize(
    ("config", "cached_tokens"), [(DECODER, 96), (dataclasses.replace(DECODER, modes=("mean",)), 0)]
)
async def test_a_decoder_has_chunks_and_prefix_hits_only_if_it_pools_its_last_token(config, cached_tokens):
    worker, prompt = fake(config, max_num_batched_tokens=150), list(range(100))
    async with pooling_engine(worker) as served:
        values = [*await served.pool([prompt[::-1], prompt]), *await served.pool([prompt])]
    np.testing.assert_allclose(values, [expected(prompt)] * 3, atol=1e-6)
    assert served.cell.totals.cached_tokens == cached_tokens
    assert list(worker.plans[0].num_tokens) == ([100, 50] if cached_tokens else [100])


async def test_a_result_that_is_not_finite_fails_alone():
    worker = fake()
    worker.script = lambda sequence: [np.nan] if sequence.token_ids == [2] else bag_of_tokens(sequence)
    async with pooling_engine(worker) as served:
        first, failure, last = await served.pool([[1], [2], [3]])
    assert (failure.reason, first.argmax(), last.argmax()) == (Reason.ABORTED, 1, 3)
    assert "output for this request is not finite" in failure.message


@pytest.mark.parametrize(
    ("config", "params", "cause"),
    [
        (EMBEDDER, PoolingParams(dimensions=17), "dimensions must be from 1 to 16, not 17"),
        (dataclasses.replace(EMBEDDER, allowed_dimensions=(4, 8)), PoolingParams(5), "must be one of 4, 8"),
        (RERANKER, PoolingParams(dimensions=1), "this one gives scores"),
        (RERANKER, PoolingParams(second_segment_start=2), "second_segment_start must be less than"),
        (EMBEDDER, PoolingParams(num_skipped_tokens=2), "num_skipped_tokens must be less than"),
    ],
)
async def test_bad_parameters_are_refused_before_any_input_is_queued(config, params, cause):
    async with pooling_engine(worker := fake(config)) as served:
        with pytest.raises(RequestError, match=cause):
            await served.pool([[1, 2], [3, 4]], [PoolingParams(), params])
        await served.pool([[5]])
    assert [new.token_ids for plan in worker.plans for new in plan.added] == [[5]]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (pooling(dataclasses.replace(EMBEDDER, modes=("cls",)), max_model_len=128), "its pooling is"),
        (pooling(head_info=b"{}"), "its head_info cannot be read"),
    ],
)
async def test_a_worker_that_pools_otherwise_is_refused(other, cause):
    async with pooling_engine(fake(), FakeWorker(worker_info(**other))) as served:
        assert len(served.cell.workers) == 1
        assert cause in list(served.registry)[1].detail


async def test_a_worker_whose_value_is_missing_is_dropped():
    faulty, sound = fake(), fake()
    faulty.tamper = lambda result: result.values.pop(0)
    async with pooling_engine(faulty, sound) as served:
        np.testing.assert_allclose(
            await served.pool(PROMPTS[:4]), list(map(expected, PROMPTS[:4])), atol=1e-6
        )
    assert faulty.plans
