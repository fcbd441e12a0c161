"""Loads a checkpoint's own image processor, in its PIL form, with the options of --mm-processor-kwargs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub.dataclasses import validate_typed_dict

from tercet_common.errors import StartupError
from tercet_common.inputs.image_families import FAMILIES, Family, Layout
from tercet_common.inputs.image_files import ImageError, open_image
from tercet_common.inputs.span_data import ImageData
from tercet_common.model_files import read_json

NO_OPTIONS = "{}"


class ImageProcessor:
    """Counts an image's features, and makes the tower's inputs. Safe to use from several threads."""

    def __init__(self, folder: Path, options: str = NO_OPTIONS) -> None:
        """`options` is the JSON of --mm-processor-kwargs. Raises StartupError."""
        model_type = read_json(folder / "config.json").get("model_type")
        if not (family := FAMILIES.get(str(model_type))):
            raise StartupError(f"images are not supported for the model_type {model_type!r}")
        given = json.loads(options)
        if unknown := sorted(given.keys() - set(family.options)):
            known = ", ".join(family.options) or "none"
            raise StartupError(f"--mm-processor-kwargs has {unknown[0]!r}, but {model_type} takes {known}")
        config = read_json(folder / "processor_config.json")
        self.options = options
        try:
            self.pretrained = _load(folder, family, family.overrides(config) | given)
            self.family = family(self.pretrained, config)
            self.largest_layout = self.family.largest_layout()
            self.layout(64, 64)
        except Exception as error:  # A damaged file can make transformers raise anything.
            flag = " with --mm-processor-kwargs" if given else ""
            cause = " ".join(str(error).split())
            raise StartupError(f"cannot use the image processor in {folder}{flag}: {cause}") from error

    def layout(self, width: int, height: int) -> Layout:
        """Returns the features of an upright image of this size. Raises ImageError."""
        try:
            layout = self.family.layout(width, height)
        except ValueError as error:
            raise ImageError(f"is refused by the model's processor: {error}") from error
        if layout.num_features <= 0:
            raise ImageError(f"is {width} by {height} pixels, which the model's processor scales to nothing")
        return layout

    def pixels(self, image: ImageData) -> dict[str, np.ndarray]:
        """Decodes the file, and returns the processor's arrays for that one image. Raises ImageError."""
        decoded = open_image(image.file)
        if decoded.size != (image.width, image.height):
            raise ImageError("is damaged: its size is not the one in its header")
        return dict(self.pretrained([decoded], return_tensors="np"))


def _load(folder: Path, family: type[Family], options: dict[str, Any]) -> Any:
    # Imported late, so that the scheduler can hide torch first.
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if not any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")):
        raise ValueError("there is no preprocessor_config.json")
    loaded = AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False, local_files_only=True
    )
    if (name := type(loaded).__name__) not in family.image_processors:
        raise ValueError(f"it is a {name}, and this model_type needs a {family.image_processors[0]}")
    if not loaded.do_resize:
        raise ValueError("do_resize is false, so nothing bounds the size of an image")
    validate_typed_dict(loaded.valid_kwargs, options)
    # Built again, so that an option wins over the file's other spelling of it: `size` over `max_pixels`.
    return type(loaded).from_dict(loaded.to_dict(), **options)
