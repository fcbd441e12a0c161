"""Images. The tower encodes one view at a time: the whole image, a tile or a crop.

A view's output is its features, each of which takes the place of one token's embedding.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tercet_common.inputs.span_data import ImageData
from tercet_scheduler.core.inputs import HashedSpan, InputKind, InputSpan


class Images(InputKind):
    def for_worker(self, span: InputSpan, num_computed_tokens: int) -> InputSpan | None:
        """The size alone decides the rotary positions. The file is sent only if a view must be encoded."""
        return span._replace(data=ImageData.without_file(span.data))


class Tower(NamedTuple):
    """What the workers of a cell agree on about their vision tower. `TowerInfo` in worker.proto has more."""

    feature_token_id: int
    view_features: int  # 0 if an image is one view, of any size.
    max_view_features: int
    is_bidirectional: bool
    tokens_per_feature: float
    tokens_per_feature_pair: float

    def cost(self, num_features: int) -> int:
        """What it takes to encode a view, in tokens of a step's budget."""
        return math.ceil(
            num_features * (self.tokens_per_feature + num_features * self.tokens_per_feature_pair)
        )


class Image(NamedTuple):
    key: bytes  # Names its content, under its request's API key and salt.
    number: int  # Its place among the prompt's images, from 1.
    data: bytes


class View(NamedTuple):
    image: Image
    index: int  # type: ignore[assignment]  # Among its image's views.
    start: int  # The position of its first feature.
    end: int  # Just past its last. Tokens of text may lie between them.
    num_features: int
    cost: int  # Of encoding it, in tokens of a step's budget.
    can_split: bool

    @property
    def key(self) -> tuple[bytes, int]:
        return self.image.key, self.index


def find_views(
    images: Sequence[HashedSpan], token_ids: Sequence[int], cache_salt: str, tower: Tower
) -> Iterator[View]:
    """Yield the views of a prompt's images, in order."""
    for number, (span, content_hash, _) in enumerate(images, 1):
        image = Image(hashlib.sha256(content_hash + cache_salt.encode()).digest(), number, span.data)
        in_span = enumerate(token_ids[span.start : span.start + span.length], span.start)
        positions = [position for position, token_id in in_span if token_id == tower.feature_token_id]
        size = tower.view_features or len(positions) or 1
        for index, first in enumerate(range(0, len(positions), size)):
            own = positions[first : first + size]
            cost = tower.cost(len(own))
            yield View(image, index, own[0], own[-1] + 1, len(own), cost, not tower.is_bidirectional)
