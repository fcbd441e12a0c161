"""The content of a chat message or of a reply: an ordered list of typed blocks, whichever API carries it."""

from dataclasses import dataclass

from tercet_common.inputs.span_data import EmbedsData


@dataclass(frozen=True, slots=True)
class Text:
    text: str = ""


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str = ""


@dataclass(frozen=True, slots=True)
class ToolCall:
    index: int  # Its position among the calls of its message.
    id: str
    name: str
    arguments_json: str = ""


@dataclass(frozen=True, slots=True)
class Image:
    path: str  # Its place in the request, for errors.
    file: bytes | None  # None for a URL that was not fetched.


@dataclass(frozen=True, slots=True)
class Embeds:
    path: str
    data: EmbedsData


type Media = Image | Embeds


@dataclass(frozen=True, slots=True)
class ToolResult:
    call_id: str
    content: list[Text | Media]


type ReplyBlock = Text | Reasoning | ToolCall  # What a model can write.
type Block = ReplyBlock | ToolResult | Media


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: list[Block]
    name: str = ""
