"""Renders conversations with transformers' `apply_chat_template`, which runs a template in a sandbox."""

import functools
import inspect
import re
import uuid
from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from tercet_common.errors import StartupError
from tercet_common.model_files import read_json
from tercet_common.text.content_format import (
    ALLOWED_FORMATS,
    INSTRUCTION_ROLES,
    KNOWN_ROLES,
    NO_IMAGE_PARTS,
    ImageParts,
    JsonObject,
    detect_content_formats,
    detect_image_parts,
    format_messages,
)
from tercet_common.text.tool_support import ToolSupport, detect_tool_support

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_BYTE_ORDER_MARK = "\ufeff"


class RenderError(Exception):
    """The template rejects a conversation, fails on it, or leaves a message out."""


class ChatTemplate:
    """A model's template, and the one for chats with tools if it has another. Safe in several threads."""

    def __init__(
        self,
        tokenizer: "TokenizersBackend",
        source: str,
        tools_source: str,
        origin: str,
        content_format: str = "auto",
    ) -> None:
        """`origin` names the template in errors. `content_format` is a key of ALLOWED_FORMATS."""
        self._plain = _Template(tokenizer, source, origin, content_format)
        self._for_tools = (
            self._plain
            if tools_source == source
            else _Template(tokenizer, tools_source, origin, content_format)
        )
        self.source, self.tools_source = self._plain.source, self._for_tools.source
        # transformers would take a variable with one of these names for an option of its own.
        options = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {"documents", "kwargs"}
        self.reserved_variables = frozenset({"self", "messages", "conversations", *options})
        self.default_variables: JsonObject = {}  # For a request that does not set them.

    def tool_support(self, *, with_tools: bool) -> ToolSupport:
        """Returns what the template renders of tool calling, in a chat with tools or without."""
        return (self._for_tools if with_tools else self._plain).tool_support

    def render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        variables: JsonObject,
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        image_text: str = "",
    ) -> str:
        """Returns the prompt. Each message's content is a list of texts, one for each of its parts.

        In them, `image_text` stands for an image. It must be what the model's template writes for one.
        """
        options = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        template = self._for_tools if tools else self._plain
        return template.render(messages, tools, variables | options, image_text)


def checkpoint_template(
    tokenizer: "TokenizersBackend",
    origin: str,
    content_format: str = "auto",
    folder: Path | None = None,
) -> ChatTemplate | None:
    """Returns the checkpoint's template, if it has one.

    `folder` may hold a multimodal processor's. As in vLLM, that wins over the tokenizer's, except with tools.
    """
    processor_source = read_json(folder / "chat_template.json").get("chat_template") if folder else None
    sources = tokenizer.chat_template
    if not isinstance(sources, dict):
        sources = {"default": sources}
    if (plain := processor_source or sources.get("default")) is None:
        return None
    for_tools = sources.get("tool_use", sources.get("default") or plain)
    return ChatTemplate(tokenizer, plain, for_tools, origin, content_format)


