"""What the scheduler reads from a checkpoint and its flags in order to take images and prompt embeddings."""

import functools
import logging
from pathlib import Path
from typing import NamedTuple

from tercet_common.errors import StartupError
from tercet_common.inputs.embedding_width import read_embedding_width
from tercet_common.inputs.image_families import FAMILIES
from tercet_common.inputs.image_processor import NO_OPTIONS, ImageProcessor
from tercet_common.inputs.image_prompts import ImagePrompts
from tercet_common.model_files import read_json
from tercet_common.settings import FrontendSettings
from tercet_scheduler.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class ImageSupport(NamedTuple):
    processor: ImageProcessor
    prompts: ImagePrompts


class MediaConfig:
    def __init__(self, folder: Path, tokenizer: Tokenizer, settings: FrontendSettings) -> None:
        self._folder = folder
        self.max_images = settings.limit_mm_per_prompt
        self.images = _load_image_support(folder, tokenizer, settings.mm_processor_kwargs)

    @functools.cached_property
    def embedding_width(self) -> int:
        return read_embedding_width(self._folder)


def _load_image_support(folder: Path, tokenizer: Tokenizer, options: str) -> ImageSupport | None:
    """A checkpoint whose processor cannot be used still serves text, unless a flag asks for the processor."""
    if options == NO_OPTIONS and str(read_json(folder / "config.json").get("model_type")) not in FAMILIES:
        return None
    try:
        processor = ImageProcessor(folder, options)
        return ImageSupport(processor, ImagePrompts(processor.family, tokenizer.pretrained))
    except StartupError as error:
        if options != NO_OPTIONS:
            raise
        logger.warning("images will be refused: %s", error)
        return None
