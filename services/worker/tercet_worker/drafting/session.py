"""What one stream's drafter has been told, and the one batch that it may owe an answer to."""

import asyncio
from typing import NamedTuple

from tercet.v1 import drafter_pb2
from tercet_worker.sequences import Drafts, Sequence


class DrafterError(Exception):
    """A drafter broke the order of drafter.proto, so its stream must start again."""


class Wish(NamedTuple):
    """A sequence that wants drafts."""

    sequence: Sequence
    output_ids: list[int]  # All that it has sampled since it was added.
    hidden_states: bytes
    max_drafts: int


class _Question(NamedTuple):
    max_drafts: dict[int, int]  # By sequence id, in the order of the updates.
    answer: asyncio.Future[Drafts]


class Session:
    def __init__(self, info: drafter_pb2.DrafterInfo, vocab_size: int) -> None:
        self.needs_hidden_states = info.needs_hidden_states
        self.compilations = info.compilations
        self._vocab_size = vocab_size
        self._num_outputs_sent: dict[int, int] = {}  # For each sequence that the drafter knows.
        self._removed_ids: list[int] = []
        self._requests: asyncio.Queue[drafter_pb2.DraftRequest] = asyncio.Queue(1)
        self._unanswered: _Question | None = None

    @property
    def is_idle(self) -> bool:
        return self._unanswered is None and self._requests.empty()

    def remove(self, sequence_id: int) -> None:
        if self._num_outputs_sent.pop(sequence_id, None) is not None:
            self._removed_ids.append(sequence_id)

    def ask(self, wishes: list[Wish]) -> asyncio.Future[Drafts]:
        """Only while idle. The answer never fails, and need not be waited for."""
        request = drafter_pb2.DraftRequest()
        request.batch.removed_sequence_ids.extend(self._removed_ids)
        self._removed_ids.clear()
        for wish in wishes:
            self._add_update(request.batch, wish)
        self._requests.put_nowait(request)
        max_drafts = {wish.sequence.id: wish.max_drafts for wish in wishes}
        self._unanswered = _Question(max_drafts, asyncio.get_running_loop().create_future())
        return self._unanswered.answer

    async def next_request(self) -> drafter_pb2.DraftRequest:
        return await self._requests.get()

    def receive(self, proposals: drafter_pb2.Proposals) -> None:
        if (question := self._unanswered) is None:
            raise DrafterError("it sent proposals that nobody asked for")
        self._unanswered = None
        self.compilations = proposals.compilations
        question.answer.set_result(_sound_drafts(proposals, question.max_drafts, self._vocab_size))

    def close(self) -> None:
        if self._unanswered is not None:
            self._unanswered.answer.set_result({})

    def _add_update(self, batch: drafter_pb2.DraftBatch, wish: Wish) -> None:
        sequence = wish.sequence
        update = batch.updates.add(
            sequence_id=sequence.id, hidden_states=wish.hidden_states, num_drafts=wish.max_drafts
        )
        if sequence.id not in self._num_outputs_sent:
            update.options.CopyFrom(sequence.draft_options())
            update.token_ids.extend(sequence.token_ids.tolist())
        update.token_ids.extend(wish.output_ids[self._num_outputs_sent.get(sequence.id, 0) :])
        self._num_outputs_sent[sequence.id] = len(wish.output_ids)


def _sound_drafts(proposals: drafter_pb2.Proposals, max_drafts: dict[int, int], vocab_size: int) -> Drafts:
    """Leaves out each sequence's drafts that break a rule, or all if it is unclear whose they are."""
    counts, token_ids = proposals.counts, proposals.token_ids
    if len(counts) != len(max_drafts) or sum(counts) != len(token_ids):
        return {}
    drafts, taken = {}, 0
    for (sequence_id, most), count in zip(max_drafts.items(), counts, strict=True):
        if 0 < count <= most and max(own := token_ids[taken : taken + count]) < vocab_size:
            drafts[sequence_id] = own
        taken += count
    return drafts
