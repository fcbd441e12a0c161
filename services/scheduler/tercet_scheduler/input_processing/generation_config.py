"""Reads a checkpoint's generation_config.json: its sampling defaults and end tokens."""

import json
import logging
import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from tercet_common.errors import StartupError
from tercet_common.model_files import read_json
from tercet_scheduler import limits
from tercet_scheduler.chat_formats.chat_format import ChatFormat
from tercet_scheduler.chat_formats.harmony import END
from tercet_scheduler.errors import RequestError
from tercet_scheduler.input_processing.sampling_params import SamplingDefaults
from tercet_scheduler.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_FILE = "generation_config.json"
_TYPES: dict[str, tuple[type, ...]] = {
    "temperature": (float, int),
    "top_k": (int,),
    "top_p": (float, int),
    "min_p": (float, int),
    "presence_penalty": (float, int),
    "frequency_penalty": (float, int),
    "repetition_penalty": (float, int),
    "max_new_tokens": (int,),
    "skip_special_tokens": (bool,),
}


def load_defaults(
    folder: Path, source: str, overrides_json: str | None = None, seed: int | None = None
) -> SamplingDefaults:
    """Apply --generation-config ("auto", "vllm" or a folder), --override-generation-config and --seed."""
    path = (folder if source == "auto" else Path(source).expanduser()) / _FILE
    is_operators_file = source not in ("auto", "vllm")
    if is_operators_file and not path.is_file():
        raise StartupError(f"--generation-config is {source!r}, not auto, vllm or a folder with a {_FILE}")
    overrides = json.loads(overrides_json or "{}")
    for key in sorted(overrides.keys() - _TYPES.keys()):
        logger.warning("%s in --override-generation-config is ignored; it takes %s", key, ", ".join(_TYPES))
    _checked(overrides, "in --override-generation-config, {cause}")
    values = ({} if source == "vllm" else read_json(path)) | overrides
    defaults = _checked(values, f"in {path}, {{cause}}; --generation-config vllm ignores its defaults")
    # As in vLLM, the model's max_new_tokens is a default, and the operator's is a limit.
    cap = defaults.max_tokens if is_operators_file or "max_new_tokens" in overrides else None
    seeds = defaults.seeds if seed is None else random.Random(seed)
    return replace(defaults, suppress_tokens=_suppress_tokens(folder), max_tokens_cap=cap, seeds=seeds)


def _suppress_tokens(folder: Path) -> frozenset[int]:
    """The tokens that the model must never write, such as Gemma 4's image tokens. No flag overrides them."""
    listed, limit = read_json(folder / _FILE).get("suppress_tokens") or [], limits.MAX_BIAS_ENTRIES
    are_ids = isinstance(listed, list) and all(type(each) is int and each >= 0 for each in listed)
    if not are_ids or len(listed) > limit:
        raise StartupError(f"in {folder / _FILE}, suppress_tokens must be a list of up to {limit} token ids")
    return frozenset(listed)


def _checked(config: dict[str, Any], message: str) -> SamplingDefaults:
    """`message` has "{cause}" where an error's cause belongs."""

    def unusable(cause: str) -> StartupError:
        return StartupError(message.replace("{cause}", cause))

    values = {key: value for key, value in config.items() if key in _TYPES and value is not None}
    for key, value in values.items():
        if type(value) not in _TYPES[key]:
            raise unusable(f"{key} is {value!r}, but must be of type {_TYPES[key][0].__name__}")
    max_tokens = values.pop("max_new_tokens", None)
    if max_tokens is not None and max_tokens < 1:
        raise unusable(f"max_new_tokens is {max_tokens}, but must be at least 1")
    defaults = SamplingDefaults(max_tokens=max_tokens, **values)
    try:
        defaults.check()
    except RequestError as error:
        raise unusable(error.message) from error
    return defaults


def load_eos_token_ids(folder: Path, tokenizer: Tokenizer, chat_format: ChatFormat) -> frozenset[int]:
    """Collect the end tokens of the tokenizer, checkpoint and call format. No flag overrides them."""
    path = folder / _FILE if (folder / _FILE).is_file() else folder / "config.json"
    config = read_json(path)
    listed = config.get("eos_token_id")
    if listed is None and isinstance(nested := config.get("text_config"), dict):
        listed = nested.get("eos_token_id")
    token_ids: list[Any] = [] if listed is None else listed if isinstance(listed, list) else [listed]
    end_tokens = chat_format.calls.end_tokens if chat_format.calls else ()
    limit = limits.MAX_STOP_TOKEN_IDS - len(end_tokens)
    if len(token_ids) >= limit or any(type(each) is not int for each in token_ids):
        raise StartupError(
            f"in {path}, eos_token_id is {listed!r}, but must be a token id or a list of fewer than {limit}"
        )
    token_ids.append(tokenizer.pretrained.eos_token_id)
    token_ids += map(tokenizer.token_id, end_tokens)
    if chat_format.is_harmony:  # This token ends the thinking too, so the reply goes on.
        token_ids = [each for each in token_ids if each != tokenizer.token_id(END)]
    return frozenset(each for each in token_ids if each is not None and 0 <= each < tokenizer.vocab_size)
