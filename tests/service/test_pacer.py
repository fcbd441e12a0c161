import asyncio

from tercet_scheduler.reply.pacer import Pacer


def wake_all(pacer, count):
    readers = [asyncio.Event() for _ in range(count)]
    for reader in readers:
        pacer.wake(reader)
    return readers


async def test_a_few_streams_wait_for_no_timer():
    readers = wake_all(Pacer(), 16)
    await asyncio.sleep(0)
    assert all(reader.is_set() for reader in readers)


async def test_many_streams_take_turns_and_a_busy_one_does_not_jump_the_queue():
    pacer = Pacer()
    first, *others, last = wake_all(pacer, 100)
    await asyncio.sleep(0)
    assert [reader.is_set() for reader in (first, *others, last)] == [True] * 16 + [False] * 84

    first.clear()
    pacer.wake(first)
    pacer.wake(last)
    await first.wait()
    assert all(reader.is_set() for reader in (*others, last))
