"""Checks how the flags of speculative decoding combine, and reads vLLM's --speculative-config into them."""

import json
import logging
from collections.abc import Container, Iterator
from dataclasses import dataclass

from tercet_common.dataclass_flags import Values, flag_name, flags_of, setting
from tercet_common.flag_types import FlagType, parse_json
from tercet_common.settings import DrafterSettings, WorkerSettings

logger = logging.getLogger(__name__)

# For each key of --speculative-config, the setting that it gives and its type in JSON.
_CONFIG_KEYS = {
    "method": ("speculative", str),
    "model": ("draft_model", str),
    "quantization": ("draft_quantization", str),
    "num_speculative_tokens": ("num_speculative_tokens", int),
    "prompt_lookup_min": ("prompt_lookup_min", int),
    "prompt_lookup_max": ("prompt_lookup_max", int),
}
# Drafts change no token, so whatever else tunes vLLM's drafter is safe to leave out.
_IGNORED_KEYS = (
    *("enforce_eager", "attention_backend", "moe_backend", "kv_cache_dtype", "max_model_len"),
    *("draft_tensor_parallel_size", "draft_decode_context_parallel_size", "draft_enable_eplb"),
    *("draft_sample_method", "draft_lm_head_quantization", "use_local_argmax_reduction"),
    *("disable_padded_drafter_batch", "disable_by_batch_size", "num_speculative_tokens_per_batch_size"),
    *("enable_adaptive_verification", "index_share_for_mtp_iteration", "code_revision"),
)
_NGRAM_ONLY = ("prompt_lookup_min", "prompt_lookup_max")
_SPECULATIVE_ONLY = (*_NGRAM_ONLY, "draft_model", "num_speculative_tokens", "draft_timeout_ms")
# A drafter applies these to its draft model or draft head.
_MODEL_ONLY = ("max_model_len", "max_num_seqs", "kv_cache_tokens", "dtype", "platform")


def parse_speculative_config(text: str) -> Values:
    """Returns the values of the plain flags that mean the same, and under "ignored_keys" the rest."""
    items = parse_json(text, dict, "a JSON object").items()
    given = {key: value for key, value in items if value is not None}
    ignored = {key: given.pop(key) for key in _IGNORED_KEYS if key in given}
    if unknown := [key for key in given if key not in _CONFIG_KEYS]:
        raise ValueError(
            f"has {', '.join(map(repr, unknown))}, which this version does not support; "
            f"its keys are {', '.join(_CONFIG_KEYS)}"
        )
    if given.get("model") in ("ngram", "[ngram]") and given.setdefault("method", "ngram") == "ngram":
        del given["model"]
    if "model" in given:
        given.setdefault("method", "draft_model")
    if "method" not in given:
        raise ValueError('needs a "method": ngram, draft_model, eagle3 or mtp')
    if str(given["method"]).endswith("_mtp"):  # vLLM's earlier names, one for each family.
        given["method"] = "mtp"
    flags = flags_of(WorkerSettings, DrafterSettings)
    values: Values = {"ignored_keys": list(ignored)}
    for key, value in given.items():
        flag_key, kind = _CONFIG_KEYS[key]
        if type(value) is not kind:
            raise ValueError(f"{key} must be {'text' if kind is str else 'a whole number'}")
        try:
            values[flag_key] = flags[flag_key].type.parse(str(value))
        except ValueError as error:
            raise ValueError(f"{key} {error}") from None
    return values


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfigSettings:
    speculative_config: Values | None = setting(
        None, FlagType("JSON", parse_speculative_config), "vLLM's form of the draft flags", short="-sc"
    )


def resolve_speculative(command: str, values: Values, arguments: Container[str]) -> tuple[Values, list[str]]:
    """Returns the values with --speculative-config merged in, and what is wrong with their combination.

    `arguments` holds the keys that came from the command line, and not from variables.
    """
    plain = dict(values)
    configured = dict(plain.pop("speculative_config", {}))
    for key in configured.pop("ignored_keys", ()):
        logger.warning("%s in --speculative-config is ignored: it tunes vLLM's own drafter", key)
    if configured.get("speculative") == "mtp" and configured.get("draft_model") == plain.get("model"):
        configured.pop("draft_model", None)  # vLLM lets it name the model whose layer drafts.
    if command == "drafter" and (plain | configured).get("speculative") == "ngram":
        for key in (*_MODEL_ONLY, "tensor_parallel_size"):
            if key not in arguments:  # The variable is meant for the workers.
                plain.pop(key, None)
    problems = [
        f"{flag_name(key)} is {json.dumps(plain[key])}, but --speculative-config makes it {json.dumps(value)}"
        for key, value in configured.items()
        if plain.get(key, value) != value
    ]
    merged = plain | configured
    return _order_lookup_bounds(merged), problems or [*_check_method(command, merged)]


def _order_lookup_bounds(values: Values) -> Values:
    """If only one n-gram bound is given and it passes the other's default, moves that one to match."""
    low = values.get("prompt_lookup_min", DrafterSettings.prompt_lookup_min)
    high = values.get("prompt_lookup_max", DrafterSettings.prompt_lookup_max)
    return values if low <= high else {"prompt_lookup_min": high, "prompt_lookup_max": low} | values


def _check_method(command: str, values: Values) -> Iterator[str]:
    def only_with(keys: tuple[str, ...], condition: str) -> list[str]:
        return [f"{flag_name(key)} applies only with {condition}" for key in keys if key in values]

    if values.get("speculative") != "draft":
        yield from only_with(("draft_quantization",), "--speculative draft")
    if values.get("speculative") in (None, "ngram"):
        yield from only_with(("draft_devices",), "--speculative draft, eagle3 or mtp")
    else:
        yield from only_with(_NGRAM_ONLY, "--speculative ngram")
    if command == "worker" and (devices := values.get("draft_devices", "worker")) != "worker":
        yield f"--draft-devices {devices} is for `tercet serve`; give worker, or run `tercet drafter` apart"
    loads_drafter = command != "worker" or values.get("draft_devices") == "worker"
    match values.get("speculative"):
        case None if command == "drafter":
            yield "--speculative is missing: give ngram, draft, eagle3 or mtp"
        case None:
            yield from only_with(_SPECULATIVE_ONLY, "--speculative")
        case "ngram":
            model_only = _MODEL_ONLY if command == "drafter" else ()
            yield from only_with(("draft_model",), "--speculative eagle3 or draft")
            yield from only_with(model_only, "--speculative draft, eagle3 or mtp")
            if command == "drafter" and values.get("tensor_parallel_size", 1) > 1:
                yield "--tensor-parallel-size applies only with --speculative draft, eagle3 or mtp"
            low, high = map(values.get, _NGRAM_ONLY)
            if low and high and low > high:
                yield f"--prompt-lookup-min {low} is above --prompt-lookup-max {high}"
        case "draft":
            if "draft_model" not in values and loads_drafter:
                yield "--speculative draft needs --draft-model, a smaller model with the same vocabulary"
        case "eagle3":
            # Without a draft head's configuration, a worker sends the layers that most of them read.
            if "draft_model" not in values and loads_drafter:
                yield "--speculative eagle3 needs --draft-model; `tercet train-drafter` makes one"
        case "mtp":
            yield from only_with(
                ("draft_model",), "--speculative eagle3 or draft; mtp drafts with a layer of MODEL"
            )
            if loads_drafter and values.get("load_format") == "dummy":
                yield "--speculative mtp needs the checkpoint's weights, which --load-format dummy leaves out"
