"""Finds out in which format a chat template reads a message's content: as a string, or as parts.

A template that is given the other one rarely fails. It prints a Python list, or leaves the text out.
So sample conversations are rendered in each format, and each role gets the one in which its text arrives.
"""

import enum
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type JsonObject = dict[str, Any]
# Takes messages and tools. Returns the prompt, or None if the template rejects them.
type TryRender = Callable[[list[JsonObject], list[JsonObject]], str | None]

INSTRUCTION_ROLES = ("system", "developer")


class ContentFormat(enum.Enum):
    STRING = enum.auto()
    PARTS = enum.auto()
    ONE_PART = enum.auto()  # For a template that reads only `content[0].text`.

    def content(self, texts: Sequence[str]) -> str | list[JsonObject]:
        if self is ContentFormat.STRING:
            return "\n".join(texts)
        if self is ContentFormat.ONE_PART:
            texts = ["\n".join(texts)]
        return [{"type": "text", "text": text} for text in texts]


# The formats that each value of --chat-template-content-format leaves to choose from.
ALLOWED_FORMATS = {
    "auto": tuple(ContentFormat),
    "string": (ContentFormat.STRING,),
    "openai": (ContentFormat.PARTS, ContentFormat.ONE_PART),
}


@dataclass(frozen=True)
class ContentFormats:
    by_role: Mapping[str, ContentFormat]
    dropped_roles: frozenset[str]  # The template accepts their messages, and shows their text in no format.
    # "system" or "developer", if such a message after the first is left out, or takes the first one's place.
    first_only_roles: frozenset[str]
    system_needs_user_last: bool  # The system message is left out unless the last message is the user's.


@dataclass(frozen=True)
class ImageParts:
    """Where a template writes images itself. In any other role, an image stays in the message as text."""

    text: str = ""  # What the template writes for an image, and so what stands for one among the texts.
    roles: frozenset[str] = frozenset()

    def are_in(self, message: JsonObject) -> bool:
        return message["role"] in self.roles and any(self.text in text for text in message["content"])

    def content(self, texts: Sequence[str]) -> list[JsonObject]:
        pieces = (piece for text in texts for piece in re.split(f"({re.escape(self.text)})", text) if piece)
        return [{"type": "image"} if each == self.text else {"type": "text", "text": each} for each in pieces]


NO_IMAGE_PARTS = ImageParts()


def format_messages(
    messages: Sequence[JsonObject], by_role: Mapping[str, ContentFormat], images: ImageParts = NO_IMAGE_PARTS
) -> list[JsonObject]:
    """Replaces each message's content, a list of texts, by what the template reads.

    A role of the template's own gets the user's format.
    """
    default = by_role.get("user", ContentFormat.STRING)

    def format_of(message: JsonObject) -> ContentFormat | ImageParts:
        return images if images.are_in(message) else by_role.get(message["role"], default)

    return [message | {"content": format_of(message).content(message["content"])} for message in messages]


def _sample(role: str) -> JsonObject:
    return {"role": role, "content": [f"first{role}text", f"second{role}text"]}


