"""The budget for the bodies that are arriving over HTTP."""

import asyncio

import pytest
from starlette.responses import Response

from tercet_scheduler.fronts.http.exchange import Exchange
from tercet_scheduler.limits import MAX_BACKLOG_BYTES, MAX_REQUEST_BYTES


async def upload(exchange, method="POST", *, stalls=False):
    """Sends a piece of a body, and then its end unless it stalls. Gives the status."""
    pieces = asyncio.Queue()
    pieces.put_nowait({"type": "http.request", "body": bytes(MAX_REQUEST_BYTES), "more_body": True})
    if not stalls:
        pieces.put_nowait({"type": "http.request", "body": b"", "more_body": False})
    sent = asyncio.Queue()
    await exchange({"type": "http", "method": method, "headers": [], "state": {}}, pieces.get, sent.put)
    return sent.get_nowait()["status"]


@pytest.mark.parametrize(("method", "ending", "meanwhile"), [("POST", 408, 429), ("GET", 200, 200)])
async def test_uploads_that_stall_keep_others_out_only_for_a_while(method, ending, meanwhile):
    exchange = Exchange(Response(), max_pause_seconds=0.05)
    stalled = [upload(exchange, method, stalls=True) for _ in range(MAX_BACKLOG_BYTES // MAX_REQUEST_BYTES)]
    assert await asyncio.gather(*stalled, upload(exchange)) == [ending] * len(stalled) + [meanwhile]
    assert await upload(exchange) == 200
