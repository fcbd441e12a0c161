"""A histogram that is cheap enough to be told of every message."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.utils import floatToGoString


class Histogram:
    """The library's own takes two locks and scans its buckets."""

    def __init__(self, *bounds: Sequence[float]) -> None:
        """It counts once, at all of these sets of bounds together, and can be read at any one of them."""
        self._bounds = sorted({bound for each in bounds for bound in each})
        self._counts = [0] * (len(self._bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def take(self) -> list[float]:
        """Return what has been observed, for another process's histogram to `add`, and start again."""
        observed = [*self._counts, self.sum]
        self._counts, self.sum = [0] * len(self._counts), 0.0
        return observed

    def add(self, observed: Iterator[float]) -> None:
        """Read as many numbers as `take` gives."""
        self._counts = [count + int(more) for count, more in zip(self._counts, observed, strict=False)]
        self.sum += next(observed)

    def buckets(self, bounds: Sequence[float]) -> list[tuple[str, float]]:
        """Return Prometheus's cumulative buckets."""
        *totals, count = accumulate(self._counts)
        at_most = dict(zip(self._bounds, totals, strict=True))
        return [*((floatToGoString(bound), at_most[bound]) for bound in bounds), ("+Inf", count)]
