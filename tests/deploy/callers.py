"""Clients that never retry, each on a connection of its own."""

import json
from contextlib import contextmanager

import grpc
import httpx

from tercet.v1 import inference_pb2 as pb
from tercet.v1 import inference_pb2_grpc


@contextmanager
def http_caller(address, stream):
    """Gives a function from a prompt's one token and `max_tokens` to the reply's tokens."""

    def call(token_id, max_tokens):
        body = {"prompt": [token_id], "max_tokens": max_tokens, "stream": stream, "return_token_ids": True}
        text = client.post("/v1/completions", json=body).raise_for_status().text
        if stream:
            *chunks, last = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
            assert last == "[DONE]", last
        replies = map(json.loads, chunks if stream else [text])
        return [each for reply in replies for choice in reply["choices"] for each in choice["token_ids"]]

    limits = httpx.Limits(keepalive_expiry=None)
    with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60, limits=limits) as client:
        yield call


@contextmanager
def grpc_caller(address, stream):
    def call(token_id, max_tokens):
        request = pb.GenerateRequest(prompts=[{"token_ids": {"ids": [token_id]}}], max_tokens=max_tokens)
        if stream:
            replies = stub.StreamGenerate(pb.StreamGenerateRequest(request=request), timeout=60)
        else:
            replies = [stub.Generate(request, timeout=60)]
        return [each for reply in replies for choice in reply.choices for each in choice.token_ids]

    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        stub = inference_pb2_grpc.InferenceServiceStub(channel)
        yield call
