"""Finds a model's chat template and renders it in a sandbox, to the same text as transformers."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tercet_serving.checkpoint import read_json
from tercet_serving.errors import StartupError

type JsonObject = dict[str, Any]

# Appended to a message that is to be continued, to find where the template put its end.
_END_MARK = "TERCET_MESSAGE_ENDS_HERE"


class RenderError(Exception):
    """The template rejects a conversation, or fails on it."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """`sources` has a template named "default", and may have one named "tool_use"."""
        self.tools_source = sources.get("tool_use", sources["default"])
        environment = _environment()
        self._plain = environment.from_string(sources["default"])
        self._for_tools = environment.from_string(self.tools_source)
        self._special_tokens = special_tokens
        self.knows_developer_role = any(role in sources["default"] for role in ("'developer'", '"developer"'))

    def render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        variables: JsonObject,
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if continue_final_message:
            messages = [*messages[:-1], messages[-1] | {"content": f"{messages[-1]['content']}{_END_MARK} "}]
        try:
            text = (self._for_tools if tools else self._plain).render(
                {"documents": None, **self._special_tokens, **variables},
                messages=messages,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise RenderError(str(error)) from error
        return _cut_at_end_mark(text) if continue_final_message else text


def load_chat_template(folder: Path, override: str | None) -> ChatTemplate | None:
    """`override` is the value of --chat-template."""
    sources = _checkpoint_sources(folder) if override is None else {"default": _override_source(override)}
    if "default" not in sources:
        return None
    try:
        return ChatTemplate(sources, read_special_tokens(folder))
    except jinja2.TemplateSyntaxError as error:
        origin = "the model's chat template (--chat-template replaces it)"
        raise StartupError(
            f"{origin if override is None else '--chat-template'} is not valid Jinja: "
            f"line {error.lineno}: {error.message}"
        ) from error


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Gives spellings by role, such as "eos_token"."""
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    tokens = {
        role: token.get("content") if isinstance(token, dict) else token
        for role, token in config.items()
        if role.endswith("_token")
    }
    return {role: token for role, token in tokens.items() if isinstance(token, str)}


def _checkpoint_sources(folder: Path) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if sources := {name: _read(path) for name, path in files.items() if path.is_file()}:
        return sources
    match read_json(folder / "tokenizer_config.json").get("chat_template"):
        case None:
            return {}
        case str(source):
            return {"default": source}
        case [*entries] if all(isinstance(e, dict) and e.keys() >= {"name", "template"} for e in entries):
            return {entry["name"]: entry["template"] for entry in entries}
    raise StartupError(f"chat_template in {folder}/tokenizer_config.json is not a template or a list of them")


def _override_source(override: str) -> str:
    if os.path.isfile(override):  # noqa: PTH113 (Path raises on a template that is too long for a name.)
        return _read(Path(override))
    if "{{" not in override and "{%" not in override:
        raise StartupError(f"--chat-template {override!r} is neither a file nor a Jinja template")
    return override


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read the chat template {path}: {error}") from error


def _cut_at_end_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise RenderError("it leaves out the last message, so continue_final_message cannot apply")
    # A template that trimmed the space behind the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it.)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _reject
    environment.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return environment


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
