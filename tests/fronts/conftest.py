import asyncio
import dataclasses
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx
import pytest
import uvloop

from benchmarks.cluster import free_ports
from tercet_common.settings import FrontendSettings, FrontSettings, ModelSource
from tests.support.endpoints import Endpoints, wait_until
from tests.support.fake_cell import FakeCell, fake_cell, text_folder
from tests.support.fronts import start_front
from tests.support.tiny_tokenizers import write_folder

VOCAB_SIZE = 500


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    """A tiny tokenizer, with which a front starts at once."""
    folder = tmp_path_factory.mktemp("model")
    write_folder(folder)
    (folder / "config.json").write_text("{}")
    return str(folder)


class Front(Endpoints):
    sample = FakeCell.sample

    def __init__(self, addresses, loop, stop, api_key):
        super().__init__(*addresses, api_key=api_key)
        self.http = httpx.Client(base_url=self.http_url, headers=self._metadata, timeout=60, trust_env=False)
        self._loop, self._stop = loop, stop

    @property
    def is_ready(self):
        return self.http.get("/health").status_code == 200

    def request_stop(self):
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop.set)

    @contextmanager
    def frozen(self):
        has_frozen, may_thaw = threading.Event(), threading.Event()
        self._loop.call_soon_threadsafe(lambda: (has_frozen.set(), may_thaw.wait()))
        assert has_frozen.wait(30)
        try:
            yield
        finally:
            may_thaw.set()


@contextmanager
def front_of(model, port, *, joins=True, **settings):
    """`tercet front`, on a thread of its own. `settings` may be a scheduler's: it takes those that it has."""
    names = {each.name for each in dataclasses.fields(FrontendSettings)}
    own = {"port": 0, "grpc_port": 0} | {name: value for name, value in settings.items() if name in names}
    settings = FrontSettings(source=ModelSource(model=model), scheduler_address=f"127.0.0.1:{port}", **own)
    started = Future()

    async def serve():
        stop = asyncio.Event()
        try:
            task, addresses = await start_front(settings, text_folder(model), stop)
        except Exception as error:
            return started.set_exception(error)
        started.set_result(
            Front(addresses, asyncio.get_running_loop(), stop, next(iter(settings.api_key), None))
        )
        await task

    thread = threading.Thread(target=lambda: uvloop.run(serve()), daemon=True)
    thread.start()
    front = started.result(60)
    try:
        if joins:
            wait_until(lambda: front.is_ready)
        yield front
    finally:
        front.http.close()
        front.channel.close()
        front.request_stop()
        thread.join(60)
    assert not thread.is_alive()


@contextmanager
def open_cell(model, *, worker=(), **settings):
    """A cell with a front inside, and a `front_port` at which others can join."""
    settings = {"front_port": free_ports(1)[0], "api_server_count": 1} | settings
    with fake_cell(model=model, workers=[{"vocab_size": VOCAB_SIZE, **dict(worker)}], **settings) as cell:
        cell.front_port = settings["front_port"]
        yield cell
