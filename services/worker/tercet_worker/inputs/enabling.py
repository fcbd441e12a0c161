"""Gives a loaded model the kinds of input that its settings ask for."""

import dataclasses
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.inputs.image_processor import ImageProcessor
from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS
from tercet_common.settings import WorkerSettings
from tercet_runtime.model import Model


def wants_text_only(settings: WorkerSettings) -> bool:
    return settings.language_model_only or not settings.limit_mm_per_prompt


def with_inputs(model: Model, folder: Path, settings: WorkerSettings) -> Model:
    kinds, tower = model.input_kinds, model.tower
    if tower:
        try:
            tower = dataclasses.replace(tower, processor=ImageProcessor(folder, settings.mm_processor_kwargs))
        except StartupError as error:
            raise StartupError(f"{error}. --language-model-only serves the model without images.") from error
        kinds += (IMAGE,)
    if settings.enable_prompt_embeds:
        if not model.takes_embeddings:
            raise StartupError(
                f"--enable-prompt-embeds is set, but {model.architecture} needs its tokens' ids."
            )
        kinds += (PROMPT_EMBEDS,)
    return dataclasses.replace(model, input_kinds=kinds, tower=tower)
