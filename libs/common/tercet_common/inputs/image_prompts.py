"""Puts images into a prompt as transformers' processor does, and finds where their features go."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tercet_common.errors import StartupError
from tercet_common.inputs.image_families import Family, Layout
from tercet_common.inputs.image_files import ImageError

if TYPE_CHECKING:
    from transformers import TokenizersBackend


class ImagePrompts:
    """The whole text is expanded and then tokenized, since a line break may merge with one beside it."""

    def __init__(self, family: Family, tokenizer: "TokenizersBackend") -> None:
        self._family, self._tokenizer = family, tokenizer
        try:
            self.tokens = family.tokens(tokenizer)
        except AttributeError as error:
            raise StartupError(f"the tokenizer does not name its image tokens: {error}") from error
        self.feature_id: int = tokenizer.backend_tokenizer.token_to_id(self.tokens.feature)
        if self.feature_id is None:
            raise StartupError(f"the tokenizer lacks the image token {self.tokens.feature!r}")

    def expand(self, text: str, layouts: Sequence[Layout]) -> str:
        """Replaces each placeholder in a rendered chat with its image's tokens. Raises ImageError."""
        first, *rest = text.split(self.tokens.placeholder)
        if len(rest) > len(layouts):
            raise _spelled(self.tokens.placeholder)
        if len(rest) < len(layouts):
            raise ImageError("has an image that the chat template leaves out")
        images = (self._family.expand(layout, self._tokenizer) for layout in layouts)
        return first + "".join(image + after for image, after in zip(images, rest, strict=True))

    def locate(self, token_ids: Sequence[int], layouts: Sequence[Layout]) -> list[range]:
        """Returns each image's span in the expanded prompt, from its first feature to its last."""
        positions = [index for index, token_id in enumerate(token_ids) if token_id == self.feature_id]
        if len(positions) != sum(layout.num_features for layout in layouts):
            raise _spelled(self.tokens.feature)
        spans, num_taken = [], 0
        for layout in layouts:
            spans.append(range(positions[num_taken], positions[num_taken + layout.num_features - 1] + 1))
            num_taken += layout.num_features
        return spans


def _spelled(token: str) -> ImageError:
    return ImageError(f"has images, so its text may not spell the model's image token, {token}")
