"""Tries one architecture: a tiny random checkpoint, through Tercet and through transformers."""

import tempfile
from typing import NamedTuple

import numpy as np

from tercet_runtime.adapter.errors import describe
from tercet_runtime.adapter.loader import load_model
from tercet_runtime.conformance.stepping import Stepper
from tercet_runtime.platforms import select_platform
from tercet_serving.errors import StartupError
from tests.support.checkpoints import tiny_checkpoint, tiny_config, transformers_logits
from tests.survey.shrinking import tiny_settings

MATCHES, REFUSED, DIFFERS, UNTRIED = "matches", "refused", "differs", "no tiny model"

_TOKENS = np.random.default_rng(0).integers(3, 300, 40)
_CHUNKS = [19, 17, 1, 1, 1, 1]
_TOLERANCE = 1e-3
_MAX_PARAMETERS = 20_000_000


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


def try_model(model_type):
    with tempfile.TemporaryDirectory() as temporary:
        try:
            folder = _make(temporary, model_type)
            expected = transformers_logits(folder, _TOKENS)
        except Exception as error:  # A config that cannot be made tiny can fail anywhere in transformers.
            return Outcome(UNTRIED, describe(error))
        try:
            platform = select_platform(dtype="float32")
            _, logits = Stepper(load_model(folder, platform), platform).run(_TOKENS, _CHUNKS, max(_CHUNKS))
        except StartupError as error:
            return Outcome(REFUSED, str(error).replace(temporary, "the folder"))
    error = np.abs(logits - expected).max()
    return Outcome(MATCHES) if error < _TOLERANCE else Outcome(DIFFERS, f"Logits are off by {error:.2g}.")


def _make(folder, model_type):
    import torch
    from transformers import AutoModelForCausalLM

    settings = tiny_settings(model_type)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny_config(model_type, **settings)).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    return tiny_checkpoint(folder, model_type, **settings)
