"""One choice of a request. Its tokens are the only source of truth: a worker's state can be recomputed."""

import hashlib
import struct
from array import array
from collections.abc import Iterable

from tercet_scheduler.core.crash_count import CrashCount
from tercet_scheduler.core.draft_length import Acceptance
from tercet_scheduler.core.heads import Head
from tercet_scheduler.core.heads.sample import SAMPLE
from tercet_scheduler.core.inputs import HashedSpan
from tercet_scheduler.core.inputs.images import View
from tercet_scheduler.core.lora_adapter import Adapter
from tercet_scheduler.core.phase import Phase, PhaseObserver


class Sequence:
    # Every token reads several of these. Past 30 attributes, CPython would keep them in a slower dictionary.
    __slots__ = (
        *("id", "token_ids", "num_prompt_tokens", "max_len", "stop_token_ids", "head", "finished", "phase"),
        *("crashes", "max_computed_tokens", "priority", "spans", "views", "views_end", "_unsplittable"),
        *("scores_prompt", "needs_host_per_token", "value", "has_failed", "has_started", "epoch", "adapter"),
        *("num_cached_tokens", "num_failed_restores", "acceptance", "cache_salt", "client_salt", "observer"),
        *("cache_scope", "traceparent", "_len_at_phase_start", "_block_hashes", "__weakref__"),
    )

    def __init__(
        self,
        sequence_id: int,
        prompt: Iterable[int],
        *,
        max_tokens: int,
        spans: tuple[HashedSpan, ...] = (),
        views: tuple[View, ...] = (),
        head: Head = SAMPLE,
        resumed: Iterable[int] = (),
        stop_token_ids: frozenset[int] = frozenset(),
        priority: int = 0,
        start_tag: int = 0,
        cache_salt: str = "",
        client_salt: str = "",
        scores_prompt: bool = False,
        needs_host_per_token: bool = False,
        adapter: Adapter | None = None,
        observer: PhaseObserver | None = None,
        traceparent: str = "",
    ) -> None:
        self.id = sequence_id  # Ids rise in order of arrival.
        self.priority = (priority, start_tag, sequence_id)  # Lower runs first, and is preempted last.
        # The prompt, then the confirmed output. It only grows. Until there is output, it may be the
        # caller's own array, which the other choices of the request share.
        self.token_ids = prompt if isinstance(prompt, array) else array("I", prompt)
        self.num_prompt_tokens = len(self.token_ids)
        if output := array("I", resumed):
            self.token_ids = self.token_ids + output
        self.spans = spans
        self.views = views  # Of its images, in order.
        self.views_end = views[-1].end if views else 0
        self._unsplittable = (
            *(range(span.start, span.start + span.length) for span, _, kind in spans if not kind.can_split),
            *(range(view.start, view.end) for view in views if not view.can_split),
        )
        self.head = head
        self.max_len = self.num_prompt_tokens + max_tokens
        self.stop_token_ids = stop_token_ids
        self.scores_prompt = scores_prompt
        self.needs_host_per_token = needs_host_per_token  # For a grammar's mask, or for logprobs.
        self.value: bytes | None = None  # The output of a head that gives no tokens.
        self.finished = False
        self.has_failed = False  # The logits for its next token were not finite.
        self.epoch = 0  # How many times a worker has admitted it.
        self.has_started = False
        self.num_cached_tokens = 0  # Its prefix hit when it first started, with any restored tokens.
        self.num_failed_restores = 0  # Since the last that succeeded.
        self.crashes = CrashCount()
        self.acceptance = Acceptance()
        self.adapter = adapter
        self.cache_salt, self.client_salt = cache_salt, client_salt  # Kept for KV events.
        # No text has the byte 0xff, so no salt can pass for an adapter.
        self.cache_scope = hashlib.sha256(
            (b"\xff" + adapter.digest if adapter else b"") + cache_salt.encode()
        ).digest()
        self.traceparent = traceparent  # The core only passes it on.
        self.phase = Phase.QUEUE
        self.observer = observer
        self._len_at_phase_start = 0
        self._block_hashes: list[bytes] = []
        self.max_computed_tokens = head.max_computed_tokens(self)

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def min_chunk_tokens(self) -> int:
        """The token budget that a step must have for the prompt to get through."""
        if not self.head.can_split:
            return self.num_prompt_tokens
        return max(map(len, self._unsplittable), default=1)

    @property
    def has_grown_in_phase(self) -> bool:
        return len(self.token_ids) > self._len_at_phase_start

    def enter(self, phase: Phase, worker: str = "") -> None:
        if phase is not self.phase:
            self.phase, self._len_at_phase_start = phase, len(self.token_ids)
            if self.observer:
                self.observer.enter(phase, worker)

    def last_split_point(self, position: int) -> int:
        """The last position, up to `position`, at which a prefill chunk or a prefix hit may end."""
        if not self.head.can_split and position < self.num_prompt_tokens:
            return 0
        for positions in self._unsplittable:
            if position in positions:
                return positions.start
        return position

    def drop_block_hashes(self) -> None:
        """Free the hashes until they are next needed. With small blocks they are as large as the tokens."""
        self._block_hashes.clear()

    def block_hashes(self, count: int, block_size: int) -> list[bytes]:
        """The hashes of the first `count` blocks."""
        if count:
            self.block_hash(count - 1, block_size)
        return self._block_hashes[:count]

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Hash the adapter, the salt and all input up to the end of a full block. A cell has one block size.

        The hash is cryptographic because a collision would hand one user's context to another.
        """
        hashes = self._block_hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            parent = hashes[-1] if hashes else self.cache_scope
            content = parent + self.token_ids[start : start + block_size].tobytes()
            for span, content_hash, _ in self.spans:
                if start <= span.start < start + block_size:  # Later blocks inherit it from this one.
                    content += struct.pack("<3I", span.start, span.length, len(content_hash))
                    content += content_hash + span.kind.encode() + b"\0"
            hashes.append(hashlib.sha256(content).digest())
        return hashes[index]
