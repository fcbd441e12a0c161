"""The architectures to try. Importing this imports all that a trial needs, and opens no device."""

import os
from typing import NamedTuple

from tercet_runtime.adapter import plugin

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
plugin.activate()

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

import tercet_runtime.adapter.filling  # noqa: E402, F401
import tests.survey.trial  # noqa: E402, F401


class Architecture(NamedTuple):
    name: str
    model_type: str
    alias_of: str | None  # An earlier one that vLLM runs with the same class of its own.


def architectures():
    """vLLM's for text generation, as far as transformers has them too."""
    model_types = {}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        model_types.setdefault(name, model_type)
    classes = registry._TEXT_GENERATION_MODELS | registry._TRANSFORMERS_SUPPORTED_MODELS
    found, first_users = [], {}
    # A class's namesake comes first.
    for name in sorted(
        classes.keys() & model_types.keys(), key=lambda name: (name != classes[name][1], name)
    ):
        module, _ = classes[name]
        first = name if module == "transformers" else first_users.setdefault(classes[name], name)
        found.append(Architecture(name, model_types[name], None if first == name else first))
    return sorted(found, key=lambda each: each.name.lower())
