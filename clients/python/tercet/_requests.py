"""Builds each call's request. Only types are checked here: ranges and limits are the cell's to judge."""

import os
from collections.abc import Mapping
from numbers import Number
from typing import Any

from tercet import _media
from tercet._chat import build_chat
from tercet._errors import invalid
from tercet._fields import as_list, as_mapping, build, build_field, json_text, known_items, truncation_side
from tercet._options import (
    ChatOptions,
    GenerateOptions,
    ResumedChoice,
    StructuredOutputs,
    TemplateOptions,
    TokenizeOptions,
)
from tercet.v1 import inference_pb2 as pb


def generate(prompt: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    fields = known_items(options, "", GenerateOptions.__optional_keys__)
    return _generate_request(_prompts(prompt), fields)


def chat(messages: Any, options: Mapping[str, Any]) -> pb.GenerateRequest:
    fields, template = _split_template(known_items(options, "", ChatOptions.__optional_keys__))
    return _generate_request([pb.Prompt(chat=build_chat(messages, **template))], fields)


def tokenize(prompt: Any, options: Mapping[str, Any]) -> pb.TokenizeRequest:
    fields, template = _split_template(known_items(options, "", TokenizeOptions.__optional_keys__))
    if not isinstance(prompt, str):
        message = pb.Prompt(chat=build_chat(prompt, **template))
    elif template:
        raise invalid(next(iter(template)), "applies to messages, and the prompt is text")
    else:
        message = _prompt(prompt, "prompt")
    message.MergeFrom(build(pb.Prompt, "", add_special_tokens=fields.pop("add_special_tokens", None)))
    return build(pb.TokenizeRequest, "", prompt=message, **fields)


def detokenize(token_ids: Any, model: str | None) -> pb.DetokenizeRequest:
    return build(pb.DetokenizeRequest, "", token_ids=token_ids, model=model)


def _split_template(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    template = {name: value for name, value in options.items() if name in TemplateOptions.__optional_keys__}
    return {name: value for name, value in options.items() if name not in template}, template


def _generate_request(prompts: list[pb.Prompt], fields: dict[str, Any]) -> pb.GenerateRequest:
    common = build(pb.Prompt, "", add_special_tokens=fields.pop("add_special_tokens", None))
    for prompt in prompts:
        prompt.MergeFrom(common)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "truncation_side" in fields:
        fields["truncation_side"] = truncation_side(fields["truncation_side"])
    if (name := "allowed_token_ids") in fields:
        fields[name] = build_field(pb.TokenIds, "ids", fields[name], name)
    if "structured_outputs" in fields:
        fields["structured_outputs"] = _structured_outputs(fields["structured_outputs"])
    if "resume_choices" in fields:
        fields["resume_choices"] = [
            _resumed_choice(choice, f"resume_choices[{place}]")
            for place, choice in enumerate(as_list(fields["resume_choices"], "resume_choices"))
        ]
    request = _logit_bias(fields.pop("logit_bias", {}))
    request.MergeFrom(build(pb.GenerateRequest, "", prompts=prompts, **fields))
    return request


def _prompts(prompt: Any) -> list[pb.Prompt]:
    if isinstance(prompt, str) or _has_embeds(prompt):
        return [_prompt(prompt, "prompt")]
    items = as_list(prompt, "prompt", expected="text or a list")
    if not items or isinstance(items[0], Number):
        return [_prompt(items, "prompt")]
    return [_prompt(item, f"prompt[{index}]") for index, item in enumerate(items)]


def _prompt(prompt: Any, path: str) -> pb.Prompt:
    if isinstance(prompt, str):
        return build_field(pb.Prompt, "text", prompt, path)
    if _has_embeds(prompt):
        return pb.Prompt(prompt_embeds=_media.prompt_embeds(prompt["prompt_embeds"], f"{path}.prompt_embeds"))
    ids = as_list(prompt, path, expected="text or a list of token ids")
    return pb.Prompt(token_ids=build_field(pb.TokenIds, "ids", ids, path))


def _has_embeds(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and prompt.keys() == {"prompt_embeds"}


def load_lora_adapter(name: Any, path: Any, replace: Any) -> pb.LoadLoraAdapterRequest:
    return build(pb.LoadLoraAdapterRequest, "", lora_name=name, lora_path=path, load_inplace=replace)


def unload_lora_adapter(name: Any) -> pb.UnloadLoraAdapterRequest:
    return build(pb.UnloadLoraAdapterRequest, "", lora_name=name)


def update_weights(path: Any, label: Any, aborts: Any) -> pb.UpdateWeightsFromDiskRequest:
    return build(
        pb.UpdateWeightsFromDiskRequest,
        "",
        model_path=os.fspath(path) if isinstance(path, os.PathLike) else path,
        weight_version=str(label) if type(label) is int else label,
        abort_all_requests=aborts,
    )


def pause(mode: Any, clear_cache: Any) -> pb.PauseRequest:
    if mode not in ("abort", "wait"):
        raise invalid("mode", f"must be 'abort' or 'wait', not {mode!r}")
    return build(pb.PauseRequest, "", mode=f"PAUSE_MODE_{mode.upper()}", clear_cache=clear_cache)


def _logit_bias(biases: Any) -> pb.GenerateRequest:
    items = as_mapping(biases, "logit_bias").items()
    try:
        # JSON has only strings for keys.
        return pb.GenerateRequest(
            logit_bias={int(id_) if isinstance(id_, str) else id_: b for id_, b in items}
        )
    except (TypeError, ValueError, OverflowError):
        raise invalid("logit_bias", "must map token ids to numbers") from None


def _resumed_choice(choice: Any, path: str) -> pb.ResumedChoice:
    return build(pb.ResumedChoice, path, **known_items(choice, path, ResumedChoice.__optional_keys__))


def _structured_outputs(formats: Any) -> pb.StructuredOutputs:
    path = "structured_outputs"
    fields = known_items(formats, path, StructuredOutputs.__optional_keys__)
    if len(fields) != 1:
        raise invalid(path, f"must have exactly one of {', '.join(StructuredOutputs.__annotations__)}")
    for name in fields.keys() & {"json", "structural_tag"}:
        fields[name] = json_text(fields[name], f"{path}.{name}")
    if "choice" in fields:
        fields["choice"] = build_field(pb.Strings, "values", fields["choice"], f"{path}.choice")
    return build(pb.StructuredOutputs, path, **fields)
