"""The sequences that wait for one data rank's blocks, in order of rank."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from tercet_scheduler.core.placement import Placement
from tercet_scheduler.core.sequence import Sequence

by_rank = attrgetter("rank")


class Queue:
    """New sequences and those being handed over share it, so that neither kind starves the other."""

    def __init__(self) -> None:
        self.num_tokens = 0  # To compute, at most. One that is handed over brings its own.
        self._sequences: list[Sequence] = []
        self._sources: dict[int, Placement] = {}

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence:
        return self._sequences[0]

    def source_of(self, sequence: Sequence) -> Placement | None:
        """Its place on the worker that is handing it over, if one is."""
        return self._sources.get(sequence.id)

    def add(self, sequence: Sequence, source: Placement | None) -> None:
        insort(self._sequences, sequence, key=by_rank)
        if source is None:
            self.num_tokens += len(sequence.token_ids)
        else:
            self._sources[sequence.id] = source

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[bisect_left(self._sequences, sequence.rank, key=by_rank)]
        if self._sources.pop(sequence.id, None) is None:
            self.num_tokens -= len(sequence.token_ids)
