"""Calls take turns to read their requests."""

import asyncio

from tercet_scheduler.fronts.turns import Turns


async def hold(turns, name, admitted, release):
    async with turns.take():
        admitted.append(name)
        await release.wait()


async def test_only_so_many_read_at_once_and_a_cancelled_call_keeps_no_turn():
    turns, admitted, release = Turns(2, 60), [], asyncio.Event()
    calls = [asyncio.create_task(hold(turns, name, admitted, release)) for name in "abcde"]
    await asyncio.sleep(0.01)
    assert admitted == ["a", "b"]
    calls[4].cancel()
    calls[0].cancel()
    await asyncio.sleep(0.01)
    assert admitted == ["a", "b", "d"]
    release.set()
    await asyncio.wait(calls)
    assert admitted == ["a", "b", "d", "c"]


async def test_a_call_passes_any_number_that_send_nothing():
    turns, admitted, never = Turns(1, 0.05), [], asyncio.Event()
    stalled = [asyncio.create_task(hold(turns, name, admitted, never)) for name in range(100)]
    await asyncio.sleep(0)
    async with turns.take():
        assert admitted == [0]
    for each in stalled:
        each.cancel()
