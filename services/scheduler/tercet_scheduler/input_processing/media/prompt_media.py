"""Carries one prompt's images and embeddings through its chat template and tokenizer, to its spans.

Each travels as a random mark among its message's texts, which survives any rewriting of the history.
Just before the template, an image's mark becomes the model's own text for an image. The marks of embeddings
pass through the template, and the prompt is tokenized around them.
"""

import re
import uuid
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tercet_common.inputs.image_families import Layout
from tercet_common.inputs.image_files import ImageError, read_size
from tercet_common.inputs.span_data import EMBEDS_TOKEN_ID, IMAGE, PROMPT_EMBEDS, EmbedsData, ImageData
from tercet_common.text.content_format import JsonObject
from tercet_scheduler import limits
from tercet_scheduler.content import Embeds, Image, Media
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.errors import bad_field
from tercet_scheduler.input_processing.media.config import ImageSupport, MediaConfig
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.text.tokenizer import Tokenizer

_ROWS_CHECKED_AT_ONCE = 256


class _MeasuredImage(NamedTuple):
    layout: Layout
    data: bytes  # Its span's.


class PromptMedia:
    def __init__(self, path: str, config: MediaConfig, input_kinds: Collection[str]) -> None:
        """`path` names the prompt in errors, and `input_kinds` are those that the workers take."""
        self._path, self._config, self._input_kinds = path, config, input_kinds
        self._images: dict[str, _MeasuredImage] = {}  # By mark.
        self._images_in_order: list[_MeasuredImage] = []
        self._embeds: dict[str, EmbedsData] = {}  # By mark.
        self.num_tokens = 0  # The positions that hold features or embeddings.
        self.num_pixels = 0

    @property
    def has_embeds(self) -> bool:
        return bool(self._embeds)

    @property
    def image_text(self) -> str:
        """What `place_images` writes for each image, or "" if there is none."""
        return self._support.prompts.tokens.part if self._images else ""

    def add(self, media: Media) -> str:
        """Validate an image or embeddings, and return the mark that stands for it."""
        mark = f"{self._nonce}{len(self._images) + len(self._embeds):08x}"
        if isinstance(media, Image):
            self._images[mark] = self._measure(media)
        else:
            self._embeds[mark] = self._checked(media)
        check_size(self._path, self.num_tokens, limits.MAX_MEDIA_TOKENS, "or more tokens of media")
        return mark

    def place_images(self, messages: list[JsonObject]) -> list[JsonObject]:
        """Replace the images' marks by `image_text`, and note the order in which they now come."""

        def place(mark: re.Match[str]) -> str:
            if mark[0] not in self._images:
                return mark[0]
            self._images_in_order.append(self._images[mark[0]])
            return self.image_text

        if not self._images:
            return messages
        placed = [
            each | {"content": [self._marks.sub(place, t) for t in each["content"]]} for each in messages
        ]
        if len(self._images_in_order) != len(self._images):
            raise bad_field(self._path, "has an image that the chat template leaves out")
        return placed

    def encode(
        self, text: str, tokenizer: Tokenizer, *, add_special_tokens: bool
    ) -> tuple[list[int], list[InputSpan]]:
        """Tokenize a prompt in which the images have been placed, and return its spans too."""
        if not self._images:
            return self._encode_around_embeds(text, tokenizer, add_special_tokens)
        prompts, layouts = self._support.prompts, [image.layout for image in self._images_in_order]
        try:
            text = prompts.expand(text, layouts)
            token_ids, spans = self._encode_around_embeds(text, tokenizer, add_special_tokens)
            places = prompts.locate(token_ids, layouts)
        except ImageError as error:
            raise bad_field(self._path, str(error)) from None
        for place, image in zip(places, self._images_in_order, strict=True):
            spans.append(InputSpan(IMAGE, place.start, len(place), image.data))
        return token_ids, sorted(spans, key=lambda span: span.start)

    @cached_property
    def _nonce(self) -> str:
        return uuid.uuid4().hex

    @cached_property
    def _marks(self) -> re.Pattern[str]:
        return re.compile(f"({self._nonce}[0-9a-f]{{8}})")

    @property
    def _support(self) -> ImageSupport:
        assert self._config.images
        return self._config.images

    def _measure(self, image: Image) -> _MeasuredImage:
        self._check_room_for_image(image.path)
        if image.file is None:
            raise bad_field(
                image.path,
                "has an image's URL, but this server fetches none; send the image itself, "
                "or start the server with --allowed-media-domains",
            )
        processor = self._support.processor
        try:
            width, height = read_size(image.file)
            layout = processor.layout(width, height)
        except ImageError as error:
            raise bad_field(image.path, f"has an image that {error}") from None
        self.num_tokens += layout.num_features
        self.num_pixels += width * height
        return _MeasuredImage(layout, ImageData(width, height, processor.options, image.file).encode())

    def _check_room_for_image(self, path: str) -> None:
        if len(self._images) >= (most := self._config.max_images):
            raise bad_field(self._path, f"has more than {most} images, the limit (--limit-mm-per-prompt)")
        if IMAGE not in self._input_kinds:
            raise bad_field(
                path,
                "has an image, but this cell takes only text. Either Tercet runs no vision tower for its "
                "model, or its workers were started without one (--language-model-only)",
            )
        if not self._config.images:
            raise bad_field(path, "has an image, but the scheduler has no image processor; its log says why")

    def _checked(self, embeds: Embeds) -> EmbedsData:
        path, data = embeds.path, embeds.data
        if PROMPT_EMBEDS not in self._input_kinds:
            raise bad_field(path, "has embeddings, which need a cell with --enable-prompt-embeds")
        if data.width != (width := self._config.embedding_width):
            raise bad_field(path, f"has embeddings of width {data.width}, but the model's have {width}")
        for start in range(0, data.num_rows, _ROWS_CHECKED_AT_ONCE):
            if not np.isfinite(data.rows(start, start + _ROWS_CHECKED_AT_ONCE)).all():
                raise bad_field(path, "has embeddings with a value that is NaN or infinite")
        self.num_tokens += data.num_rows
        return data

    def _encode_around_embeds(
        self, text: str, tokenizer: Tokenizer, add_special_tokens: bool
    ) -> tuple[list[int], list[InputSpan]]:
        first, *rest = self._marks.split(text) if self._embeds else [text]
        marks, texts = rest[::2], rest[1::2]
        if sorted(marks) != sorted(self._embeds):
            raise bad_field(self._path, "has embeddings that the chat template leaves out or repeats")
        repeated = self._support.prompts.tokens.feature if self._images else ""
        token_ids = tokenizer.encode(first, add_special_tokens=add_special_tokens, repeated=repeated)
        spans = []
        for mark, after in zip(marks, texts, strict=True):
            embeds = self._embeds[mark]
            spans.append(InputSpan(PROMPT_EMBEDS, len(token_ids), embeds.num_rows, embeds.encode()))
            token_ids += [EMBEDS_TOKEN_ID] * embeds.num_rows
            token_ids += tokenizer.encode_continuation(after, repeated=repeated)
        return token_ids, spans


