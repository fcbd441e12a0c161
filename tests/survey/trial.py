"""Tries one architecture: a tiny random checkpoint, through Tercet and through transformers."""

from typing import NamedTuple

import numpy as np

from tercet_common.errors import StartupError
from tercet_runtime.config_file import read_config
from tercet_runtime.conformance.stepper import Stepper
from tercet_runtime.platforms import select_platform
from tercet_runtime.vllm_bridge.errors import describe
from tercet_runtime.vllm_bridge.loader import load_model
from tests.support.checkpoints import (
    auto_class,
    edit_config,
    tiny_checkpoint,
    tiny_config,
    transformers_logits,
)
from tests.survey.peculiarities import KNOWN_DIFFERENCES
from tests.survey.shrinking import tiny_settings

MATCHES, REFUSED, DIFFERS, FAILS, UNTRIED = "matches", "refused", "differs", "fails", "no tiny model"

_TOKENS = np.random.default_rng(0).integers(3, 300, 40)
_CHUNKS = [19, 17, 1, 1, 1, 1]
_BUCKET = 24
_TOLERANCE = 1e-3
_MAX_PARAMETERS = 50_000_000


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def try_architecture(architecture, folder):
    """Fills `folder`, which the outcome does not name."""
    verdict, reason = _try(architecture, folder)
    return Outcome(verdict, reason.replace(f" in {folder}", "").replace(str(folder), "its folder"))


def _try(architecture, folder):
    try:
        _make(architecture, folder)
        # First, since vLLM replaces some of transformers' config classes with its own.
        expected = transformers_logits(folder, _TOKENS)
    except Exception as error:  # A config that cannot be made tiny can fail anywhere in transformers.
        return UNTRIED, describe(error)
    try:
        platform = select_platform(dtype="float32")
        stepper = Stepper(load_model(folder, platform, language_model_only=True), platform)
        _, logits = stepper.run(_TOKENS, _CHUNKS, _BUCKET)
        _, in_fours = stepper.run(_TOKENS, [4] * 10, 4)
    except StartupError as error:
        if "preprocessor_config.json" in str(error):
            return UNTRIED, "vLLM's class needs a processor's files."
        return REFUSED, str(error)
    except Exception as error:
        return FAILS, describe(error)
    if (distance := np.abs(logits - expected).max()) < _TOLERANCE:
        return MATCHES, "" if np.array_equal(logits, in_fours) else "Its last bits change with the batch."
    if known := KNOWN_DIFFERENCES.get(architecture.model_type):
        nested = read_config(folder).get("text_config")
        edit_config(folder, **{"text_config": nested | known.settings} if nested else known.settings)
        if np.abs(logits - known.factor * transformers_logits(folder, _TOKENS)).max() < _TOLERANCE:
            return DIFFERS, known.cause
    return DIFFERS, f"Logits are off by {distance:.2g}."


def _make(architecture, folder):
    import torch

    name, model_type, *_ = architecture
    settings = tiny_settings(architecture)
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        size = auto_class(config).from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    edit_config(tiny_checkpoint(folder, model_type, **settings), architectures=[name])
