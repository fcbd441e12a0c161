"""Applies --hf-overrides to the content of a config.json.

vLLM sets attributes on a config that transformers has already read. The same changes are made to the file
here, so that its many readers, most of which never import transformers, cannot disagree.
"""

import logging
from typing import Any

from tercet_common.errors import StartupError

logger = logging.getLogger(__name__)

type Config = dict[str, Any]

_ROPE_KEYS = ("rope_scaling", "rope_parameters")  # Two names for one setting. transformers prefers the first.
_TYPE_KEYS = ("type", "rope_type")
# Older files have these beside the RoPE parameters, and newer ones among them.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor")
_CONTEXT = "max_position_embeddings"


def with_overrides(config: Config, overrides: Config) -> Config:
    """As in vLLM, a value replaces the file's, except that a nested model's config is updated key by key."""
    if not isinstance(text := config.get("text_config"), dict):
        if isinstance(nested := overrides.get("text_config"), dict):  # transformers nests a flat file.
            config = _updated(config, nested, is_nested=True)
            overrides = {key: value for key, value in overrides.items() if key != "text_config"}
    else:
        for key in (overrides.keys() - config.keys()) & {*text, *_ROPE_KEYS, *_ROPE_BASICS}:
            logger.warning("--hf-overrides sets `%s` outside `text_config`, which has this model's", key)
    return _updated(config, overrides, is_nested=False)


def _updated(config: Config, overrides: Config, *, is_nested: bool) -> Config:
    result = dict(config)
    for key, value in overrides.items():
        is_model = key.endswith("_config") and key != "quantization_config"
        if key in _ROPE_KEYS:
            continue
        if isinstance(value, dict) and isinstance(config.get(key), dict) and (is_nested or is_model):
            value = _updated(config[key], value, is_nested=True)
        result[key] = value
    if not overrides.keys().isdisjoint((*_ROPE_KEYS, *_ROPE_BASICS)):
        _override_rope(result, overrides, merges=is_nested)
    return result


def _override_rope(config: Config, overrides: Config, *, merges: bool) -> None:
    """Writes the parameters under the name that the file uses, whichever name the overrides have."""
    old: Config = next((config[key] for key in _ROPE_KEYS if config.get(key)), {})
    named = [overrides[key] or {} for key in _ROPE_KEYS if key in overrides]
    if len(named) > 1 or not all(isinstance(each, dict) for each in (old, *named)):
        raise StartupError("--hf-overrides must give one of rope_parameters and rope_scaling, as an object")
    basics = {key: overrides[key] for key in _ROPE_BASICS if key in overrides}
    new = _new_rope(old, named[0], merges=merges) if named else dict(old)
    if basics and any(isinstance(each, dict) for each in new.values()):
        raise StartupError(
            f"--hf-overrides must give `{next(iter(basics))}` within rope_parameters, for each type of layer"
        )
    new |= basics
    if named and "yarn" in map(new.get, _TYPE_KEYS):
        _extend_context(config, new, overrides)
    if config.pop("rope_parameters", None):
        config.pop("rope_scaling", None)
        config["rope_parameters"] = new
    else:
        config |= {key: new.pop(key) for key in _ROPE_BASICS if key in new}
        config["rope_scaling"] = new or None


def _new_rope(old: Config, given: Config, *, merges: bool) -> Config:
    """The base frequency stays unless it is given. Losing it would silently mean the class's default."""
    if not (merges and given):
        return {key: old[key] for key in _ROPE_BASICS if key in old} | given
    if not given.keys().isdisjoint(_TYPE_KEYS):
        old = {key: value for key, value in old.items() if key not in _TYPE_KEYS}
    by_layer = {
        key: _new_rope(old[key], value, merges=True)
        for key, value in given.items()
        if isinstance(value, dict) and isinstance(old.get(key), dict)
    }
    return old | given | by_layer


def _extend_context(config: Config, yarn: Config, overrides: Config) -> None:
    """YaRN is given in order to lengthen the context, which the file still has at its old length."""
    factor, context = yarn.get("factor"), config.get(_CONTEXT)
    if _CONTEXT in overrides or type(context) is not int or factor is None:
        return
    original = yarn.setdefault(f"original_{_CONTEXT}", context)
    if type(factor) not in (int, float) or type(original) is not int or not 1 <= factor * original < 2**31:
        raise StartupError(f"--hf-overrides must give YaRN a `factor` and an `original_{_CONTEXT}` above 0")
    config[_CONTEXT] = max(context, int(factor * original))
