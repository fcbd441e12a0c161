"""Fits the views of images into the rows of one data-parallel rank.

A view is encoded in the first step that computes one of its tokens, unless the encoder cache has it. Its cost
counts against that step's budget. A step's first view is encoded whatever it costs, so every prompt ends.
"""

from bisect import bisect_right
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from tercet_common.protocol import LOADED_IMAGES_PER_RANK
from tercet_scheduler.core.allocation import Allocation
from tercet_scheduler.core.encoder.cache import EncoderCache
from tercet_scheduler.core.encoder.image_loads import ImageLoads
from tercet_scheduler.core.inputs.images import Image, View
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.stats import Totals


class ViewUse(NamedTuple):
    """A View of worker.proto."""

    allocation: Allocation
    view: View
    blocks: list[int]
    image_id: int | None  # Set if the step encodes the view, from this loaded image.


class _Fit(NamedTuple):
    allocation: Allocation
    views: list[View]
    cost: int


class ViewScheduler:
    def __init__(self, num_blocks: int, loads: ImageLoads, totals: Totals) -> None:
        self._cache = EncoderCache(num_blocks)
        self._loads = loads
        self._totals = totals
        # The running sequences that have views left. One that is inside a view keeps it pinned.
        self._unfinished: dict[Allocation, View | None] = {}
        # The rest is for the plan being made.
        self._fitted: _Fit | None = None
        self._uses: list[ViewUse] = []
        self._has_encoded = self._lacks_room = False

    def fit(self, allocation: Allocation, most_tokens: int, budget: int) -> int:
        """Return how many tokens a row can have, if it and its encodings are to stay within `budget`."""
        self._unfinished.setdefault(allocation, None)
        self._loads.request(allocation, self._next_images(allocation))
        start, cost = allocation.num_computed_tokens, 0
        end = start + most_tokens
        views: list[View] = []
        for view in _views_left(allocation):
            if view.start >= end:
                break
            is_new = view not in self._cache and all(each.key != view.key for each in views)
            is_affordable = min(view.end, end) - start + cost + view.cost <= budget
            may_encode = is_affordable or not (self._has_encoded or cost)
            is_ready = not is_new or (may_encode and self._loads.ready_id(view.image) is not None)
            if not (is_ready and self._has_room(allocation, [*views, view])):
                end = max(start, view.start)
                break
            views.append(view)
            cost += is_new * view.cost
            end = allocation.sequence.last_split_point(min(end, max(view.end, start + budget - cost)))
        self._fitted = _Fit(allocation, views, max(0, min(cost, budget - (end - start))))
        return end - start

    def begin_row(self, allocation: Allocation) -> int:
        """Take the views that `fit` found for a row, if any. Return what their encodings add to its cost."""
        if self._fitted is None or self._fitted.allocation is not allocation:
            return 0
        _, views, cost = self._fitted
        cached = [view for view in views if view in self._cache]
        for view in cached:  # Or the row's new views could evict them.
            self._cache.pin(view)
        for view in views:
            if view in self._cache:
                self._totals.encoder_cache_hits += view is not self._unfinished[allocation]
                image_id = None
            else:
                self._totals.encoded_views += 1
                image_id, self._has_encoded = self._loads.ready_id(view.image), True
            self._uses.append(ViewUse(allocation, view, self._cache.pin(view), image_id))
        for view in cached:
            self._cache.unpin(view)
        return cost

    def is_about_to_compute(self, sequence: Sequence, block_size: int) -> bool:
        """Whether the next block of a prompt with views left would be part of this sequence's prefix hit."""
        num_blocks = sequence.head.max_prefix_hit(sequence) // block_size if sequence.views else 0
        for other in self._unfinished:
            index = other.num_computed_tokens // block_size
            is_full = index < min(num_blocks, len(other.sequence.token_ids) // block_size)
            if is_full and sequence.block_hash(index, block_size) == other.sequence.block_hash(
                index, block_size
            ):
                return True
        return False

    def end_plan(self) -> list[ViewUse]:
        """Return the plan's views. Steps run in order, so any later plan may reuse their blocks."""
        if not self._unfinished:
            return []
        uses, self._uses, self._fitted = self._uses, [], None
        self._has_encoded = self._lacks_room = False
        for allocation, view, *_ in uses:
            self._unpin(allocation)
            self._unfinished[allocation] = view
        for allocation, last in list(self._unfinished.items()):
            if last and last.end <= allocation.num_computed_tokens:
                self._unpin(allocation)
            if allocation.num_computed_tokens >= allocation.sequence.views_end:
                self.release(allocation)
            else:
                allocation.fast_path_until = 0  # Even a row of one token may have a feature.
                self._loads.keep_only(allocation, self._next_images(allocation))
        return uses

    def release(self, allocation: Allocation) -> None:
        """Take back what a sequence holds, once it has no views left or stops running here."""
        if allocation in self._unfinished:
            self._unpin(allocation)
            self._loads.keep_only(allocation, ())
            del self._unfinished[allocation]

    def _has_room(self, allocation: Allocation, views: list[View]) -> bool:
        """Once a sequence lacks room, those behind it may only finish the views that they have begun."""
        if views[-1] is self._unfinished[allocation]:
            return True
        self._lacks_room = self._lacks_room or not self._cache.has_room_for(views)
        return not self._lacks_room

    def _unpin(self, allocation: Allocation) -> None:
        if view := self._unfinished[allocation]:
            self._cache.unpin(view)
            self._unfinished[allocation] = None

    def _next_images(self, allocation: Allocation) -> list[Image]:
        """Those of a sequence's next few images that have a view to encode."""
        by_image = islice(groupby(_views_left(allocation), attrgetter("image")), LOADED_IMAGES_PER_RANK)
        return [image for image, views in by_image if not all(view in self._cache for view in views)]


def _views_left(allocation: Allocation) -> tuple[View, ...]:
    views = allocation.sequence.views
    return views[bisect_right(views, allocation.num_computed_tokens, key=attrgetter("end")) :]
