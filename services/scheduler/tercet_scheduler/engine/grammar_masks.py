"""Gives each request its matcher, and computes a step's masks during the worker's forward pass."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tercet.v1 import worker_pb2
from tercet_scheduler.engine.interface import EngineRequest
from tercet_scheduler.engine.request_state import RequestState
from tercet_scheduler.errors import RequestError, as_request_error
from tercet_scheduler.structured_output.compiler import GrammarCompiler
from tercet_scheduler.structured_output.matcher import GrammarMatcher
from tercet_scheduler.structured_output.token_rules import Matcher, RuleMatcher
from tercet_scheduler.text.tokenizer import Tokenizer
from tercet_scheduler.thread_pool import FairThreadPool

type _Result = tuple[worker_pb2.Masks, dict[int, RequestError]]  # With the failures, by sequence id.


class GrammarMasks:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: frozenset[int]) -> None:
        self._compiler = GrammarCompiler(tokenizer.to_json(), eos_token_ids)
        self._token_bytes = tokenizer.token_bytes
        self._eos_token_ids = eos_token_ids
        self._replay_thread = FairThreadPool("matching", 1)
        # One thread, so a sequence that moves between workers still has its masks computed in order.
        self._mask_thread = ThreadPoolExecutor(1, thread_name_prefix="masks")

    async def matchers(self, requests: Sequence[EngineRequest], vocab_size: int) -> dict[int, Matcher]:
        """Return a matcher, by request id, for each request with a grammar or rules, past resumed tokens."""
        compiled, matchers = {}, {}
        for request in requests:
            of_grammar = None
            if grammar := request.grammar:
                if grammar not in compiled:
                    compiled[grammar] = await self._compiler.compile(
                        *grammar, request.tenant, request.cache_salt
                    )
                of_grammar = GrammarMatcher(
                    compiled[grammar], grammar.field, vocab_size, self._eos_token_ids, request.ignore_eos
                )
            matcher: Matcher | None = of_grammar
            if request.rules:
                matcher = RuleMatcher(
                    request.rules, of_grammar, vocab_size, self._eos_token_ids, self._token_bytes
                )
            if matcher:
                matchers[request.request_id] = matcher
                if resumed := request.resumed_token_ids:
                    steps = matcher.replay(resumed, request.resumed_field)
                    await self._replay_thread.run_in_slices(steps, len(resumed), request.tenant)
        return matchers

    async def compute(
        self, step_id: int, states: list[RequestState], drafts: dict[int, list[int]]
    ) -> _Result:
        rows = [(each, len(each.sequence.token_ids), drafts.get(each.sequence.id, [])) for each in states]
        return await asyncio.wrap_future(self._mask_thread.submit(_compute, step_id, rows))

    def close(self) -> None:
        self._mask_thread.shutdown(cancel_futures=True)


def _compute(step_id: int, rows: list[tuple[RequestState, int, list[int]]]) -> _Result:
    sequence_ids: list[int] = []
    bitmasks: list[bytes] = []
    failures = {}
    for state, length, drafts in rows:
        try:
            masks = state.next_masks(length, drafts)
        except Exception as error:  # One grammar's fault must not cost the other rows their step.
            failures[state.sequence.id] = as_request_error(error)
        else:
            sequence_ids += [state.sequence.id] * len(masks)
            bitmasks += masks
    return worker_pb2.Masks(step_id=step_id, sequence_ids=sequence_ids, bitmasks=b"".join(bitmasks)), failures
