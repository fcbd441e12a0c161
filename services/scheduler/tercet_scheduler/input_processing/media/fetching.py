"""Fetches the images that a request names by URL, from the hosts of --allowed-media-domains alone."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial

import aiohttp
from yarl import URL

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.errors import RequestError, bad_field, quoted
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.memory_budget import Reservation, Use

_CONNECTIONS_PER_TENANT = 32
_CONNECTIONS_PER_REQUEST = 4
_REDIRECTS = (301, 302, 303, 307, 308)
_COPIES = 2  # As it arrives, and in the request.
# A compressed reply could unpack to any size.
_HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "Tercet"}


class ImageFetcher:
    def __init__(self, allowed_hosts: Collection[str], seconds: float = limits.MAX_FETCH_SECONDS) -> None:
        self._allowed_hosts = allowed_hosts
        self._seconds = seconds
        self._connections = defaultdict[int, asyncio.Semaphore](
            lambda: asyncio.Semaphore(_CONNECTIONS_PER_TENANT)
        )

    async def fetch_all(self, images: Sequence[tuple[str, pb.Image]], reservation: Reservation) -> int:
        """Put each image's file in place of its URL. Returns their total size, which it has charged."""
        first_path, num_bytes = images[0][0], 0
        if len(images) > limits.MAX_IMAGE_URLS:
            path = images[limits.MAX_IMAGE_URLS][0]
            raise bad_field(
                path, f"has an image's URL past the limit of {limits.MAX_IMAGE_URLS} in a request"
            )
        # Nothing is fetched unless every URL is allowed.
        unfetched = iter([(path, image, self._allowed(path, image.url)) for path, image in images])

        def charge(path: str, more_bytes: int) -> None:
            nonlocal num_bytes
            num_bytes += more_bytes
            check_size(path, num_bytes, limits.MAX_TOTAL_MEDIA_BYTES, "or more bytes with the other images")
            reservation.hold(Use.FETCHED, _COPIES * num_bytes)

        async def fetch_in_turn(session: aiohttp.ClientSession) -> None:
            for path, image, url in unfetched:
                async with self._connections[reservation.tenant]:
                    image.data = await self._fetch(session, path, url, charge)

        try:
            async with _session() as session:
                await _run_copies(partial(fetch_in_turn, session), _CONNECTIONS_PER_REQUEST, self._seconds)
        except TimeoutError:
            late = next((path for path, image in images if image.url), first_path)
            raise bad_field(late, f"has an image that was not fetched within {self._seconds:g} s") from None
        return num_bytes

    async def _fetch(
        self, session: aiohttp.ClientSession, path: str, url: URL, charge: Callable[[str, int], None]
    ) -> bytes:
        try:
            for _ in range(1 + limits.MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status not in _REDIRECTS or "location" not in reply.headers:
                        return await _read_file(reply, path, charge)
                    url = self._allowed(path, reply.headers["location"], redirected_from=url)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # The error's own text may quote what a server answered, which the client could not read itself.
            raise bad_field(
                path, f"has an image that could not be fetched ({type(error).__name__})"
            ) from None
        raise bad_field(path, f"has an image whose URL redirects more than {limits.MAX_REDIRECTS} times")

    def _allowed(self, path: str, text: str, redirected_from: URL | None = None) -> URL:
        """Parse a URL, and check the very object that aiohttp will connect by."""
        subject = "has an image whose URL " + ("redirects to one that " if redirected_from else "")
        check_size(path, len(text), limits.MAX_URL_CHARS, "characters in a URL")
        try:
            url = redirected_from.join(URL(text)) if redirected_from else URL(text)
        except ValueError:
            raise bad_field(path, subject + "is malformed") from None
        if url.scheme not in ("http", "https") or not url.raw_host:
            raise bad_field(path, subject + "does not begin with http://, https:// or data:")
        if url.raw_host not in self._allowed_hosts:
            raise bad_field(
                path, subject + f"has the host {quoted(url.raw_host)}, not in --allowed-media-domains"
            )
        return url


async def _run_copies(work: Callable[[], Awaitable[None]], count: int, seconds: float) -> None:
    """Run `work` several times at once, until all end, one raises a RequestError, or the time is up.

    A TaskGroup that fails or is cancelled would keep the whole request in a reference cycle.
    """

    async def run() -> RequestError | None:
        try:
            await work()
        except RequestError as error:
            return error.copy()
        return None

    tasks = [asyncio.create_task(run()) for _ in range(count)]
    try:
        for outcome in asyncio.as_completed(tasks, timeout=seconds):
            if failure := await outcome:
                raise failure.copy()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _session() -> aiohttp.ClientSession:
    """Each request has its own, so that nothing passes from one client to another."""
    return aiohttp.ClientSession(
        headers=_HEADERS, auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar(), trust_env=False
    )


async def _read_file(reply: aiohttp.ClientResponse, path: str, charge: Callable[[str, int], None]) -> bytes:
    if reply.status != 200:
        raise bad_field(path, f"has an image whose server answered with the status {reply.status}")
    check_size(path, reply.content_length or 0, limits.MAX_FETCHED_BYTES, "bytes at its URL")
    file = bytearray()
    async for chunk in reply.content.iter_any():
        check_size(path, len(file) + len(chunk), limits.MAX_FETCHED_BYTES, "or more bytes at its URL")
        charge(path, len(chunk))
        file += chunk
    return bytes(file)
