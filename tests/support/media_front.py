"""The real HTTP and gRPC servers of a model that takes images, over an engine that always says "Hello"."""

import asyncio
import dataclasses
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS, ImageData
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.frontend.idle_connections import ConnectionTracker
from tercet_scheduler.frontend.responses.store import ResponseStore
from tercet_scheduler.frontend.servers import FrontendServers
from tests.support.checkpoints import edit_config
from tests.support.endpoints import Endpoints
from tests.support.fake_engine import Bench
from tests.support.tiny_processors import write_processor
from tests.support.tiny_tokenizers import EOS

WIDTH = 8


def media_bench(folder, model_type="qwen3_vl", *, kinds=(IMAGE, PROMPT_EMBEDS), width=WIDTH, **options):
    """A folder that has no files yet is given those of `model_type`."""
    if not (folder / "config.json").exists():
        write_processor(folder, model_type)
        edit_config(folder, text_config={"hidden_size": width, "num_attention_heads": 2})
    bench = Bench(folder, **options)
    bench.engine.model = dataclasses.replace(bench.engine.model, input_kinds=("token_ids", *kinds))
    return bench


def files_of(request):
    return [ImageData.decode(span.data).file for span in request.spans if span.kind == IMAGE]


class MediaFront(Endpoints):
    def __init__(self, addresses, bench):
        super().__init__(*addresses)
        self.bench = bench

    @property
    def last_request(self):
        return self.bench.engine.requests[-1]

    @property
    def last_prompt(self):
        return self.bench.text.tokenizer.decode(list(self.last_request.prompt_token_ids))


def _answer_at_once(bench):
    engine, add_requests, reply = bench.engine, bench.engine.add_requests, [*bench.ids("Hello"), EOS]

    async def add_and_answer(requests):
        await add_requests(requests)
        for sequence_id, output in list(engine.outputs.items()):
            engine.step(sequence_id, reply[len(output) :])

    engine.add_requests = add_and_answer


@contextmanager
def media_front(folder, *, width=WIDTH, **settings):
    bench, started = media_bench(folder, width=width, **settings), Future()
    _answer_at_once(bench)
    fields = {"source": ModelSource(model="tiny"), "worker_addresses": (), "port": 0, "grpc_port": 0}

    async def serve():
        own = SchedulerSettings(**fields | settings)
        store, stop = ResponseStore(own.max_stored_responses_memory), asyncio.Event()

        async def use_store(call):
            return store.answer(call)

        cell = SimpleNamespace(is_ready=True, started=0, status=None, use_store=use_store)
        servers = FrontendServers(own, bench.handler, cell, ConnectionTracker(8192))
        started.set_result((await servers.start(), asyncio.get_running_loop(), stop))
        await stop.wait()
        await servers.stop()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    addresses, loop, stop = started.result(60)
    front = MediaFront(addresses, bench)
    try:
        yield front
    finally:
        front.channel.close()
        loop.call_soon_threadsafe(stop.set)
        thread.join(60)