def cut_spans(spans: Sequence[InputSpan], cut: int) -> tuple[int, list[InputSpan]]:
    """Drop a prompt's first `cut` positions, and the rest of any image that they end in.

    Returns the number of positions to drop, and the spans of what is left.
    """
    kept = []
    for span in spans:
        if (stop := span.start + span.length) <= cut:
            continue
        if span.start >= cut:
            kept.append(span._replace(start=span.start - cut))
        elif span.kind == IMAGE:
            cut = stop
        else:
            rest = EmbedsData.decode(span.data).last_rows(stop - cut)
            kept.append(InputSpan(span.kind, 0, rest.num_rows, rest.encode()))
    return cut, kept


def keep_spans(spans: Sequence[InputSpan], end: int) -> tuple[int, list[InputSpan]]:
    """Keep a prompt's first `end` positions, but for the start of any image that they end in.

    Returns the number of positions to keep, and their spans.
    """
    kept = []
    for span in spans:
        if span.start + span.length <= end:
            kept.append(span)
        elif span.start < end and span.kind == IMAGE:
            end = span.start
        elif span.start < end:
            embeds, length = EmbedsData.decode(span.data), end - span.start
            values = embeds.values[: length * (len(embeds.values) // span.length)]
            kept.append(span._replace(length=length, data=embeds._replace(values=values).encode()))
    return end, kept