class _Template:
    def __init__(
        self, tokenizer: "TokenizersBackend", source: object, origin: str, content_format: str
    ) -> None:
        if not isinstance(source, str):
            raise StartupError(f"{origin} is not a template or a list of named templates")
        self._tokenizer = tokenizer
        self.source = source.removeprefix(_BYTE_ORDER_MARK)
        if not self.source.strip():
            raise StartupError(f"{origin} is empty")
        try:
            self._formats = detect_content_formats(self._try_sample, ALLOWED_FORMATS[content_format])
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"{origin} is not valid Jinja: line {error.lineno}: {error.message}"
            ) from error
        names_developer = "'developer'" in source or '"developer"' in source
        self._knows_developer_role = names_developer and "developer" not in self._formats.dropped_roles
        self.tool_support = detect_tool_support(self._try_render, self.source)
        self._may_take_parts = content_format != "string"
        self._image_parts = functools.cache(self._detect_image_parts)

    def render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        options: JsonObject,
        image_text: str,
    ) -> str:
        if self._needs_one_system_message([message["role"] for message in messages]):
            messages = _with_one_system_message(messages)
        if self._formats.system_needs_user_last:
            messages = _with_system_text_for_user(messages)
        prompt = self._render(messages, tools, options, self._image_parts(image_text))
        # The samples cannot try every path through a template, so each conversation is checked too.
        own_roles = {message["role"] for message in messages}.difference(KNOWN_ROLES)
        if doubtful := self._formats.dropped_roles | own_roles:
            self._check_shown(doubtful, messages, tools, options)
        return prompt

    def _detect_image_parts(self, image_text: str) -> ImageParts:
        if not (image_text and self._may_take_parts):
            return NO_IMAGE_PARTS
        return detect_image_parts(self._try_sample, self._formats.by_role, image_text)

    def _try_render(
        self, messages: list[JsonObject], tools: list[JsonObject], add_generation_prompt: bool
    ) -> str | None:
        try:
            return self._render(messages, tools, {"add_generation_prompt": add_generation_prompt})
        except RenderError:
            return None

    def _render(
        self,
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        options: JsonObject,
        images: ImageParts = NO_IMAGE_PARTS,
    ) -> str:
        try:
            return self._apply(format_messages(messages, self._formats.by_role, images), tools, options)
        except Exception as error:  # A template is a program: odd input can make it raise anything.
            raise RenderError(str(error)) from error

    def _check_shown(
        self,
        roles: Container[str],
        messages: Sequence[JsonObject],
        tools: Sequence[JsonObject],
        options: JsonObject,
    ) -> None:
        """Renders again with a mark on each of the roles' texts, since "4" may be in a prompt by chance."""
        mark, marked, indices = uuid.uuid4().hex, list(messages), []
        for index, message in enumerate(messages):
            if message["role"] in roles and "".join(texts := message["content"]).strip():
                marked[index] = message | {"content": [*texts[:-1], f"{texts[-1]}{mark}{index}x"]}
                indices.append(index)
        if not indices:
            return
        shown = set(re.findall(rf"{mark}(\d+)x", self._render(marked, tools, options)))
        if role := next((messages[index]["role"] for index in indices if str(index) not in shown), None):
            raise RenderError(f"it leaves out the text of a message with the role {role!r}")

    def _needs_one_system_message(self, roles: Sequence[str]) -> bool:
        if "developer" in roles and not self._knows_developer_role:
            return True
        return not self._formats.first_only_roles.isdisjoint(roles[1:])

    def _try_sample(self, messages: list[JsonObject], tools: list[JsonObject]) -> str | None:
        try:
            return self._apply(messages, tools, {"add_generation_prompt": True})
        except jinja2.TemplateSyntaxError:
            raise
        except Exception:
            return None

    def _apply(self, messages: list[JsonObject], tools: Sequence[JsonObject], options: JsonObject) -> str:
        return self._tokenizer.apply_chat_template(
            messages, tools=list(tools) or None, chat_template=self.source, tokenize=False, **options
        )


def _with_one_system_message(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Merges developer and system messages into a first system message, as vLLM does.

    Many templates accept a system message only there.
    """
    instructions = [each for each in messages if each["role"] in INSTRUCTION_ROLES]
    rest = [each for each in messages if each["role"] not in INSTRUCTION_ROLES]
    if len(instructions) == 1 and instructions[0] is messages[0]:
        return [messages[0] | {"role": "system"}, *rest]
    texts = ("\n".join(each["content"]) for each in instructions)
    return [{"role": "system", "content": ["\n\n".join(filter(None, texts))]}, *rest]


def _with_system_text_for_user(messages: Sequence[JsonObject]) -> Sequence[JsonObject]:
    """Moves the system message into the last user message, unless that ends the chat.

    Mistral Nemo's template writes it there itself, but forgets to when a tool's result or a reply follows.
    """
    if messages[0]["role"] != "system" or messages[-1]["role"] == "user":
        return messages
    system, *rest = messages
    user_indices = [index for index, each in enumerate(rest) if each["role"] == "user"]
    if not user_indices:
        raise RenderError("it leaves out the system message of a chat that has no user message")
    user = rest[user_indices[-1]]
    text = "\n\n".join("\n".join(each["content"]) for each in (system, user))
    rest[user_indices[-1]] = user | {"content": [text]}
    return rest