KNOWN_ROLES = ("user", "system", "developer", "assistant", "tool")
_USER, _SYSTEM, _DEVELOPER, _ASSISTANT, _TOOL = map(_sample, KNOWN_ROLES)
_CALL_ID = "call00001"  # Mistral's templates demand 9 letters and digits.
_CALLS = {"tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}]}
_RESULT = _TOOL | {"tool_call_id": _CALL_ID, "name": "f"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A"}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "F", "parameters": _PARAMETERS}}]
# Messages and tools. Each is short, so that a template that rejects one role is still tried on the others.
_SAMPLES: list[tuple[list[JsonObject], list[JsonObject]]] = [
    ([_USER], []),
    ([_USER, _ASSISTANT, _USER], []),
    ([_SYSTEM, _USER], []),
    ([_DEVELOPER, _USER], []),
    ([_SYSTEM, _USER], _TOOLS),
    ([_USER, _ASSISTANT, _USER], _TOOLS),
    ([_USER, _ASSISTANT | _CALLS, _RESULT], _TOOLS),
    ([_USER, _ASSISTANT | _CALLS | {"content": []}, _RESULT], _TOOLS),
]
_PRINTED_PART = re.compile(r"""["']text["']: ?["'](first|second)""")


def detect_content_formats(render: TryRender, allowed: Sequence[ContentFormat]) -> ContentFormats:
    by_role = max(
        (dict.fromkeys(KNOWN_ROLES, each) for each in allowed),
        key=lambda uniform: _count_shown(render, uniform).total(),
    )
    for role in KNOWN_ROLES:
        by_role[role] = _best_format(render, by_role, role, allowed)
    # If no sample renders, nothing shows that the user's text arrives, so it counts as dropped.
    shown = {"user": 0, **_count_shown(render, by_role)}
    return ContentFormats(
        by_role,
        dropped_roles=frozenset(role for role, count in shown.items() if count == 0),
        first_only_roles=frozenset(role for role in INSTRUCTION_ROLES if _drops_later(render, by_role, role)),
        system_needs_user_last=bool(shown.get("system"))
        and _loses_instruction(render, by_role, [_SYSTEM, _USER, _ASSISTANT]),
    )


def detect_image_parts(render: TryRender, by_role: Mapping[str, ContentFormat], text: str) -> ImageParts:
    """Finds the roles in whose messages the template writes `text` for an image, and keeps the words too."""

    def writes_image(earlier: list[JsonObject], message: JsonObject, tools: list[JsonObject]) -> bool:
        words = message["content"][0]
        messages = [*earlier, message | {"content": [text, words]}]
        prompt = (
            render(format_messages(messages, by_role, ImageParts(text, frozenset(KNOWN_ROLES))), tools) or ""
        )
        return prompt.count(text) == 1 and words in prompt and not _PRINTED_PART.search(prompt)

    samples = [([], _USER, []), ([_USER, _ASSISTANT | _CALLS], _RESULT, _TOOLS)]
    return ImageParts(text, frozenset(sample[1]["role"] for sample in samples if writes_image(*sample)))


def _drops_later(render: TryRender, by_role: Mapping[str, ContentFormat], role: str) -> bool:
    later = {"role": role, "content": ["latertext"]}
    samples = ([_SYSTEM, later, _USER], [_USER, _ASSISTANT, later, _USER])
    return any(_loses_instruction(render, by_role, messages) for messages in samples)


def _loses_instruction(
    render: TryRender, by_role: Mapping[str, ContentFormat], messages: list[JsonObject]
) -> bool:
    """Whether the template accepts these messages, and leaves out a system or developer message."""
    prompt = render(format_messages(messages, by_role), [])
    texts = (each["content"][0] for each in messages if each["role"] in INSTRUCTION_ROLES)
    return prompt is not None and any(text not in prompt for text in texts)


def _best_format(
    render: TryRender, by_role: dict[str, ContentFormat], role: str, allowed: Sequence[ContentFormat]
) -> ContentFormat:
    shown = {each: _count_shown(render, by_role | {role: each}) for each in ContentFormat}
    preferred = [ContentFormat.STRING, ContentFormat.PARTS, ContentFormat.ONE_PART]
    # As in vLLM, a template that reads both formats gets parts, except for a tool's result.
    if role != "tool" and shown[ContentFormat.PARTS][role]:
        preferred.insert(0, ContentFormat.PARTS)
    return max((each for each in preferred if each in allowed), key=lambda each: shown[each].total())


def _count_shown(render: TryRender, by_role: Mapping[str, ContentFormat]) -> Counter[str]:
    """Counts, for each role in a sample that renders, the messages whose whole text is in the prompt."""
    shown: Counter[str] = Counter()
    for messages, tools in _SAMPLES:
        prompt = render(format_messages(messages, by_role), tools)
        if prompt is None or _PRINTED_PART.search(prompt):
            continue
        for message in messages:
            if texts := message["content"]:
                shown[message["role"]] += all(text in prompt for text in texts)
    return shown
