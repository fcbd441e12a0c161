"""The JSON of a structural tag: XGrammar's formats, as vLLM takes them. Those over tokens are left out."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tercet_scheduler.structured_output.spec import GrammarError

type _Marker = Annotated[str, Field(min_length=1)]


class _Node(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class ConstString(_Node):
    type: Literal["const_string"] = "const_string"
    value: str


class JsonSchema(_Node):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"
    # These two allow more than Tercet writes, which still fits.
    any_order: bool = False
    max_whitespace_cnt: Annotated[int, Field(ge=1)] | None = None
    excludes: Annotated[list[str], Field(max_length=0)] = []


class AnyText(_Node):
    type: Literal["any_text"]
    excludes: list[_Marker] = []
    max_tokens: None = None
    max_chars: None = None


class Regex(_Node):
    type: Literal["regex"]
    pattern: str


class ContextFree(_Node):
    type: Literal["grammar"]
    grammar: str
    syntax: Literal["ebnf", "lark"] = "ebnf"


class Concatenation(_Node):
    type: Literal["sequence"]
    elements: list["TagFormat"]


class Or(_Node):
    type: Literal["or"]
    elements: Annotated[list["TagFormat"], Field(min_length=1)]


class Repetition(_Node):
    type: Literal["optional", "star", "plus"]
    content: "TagFormat"


class Repeat(_Node):
    type: Literal["repeat"]
    content: "TagFormat"
    min: Annotated[int, Field(ge=0)]
    max: Annotated[int, Field(ge=-1)]


class Tag(_Node):
    type: Literal["tag"] = "tag"
    begin: str
    content: "TagFormat"
    end: str | Annotated[list[_Marker], Field(min_length=1)]


class _Tags(_Node):
    tags: Annotated[list[Tag], Field(min_length=1)]
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTags(_Tags):
    type: Literal["triggered_tags"] = "triggered_tags"
    triggers: Annotated[list[_Marker], Field(min_length=1)]
    excludes: list[_Marker] = []


class SeparatedTags(_Tags):
    type: Literal["tags_with_separator"]
    separator: str


class Dispatch(_Node):
    type: Literal["dispatch"]
    rules: Annotated[list[tuple[_Marker, "TagFormat"]], Field(min_length=1)]
    loop: bool = True
    excludes: list[_Marker] = []


type TagFormat = Annotated[
    ConstString
    | JsonSchema
    | AnyText
    | Regex
    | ContextFree
    | Concatenation
    | Or
    | Repetition
    | Repeat
    | Tag
    | TriggeredTags
    | SeparatedTags
    | Dispatch,
    Field(discriminator="type"),
]


class _Root(_Node):
    type: Literal["structural_tag"] = "structural_tag"
    format: TagFormat


class _Structure(_Node):
    begin: str
    schema_: dict[str, Any] | bool | None = Field(None, alias="schema")
    end: str


class _LegacyRoot(_Node):
    type: Literal["structural_tag"] = "structural_tag"
    structures: Annotated[list[_Structure], Field(min_length=1)]
    triggers: Annotated[list[_Marker], Field(min_length=1)]


def read_tag_format(document: dict[str, Any]) -> TagFormat:
    """Read either spelling: a `format`, or the older `structures` and `triggers`."""
    try:
        if "structures" not in document:
            return _Root.model_validate(document).format
        legacy = _LegacyRoot.model_validate(document)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        path = ".".join(map(str, problem["loc"]))
        if problem["type"] == "union_tag_invalid":
            raise GrammarError(
                f"{path} has the type {problem['ctx']['tag']!r}, which is not supported"
            ) from None
        raise GrammarError(f"{path} is malformed or not supported: {problem['msg']}") from None
    tags = [
        Tag(
            begin=each.begin,
            content=JsonSchema(json_schema=each.schema_ is None or each.schema_),
            end=each.end,
        )
        for each in legacy.structures
    ]
    return TriggeredTags(tags=tags, triggers=legacy.triggers)
