"""The architectures to try."""

import re
from typing import NamedTuple

from tercet_runtime.vllm_bridge import plugin


class Architecture(NamedTuple):
    name: str
    model_type: str
    alias_of: str | None = None  # Another that runs the same code, in vLLM or in transformers.
    is_multimodal: bool = False


def architectures():
    """vLLM's that generate text, as far as transformers has them: text models, and then multimodal ones."""
    plugin.activate()
    from transformers.models.auto import modeling_auto
    from vllm.model_executor.models import registry

    def wrapped(suffix):
        return {
            name: where
            for name, where in registry._TRANSFORMERS_SUPPORTED_MODELS.items()
            if name.endswith(suffix)
        }

    text = registry._TEXT_GENERATION_MODELS | wrapped("ForCausalLM")
    multimodal = registry._MULTIMODAL_MODELS | wrapped("ForConditionalGeneration")
    theirs = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    # One that only resembles a name of transformers' is for the checkpoint's own code, in another layout.
    multimodal = {
        name: where for name, where in multimodal.items() if _plain(name) in map(_plain, theirs.values())
    }
    return [
        *_in_both(text, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *(each._replace(is_multimodal=True) for each in _in_both(multimodal, theirs)),
    ]


def _in_both(classes, theirs):
    """`classes` has vLLM's module and class by architecture. `theirs` has transformers' by model type."""
    model_types = {name: found for name in classes if (found := _model_type(name, theirs))}

    def is_borrower(name):
        return name != theirs[model_types[name]], name != classes[name][1]

    found, owners = [], {}
    for name in sorted(model_types, key=lambda name: (is_borrower(name), name)):
        module, _ = classes[name]
        # That module of vLLM's only wraps transformers' class.
        code = [theirs[model_types[name]], *([module] if module != "transformers" else [])]
        owner = next((owners[each] for each in code if each in owners), None)
        owners |= dict.fromkeys(code, owner or name)
        found.append(Architecture(name, model_types[name], owner))
    return sorted(found, key=lambda each: each.name.lower())


def _model_type(name, classes_by_type):
    """The libraries differ in capitals, and transformers runs some types with another type's class."""
    stem = _plain(name)
    fitting = [each for each, own in classes_by_type.items() if stem in (_plain(own), _plain(each))]
    return max(fitting, key=lambda each: (each.endswith("_text"), _plain(each) == stem), default=None)


def _plain(name):
    return re.sub(r"ForCausalLM|LMHeadModel|[-_]", "", name).lower()
