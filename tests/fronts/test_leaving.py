"""A front that stops while others go on serving at the ports that it shares."""

import asyncio
import os

import orjson
import psutil

from tercet_common.rpc import listen, reserve_port
from tercet_common.settings import FrontSettings, ModelSource
from tests.fronts.conftest import open_cell
from tests.support.endpoints import wait_until
from tests.support.fake_cell import text_folder
from tests.support.fronts import start_front


def is_accepted(client_address):
    return any(each.raddr == client_address for each in psutil.Process().net_connections("tcp"))


async def test_it_answers_the_first_request_of_a_connection_that_it_has_accepted(model):
    """A client sends nothing again on a new connection, as it would on one that was kept alive."""
    with (
        open_cell(model) as cell,
        listen("127.0.0.1", 0, "--port") as shared,
        reserve_port("127.0.0.1", 0, "--grpc-port") as holder,
    ):
        settings = FrontSettings(
            source=ModelSource(model=model),
            scheduler_address=f"127.0.0.1:{cell.front_port}",
            shared_socket_fd=os.dup(shared.fileno()),
            grpc_port=holder.getsockname()[1],
        )
        stop = asyncio.Event()
        front, _ = await start_front(settings, text_folder(model), stop)
        reader, writer = await asyncio.open_connection(*shared.getsockname())
        await asyncio.to_thread(wait_until, lambda: is_accepted(writer.get_extra_info("sockname")))
        await asyncio.sleep(0.01)
        stop.set()
        await asyncio.sleep(0.01)
        body = orjson.dumps({"prompt": [1], "max_tokens": 1})
        head = b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
        writer.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
        reply = await reader.read()
        writer.close()
        await front
    assert reply.startswith(b"HTTP/1.1 200") and b"connection: close" in reply
