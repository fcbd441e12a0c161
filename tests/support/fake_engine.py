"""The request handler over an engine that runs only when a test feeds it."""

import asyncio
import itertools
import json
import pickle

import numpy as np
import pytest
from tokenizers import Tokenizer, normalizers

from tercet.v1 import inference_pb2 as pb
from tercet_common.settings import ModelSource, SchedulerSettings
from tercet_scheduler.core.phase import Phase
from tercet_scheduler.engine.grammar_masks import GrammarMasks
from tercet_scheduler.engine.interface import Failure, PhaseChange, Score, ServedModel, TokenOutput
from tercet_scheduler.errors import Reason, RequestError
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.lora.registry import AdapterRegistry
from tercet_scheduler.memory_budget import Reservation
from tercet_scheduler.request_handler import RequestHandler
from tercet_scheduler.tenant_shares import ONLY_TENANT
from tests.support.tiny_tokenizers import EOS

VOCAB_SIZE = 500  # More than any tiny tokenizer has, as with padded embeddings.
CONTEXT = 2048


def copied(value):
    """What a value would be after crossing a process boundary."""
    return pickle.loads(pickle.dumps(value))


class FakeEngine:
    """Has real grammar matchers, and sees only copies of requests. Sequence ids count from 0."""

    def __init__(self, model, text):
        self.model = model
        self.requests = []  # Every one ever started, by sequence id.
        self.matchers = {}  # By sequence id.
        self.outputs = {}  # Of the sequences that are running.
        self.capacity = float("inf")
        self._grammars = GrammarMasks(text.tokenizer, text.eos_token_ids)
        self._sequence_ids = {}

    def connect(self, on_output):
        self._send = on_output

    def served_model(self):
        return self.model

    async def add_requests(self, requests):
        requests = copied(requests)
        matchers = await self._grammars.matchers(requests, self.model.vocab_size)
        requests = [each for each in requests if not each.check_only]
        if len(self.outputs) + len(requests) > self.capacity:
            raise RequestError(Reason.UNAVAILABLE, "no worker is live")
        for request in requests:
            assert request.max_tokens > len(request.resumed_token_ids)
            assert 0 < len(request.prompt_token_ids) <= self.model.max_sequence_len - request.max_tokens
            sequence_id = self._sequence_ids[request.request_id] = len(self.requests)
            self.requests.append(request)
            self.matchers[sequence_id] = matchers.get(request.request_id)
            self.outputs[sequence_id] = list(request.resumed_token_ids)
            self._send(PhaseChange(request.request_id, Phase.QUEUE, ""))
        return ""

    def abort(self, request_id):
        self.outputs.pop(self._sequence_ids.get(request_id), None)

    def fail(self, sequence_id, error):
        del self.outputs[sequence_id]
        self._send(copied(Failure(self.requests[sequence_id].request_id, error)))

    def step(self, sequence_id, token_ids, num_cached_tokens=0):
        """Send the tokens in one output, up to the one that ends the sequence."""
        sent, output = self.requests[sequence_id], self.outputs[sequence_id]
        start, finished = len(output), False
        for token_id in token_ids:
            output.append(token_id)
            if finished := token_id in sent.stop_token_ids or len(output) == sent.max_tokens:
                del self.outputs[sequence_id]
                break
        scores = _scores(sent.sampling, "logprobs", output[start:])
        prompt_scores = [] if start else _scores(sent.sampling, "prompt_logprobs", sent.prompt_token_ids[1:])
        self._send(
            TokenOutput(sent.request_id, output[start:], scores, prompt_scores, num_cached_tokens, finished)
        )

    def allowed(self, sequence_id):
        """The tokens that the sequence's grammar lets follow. Call it once before each step."""
        sent, output = self.requests[sequence_id], self.outputs[sequence_id]
        (mask,) = self.matchers[sequence_id].next_masks(
            [] if len(output) == len(sent.resumed_token_ids) else output[-1:]
        )
        assert len(mask) == -(-self.model.vocab_size // 32) * 4
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def _scores(sampling, field, token_ids):
    """Token t has the logprob -t and the rank t + 1, so the likeliest are 0, 1, 2..."""
    top = range(getattr(sampling, field))
    return [Score(-t, t + 1, top, [-i for i in top]) for t in token_ids if sampling.HasField(field)]


class Bench:
    def __init__(self, folder, *, vocab_size=VOCAB_SIZE, context=CONTEXT, kv_cache_tokens=None, **settings):
        settings = SchedulerSettings(source=ModelSource(model="tiny"), worker_addresses=(), **settings)
        self.text = text = TextConfig(folder, settings)
        self.engine = FakeEngine(ServedModel("Tiny", vocab_size, context, kv_cache_tokens or context), text)
        adapters = AdapterRegistry(settings, self.engine.served_model)
        self.handler = RequestHandler(self.engine, text, adapters, settings)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if (
            self.tokenizer.normalizer
        ):  # Output does not get the space that SentencePiece puts before a prompt.
            self.tokenizer.normalizer = normalizers.Replace(" ", "▁")

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def reservation(self, tenant=ONLY_TENANT):
        return Reservation(self.handler.budget, tenant)

    async def start(self, prompt="Hello", *, tenant=ONLY_TENANT, **fields):
        """`prompt` is a text, a list of token ids or a Chat."""
        kind = {str: "text", list: "token_ids", pb.Chat: "chat"}[type(prompt)]
        prompts = [{kind: {"ids": prompt} if kind == "token_ids" else prompt}]
        request = pb.GenerateRequest(**{"prompts": prompts} | fields)
        return await self.handler.generate(request, self.reservation(tenant))

    async def submit(self, prompt="Hello", **fields):
        with await self.start(prompt, **fields):
            return self.engine.requests[-1]

    async def refusal(self, prompt="Hello", **fields):
        running = set(self.engine.outputs)
        with pytest.raises(RequestError) as raised:
            await self.start(prompt, **fields)
        assert set(self.engine.outputs) == running
        return raised.value

    async def stream(self, output, prompt="Hello", *, step_sizes=(1,), **fields):
        """The pieces of a choice whose model says `output`, a text that it then ends or token ids."""
        token_ids = iter([*self.ids(output), EOS] if isinstance(output, str) else output)
        with await self.start(prompt, **fields) as generation:
            sequence_id, reader, pieces = len(self.engine.requests) - 1, aiter(generation), []
            for size in itertools.cycle(step_sizes):
                if self.engine.requests[sequence_id].grammar:
                    allowed = self.engine.allowed(sequence_id)
                    step = [next(token_ids)]
                    assert step[0] in allowed, f"the grammar forbids {self.tokenizer.id_to_token(step[0])!r}"
                else:
                    step = [next(token_ids), *itertools.islice(token_ids, size - 1)]
                self.engine.step(sequence_id, step)
                pieces += await anext(reader)
                if generation.finished:
                    assert sequence_id not in self.engine.outputs
                    return pieces

    async def reply(self, output, prompt="Hello", **fields):
        return join(await self.stream(output, prompt, **fields))

    async def wander(self, rng, prompt="Hello", **fields):
        """The choice of a model that writes anything that the grammar allows, and likes to close things."""
        closers = {*self.ids('"'), *self.ids("}"), *self.ids("]"), *self.ids(","), EOS}
        with await self.start(prompt, **fields) as generation:
            sequence_id = len(self.engine.requests) - 1
            while sequence_id in self.engine.outputs:
                allowed = self.engine.allowed(sequence_id)
                closing = [each for each in allowed if each in closers]
                self.engine.step(
                    sequence_id, [rng.choice(closing if closing and rng.random() < 0.3 else allowed)]
                )
            return (await asyncio.wait_for(generation.collect(), 10)).choices[0]


def join(pieces):
    """Joins one choice's pieces as a client does."""
    whole = pb.Choice()
    for piece in pieces:
        assert not whole.finish_reason
        text, reasoning, calls = whole.text, whole.reasoning, list(whole.tool_calls)
        whole.MergeFrom(piece)
        whole.text, whole.reasoning = text + piece.text, reasoning + piece.reasoning
        del whole.tool_calls[len(calls) :]
        for call in piece.tool_calls:
            if call.index == len(whole.tool_calls):
                assert call.id and call.name
                whole.tool_calls.append(call)
            else:
                assert not call.id and not call.name
                whole.tool_calls[call.index].arguments_json += call.arguments_json
    return whole


def chat(content="Hi", *, think=False, **fields):
    variables = json.dumps({"think": think})
    return pb.Chat(
        **{"messages": [{"role": "user", "content": content}], "chat_template_kwargs_json": variables}
        | fields
    )
