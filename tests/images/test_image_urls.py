"""An image's URL is fetched only from an allowed host, within limits. Every URL is of a server started here.

That server is at 127.0.0.1, which is allowed, and so also at localhost, which is not.
"""

import asyncio
import gc
import gzip
import tracemalloc
import weakref

import pytest
from aiohttp import web

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.input_processing.media.fetching import ImageFetcher
from tercet_scheduler.memory_budget import Use
from tests.support.image_samples import SAMPLES
from tests.support.media_front import files_of, media_bench

ALLOWED = {"allowed_media_domains": ("127.0.0.1",)}
PADDED = SAMPLES["grey"] + bytes(2**23)


class Site:
    def __init__(self):
        self.requests = []
        self.is_stalling, self.has_lost_client = asyncio.Event(), asyncio.Event()

    def url(self, path, host="127.0.0.1"):
        return f"http://{host}:{self.port}/{path}"

    async def answer(self, request):
        self.requests.append(request)
        match request.match_info["name"]:
            case "redirect":
                return web.Response(
                    status=302, headers={"location": request.query["to"], "set-cookie": "a=b"}
                )
            case "loop":
                return web.Response(status=307, headers={"location": "/loop"})
            case "large":
                return web.Response(body=bytes(limits.MAX_FETCHED_BYTES + 1))
            case "padded":
                return web.Response(body=PADDED)
            case "late":
                await self.is_stalling.wait()
                return web.Response(status=404)
            case "gzip":
                return web.Response(body=gzip.compress(SAMPLES["jpeg"]), headers={"content-encoding": "gzip"})
            case "endless" | "stall" as name:
                await self._never_end(request, stalls=name == "stall")
            case name:
                return web.Response(body=SAMPLES[name]) if name in SAMPLES else web.Response(status=404)

    async def _never_end(self, request, *, stalls):
        reply = web.StreamResponse()
        await reply.prepare(request)
        try:
            while not stalls:
                await reply.write(bytes(2**20))
            await reply.write(PADDED)
            self.is_stalling.set()
            await asyncio.Event().wait()
        finally:
            self.has_lost_client.set()


@pytest.fixture
async def site():
    site, app = Site(), web.Application()
    app.router.add_get("/{name}", site.answer)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    site.port = runner.addresses[0][1]
    yield site
    await runner.cleanup()


@pytest.fixture(scope="module")
def fetching(folder):
    return media_bench(folder, **ALLOWED)


def chat(*urls):
    return pb.Chat(messages=[{"role": "user", "parts": [{"image": {"url": url}} for url in urls]}])


async def test_no_url_is_fetched_by_default_or_for_a_text_model(bench, folder, site):
    assert "--allowed-media-domains" in (await bench.refusal(chat(site.url("jpeg")))).message
    text_only = media_bench(folder, kinds=("prompt_embeds",), **ALLOWED)
    assert "takes only text" in (await text_only.refusal(chat(site.url("jpeg")))).message
    assert not site.requests


async def test_images_come_in_their_order_through_redirects_and_with_no_proxy(fetching, site, monkeypatch):
    monkeypatch.setenv("http_proxy", site.url(""))
    monkeypatch.setenv("no_proxy", "")
    names = ["jpeg", "webp", "grey", "cmyk", "bmp", "palette"]
    request = await fetching.submit(chat(site.url("redirect?to=/jpeg"), *map(site.url, names[1:])))
    assert files_of(request) == [SAMPLES[name] for name in names]
    assert not any("cookie" in each.headers or "://" in each.message.path for each in site.requests)
    assert not any(fetching.handler.budget.used_bytes.values())


async def test_only_allowed_hosts_and_schemes_are_reached(fetching, site, tmp_path):
    (file := tmp_path / "a.jpg").write_bytes(SAMPLES["jpeg"])
    for url, cause in [
        (site.url("jpeg", "localhost"), "has the host 'localhost', not in --allowed-media-domains"),
        (site.url("jpeg", "127.0.0.1@localhost"), "has the host 'localhost'"),
        (f"file://127.0.0.1{file}", "does not begin with http"),
        (f"http://[127.0.0.1:{site.port}", "is malformed"),
    ]:
        site.requests.clear()
        error = await fetching.refusal(chat(site.url("jpeg"), url))
        assert cause in error.message and error.field.endswith("parts[1]")
        assert not site.requests
        error = await fetching.refusal(chat(site.url(f"redirect?to={url}")))
        assert f"redirects to one that {cause}" in error.message
        assert len(site.requests) == 1


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (["missing"], "answered with the status 404"),
        (["loop"], "redirects more than 5 times"),
        (["large"], "has 16777217 bytes at its URL, but the limit is 16777216"),
        (["endless"], "or more bytes at its URL, but the limit is 16777216"),
        (["gzip"], "is not a JPEG"),
        (["jpeg"] * 257, "past the limit of 256"),
        (["a" * 9000], "characters in a URL"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_fetch_that_fails_is_the_request_s_fault(fetching, site, paths, cause):
    error = await fetching.refusal(chat(*map(site.url, paths)))
    assert error.reason is Reason.INVALID and cause in error.message


async def test_a_server_that_does_not_speak_tls_is_not_quoted(fetching, site):
    error = await fetching.refusal(chat(site.url("jpeg").replace("http:", "https:")))
    assert "could not be fetched (Client" in error.message


async def test_fetched_bytes_count_against_the_budget(folder, site):
    bench = media_bench(folder, max_client_memory=32 * 2**20, **ALLOWED)
    assert f"for its {Use.FETCHED.value}" in (await bench.refusal(chat(site.url("endless")))).message


async def test_a_stalled_fetch_holds_up_no_other_request_and_ends_with_its_own(fetching, site):
    stalled = asyncio.create_task(fetching.start(chat(site.url("stall"))))
    await site.is_stalling.wait()
    assert files_of(await fetching.submit(chat(site.url("jpeg"))))
    stalled.cancel()
    await site.has_lost_client.wait()


async def test_a_stalled_fetch_has_a_deadline(fetching, site):
    images = [("part", pb.Image(url=site.url("stall")))]
    with pytest.raises(RequestError, match=r"part has an image that was not fetched within 0\.05 s"):
        await ImageFetcher(["127.0.0.1"], seconds=0.05).fetch_all(images, fetching.reservation())


@pytest.mark.parametrize("ending", ["endless", "late", "timeout", "cancel"])
async def test_a_failed_fetch_is_freed_without_the_collector(fetching, site, ending):
    class Images(list):
        """It stands for the request, whose memory tracemalloc cannot see."""

    paths = ["padded", "stall"] + [ending] * (ending in ("endless", "late"))
    images = Images((path, pb.Image(url=site.url(path))) for path in paths)
    request = weakref.ref(images)
    fetcher = ImageFetcher(["127.0.0.1"], seconds=0.2 if ending == "timeout" else 60)
    gc.disable()
    tracemalloc.start()
    try:
        with fetching.reservation() as reservation:
            task = asyncio.create_task(fetcher.fetch_all(images, reservation))
            if ending == "cancel":
                await site.is_stalling.wait()
                task.cancel()
            await asyncio.wait([task])
        assert task.cancelled() or isinstance(task.exception(), RequestError)
        del task, images
        await fetching.submit(chat(site.url("jpeg")))
        assert request() is None
        assert tracemalloc.get_traced_memory()[0] < len(PADDED) / 4
    finally:
        tracemalloc.stop()
        gc.enable()
