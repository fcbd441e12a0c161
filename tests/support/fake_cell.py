"""The real scheduler with fake workers, on a thread of its own.

with fake_cell() as cell:
    cell.say("Hello")               # the text of every reply from now on
    cell.worker.paused = True       # see FakeWorker
    cell.stub, cell.http_url, cell.grpc_address, cell.metric(name), cell.wait_idle()

With TERCET_TEST_FRONTS=2, every such cell has two fronts apart from its engine.
"""

import asyncio
import functools
import os
import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tercet_common import model_files
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler import main
from tests.support.endpoints import MODEL, Endpoints, wait_until
from tests.support.fake_worker import FakeWorker, worker_info
from tests.support.fronts import FrontTasks

EOS = 2
NUM_FRONTS = int(os.environ.get("TERCET_TEST_FRONTS", 1))


@functools.cache
def text_folder(model):
    return model_files.fetch(ModelSource(model=model), weights=False)


@functools.cache
def _tokenizer_fingerprint(model):
    return model_files.tokenizer_fingerprint(text_folder(model))


class FakeCell(Endpoints):
    def __init__(self, addresses, workers, folder, loop, stop, settings):
        api_key = settings.get("api_key", [None])[0]
        super().__init__(*addresses, api_key=api_key, grpc_socket=settings.get("grpc_socket"))
        self.workers = workers
        self.worker = workers[0]
        self._folder = folder
        self._loop = loop
        self._stop = stop

    @functools.cached_property
    def tokenizer(self):
        return Tokenizer.from_file(str(self._folder / "tokenizer.json"))

    @property
    def has_stopped(self):
        return self._loop.is_closed()

    def sample(self, name, **labels):
        """The sum of a metric's samples that have these labels. Unlike `metric`, it sends the API key."""
        reply = httpx.get(f"{self.http_url}/metrics", headers=self._metadata, trust_env=False, verify=False)
        samples = [each for family in text_string_to_metric_families(reply.text) for each in family.samples]
        values = [
            each.value for each in samples if each.name == name and labels.items() <= each.labels.items()
        ]
        assert values, f"no sample of {name} has {labels}"
        return sum(values)

    def say(self, text):
        """Makes every reply this text, then the end token."""
        token_ids = [*self.tokenizer.encode(text, add_special_tokens=False).ids, EOS]
        for worker in self.workers:
            worker.script = lambda sequence: token_ids[min(len(sequence.output), len(token_ids) - 1)]

    def run(self, coroutine):
        """Runs a coroutine on the cell's loop, such as `cell.worker.stop()`."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def request_stop(self):
        """What SIGTERM does."""
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop.set)


def fake_cell(*, model=MODEL, workers=({},), num_live=None, **settings):
    """Each of `workers` holds arguments of `worker_info`; `settings` are those of SchedulerSettings."""
    fingerprint = {"tokenizer_fingerprint": _tokenizer_fingerprint(model)}
    fakes = [FakeWorker(worker_info(**fingerprint | fields)) for fields in workers]
    return cell_of(fakes, model=model, num_live=num_live, **settings)


@contextmanager
def cell_of(fakes, *, model=MODEL, num_live=None, **settings):
    folder = text_folder(model)
    started, ended = Future(), Future()

    async def serve():
        for fake in fakes:
            await fake.start()
        loop, stop = asyncio.get_running_loop(), asyncio.Event()
        await main.serve(
            SchedulerSettings(
                source=ModelSource(model=model),
                **{"worker_addresses": tuple(fake.address for fake in fakes)}
                | {"port": 0, "grpc_port": 0, "shutdown_timeout": 1.0, "worker_wait_timeout": 0}
                | {"api_server_count": NUM_FRONTS}
                | settings,
            ),
            folder,
            lambda *addresses: started.set_result(FakeCell(addresses, fakes, folder, loop, stop, settings)),
            stop,
            FrontTasks(folder),
        )
        for fake in fakes:
            await fake.stop()

    def run():
        try:
            ended.set_result(uvloop.run(serve()))
        except BaseException as error:
            (ended if started.done() else started).set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    cell = started.result(60)
    try:
        expected = len(fakes) if num_live is None else num_live
        wait_until(lambda: sum(worker.live for worker in cell.status().workers) >= expected)
        yield cell
    finally:
        cell.channel.close()
        cell.request_stop()
        ended.result(60)
    assert not [error for fake in fakes for error in fake.errors]
