"""Replies to requests that a test wrote to a socket itself."""

import contextlib
from http.client import HTTPResponse

import httpx


def read_reply(sock):
    with contextlib.closing(HTTPResponse(sock)) as response:
        response.begin()
        return httpx.Response(response.status, content=response.read())
