"""Both clients against the real scheduler."""

import asyncio
import inspect
import pickle
import socket

import grpc
import pytest

import tercet
from tests.support.endpoints import MODEL, wait_until
from tests.support.fake_cell import fake_cell
from tests.support.fake_device import count_up

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "🧪 naïve 한국어"
# With the steps slowed, this outlasts any wait below unless it is cancelled.
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


@pytest.fixture(scope="module")
def shared_cell():
    with fake_cell() as cell:
        yield cell


@pytest.fixture
def cell(shared_cell):
    shared_cell.worker.script, shared_cell.worker.step_seconds = count_up, 0
    return shared_cell


@pytest.fixture(params=[tercet.Client, tercet.AsyncClient])
async def client(request, cell):
    client = request.param(cell.grpc_address, timeout=120)
    yield client
    await settled(client.close())


async def settled(result):
    return await result if inspect.isawaitable(result) else result


async def next_message(stream):
    return next(stream, None) if isinstance(stream, tercet.Stream) else await anext(stream, None)


async def all_messages(stream):
    return list(stream) if isinstance(stream, tercet.Stream) else [message async for message in stream]


def text_of(messages):
    return "".join(choice.text for message in messages for choice in message.choices)


async def test_unary_and_streamed_replies(cell, client):
    cell.say(TEXT)
    assert text_of([await settled(client.generate("Hi"))]) == TEXT
    assert text_of([await settled(client.chat(HELLO))]) == TEXT
    assert text_of(await all_messages(client.stream_generate("Hi"))) == TEXT
    messages = await all_messages(client.stream_chat(HELLO, seed=5))
    assert (text_of(messages), messages[0].seed) == (TEXT, 5)
    assert messages[-1].usage.completion_tokens == len(cell.tokenizer.encode(TEXT).ids) + 1


async def test_a_reader_that_comes_late_loses_nothing(cell, client):
    stream = client.stream_generate([100], max_tokens=30)
    messages = [await next_message(stream)]
    await asyncio.to_thread(cell.wait_idle)
    messages += await all_messages(stream)
    assert [id_ for message in messages for id_ in message.choices[0].token_ids] == list(range(101, 131))


async def test_the_other_calls(cell, client):
    token_ids = (await settled(client.tokenize(TEXT))).token_ids
    assert token_ids == cell.tokenizer.encode(TEXT).ids
    assert (await settled(client.detokenize(token_ids))).text == TEXT
    assert (await settled(client.model_info())).served_model_names == [MODEL]
    assert (await settled(client.status())).ready


async def test_a_refusal_has_its_code_and_field(client):
    with pytest.raises(tercet.TercetError, match=r"INVALID_ARGUMENT: .*top_p") as unary:
        await settled(client.generate("Hi", top_p=2))
    assert (unary.value.code, unary.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, "top_p")
    assert vars(pickle.loads(pickle.dumps(unary.value))) == vars(unary.value)
    with pytest.raises(tercet.TercetError) as streamed:
        await all_messages(client.stream_chat(HELLO, model="another"))
    assert (streamed.value.code, streamed.value.field) == (grpc.StatusCode.NOT_FOUND, "model")


@pytest.mark.parametrize("ending", ["close", "with", "drop", "close the client"])
async def test_leaving_a_stream_cancels_it(cell, client, ending):
    cell.worker.step_seconds = 0.02
    stream = client.stream_generate([100], **ENDLESS)
    assert await next_message(stream)
    assert cell.status().requests_running == 1
    if ending == "drop":
        del stream
    elif ending == "close the client":
        await settled(client.close())
        with pytest.raises(tercet.TercetError, match="CANCELLED"):
            await all_messages(stream)
    else:
        if ending == "close":
            stream.close()
        elif isinstance(stream, tercet.Stream):
            with stream:
                pass
        else:
            async with stream:
                pass
        assert await next_message(stream) is None
    await asyncio.to_thread(cell.wait_idle)


async def test_a_calls_timeout_overrides_the_clients(cell, client):
    cell.worker.step_seconds = 0.02
    with pytest.raises(tercet.TercetError, match="DEADLINE_EXCEEDED"):
        await all_messages(client.stream_generate([100], timeout=0.1, **ENDLESS))
    hasty = type(client)(cell.grpc_address, timeout=0.1)
    with pytest.raises(tercet.TercetError, match="DEADLINE_EXCEEDED"):
        await settled(hasty.generate([100], **ENDLESS))
    assert (await settled(hasty.generate([100], max_tokens=10, timeout=60))).usage.completion_tokens == 10
    await settled(hasty.close())
    await asyncio.to_thread(cell.wait_idle)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cancelling_a_task_cancels_its_call(cell, streamed):
    cell.worker.step_seconds = 0.02
    async with tercet.AsyncClient(cell.grpc_address) as client:
        task = asyncio.create_task(
            all_messages(client.stream_generate([100], **ENDLESS))
            if streamed
            else client.generate([100], **ENDLESS)
        )
        await asyncio.to_thread(wait_until, lambda: cell.status().requests_running)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await asyncio.to_thread(cell.wait_idle)


def test_an_async_client_may_be_made_before_its_loop(cell):
    client = tercet.AsyncClient(cell.grpc_address)

    async def use():
        async with client:
            return await client.status()

    assert asyncio.run(use()).ready


def test_no_cell_is_unavailable():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = tercet.Client(f"127.0.0.1:{deaf.getsockname()[1]}")
        with client, pytest.raises(tercet.TercetError) as caught:
            client.status()
    assert (caught.value.code, caught.value.field) == (grpc.StatusCode.UNAVAILABLE, "")
