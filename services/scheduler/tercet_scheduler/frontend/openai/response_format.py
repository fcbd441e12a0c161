"""The two spellings of an output format, OpenAI's and vLLM's, and the proto that both become."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    JsonObject,
    Strings,
    Unsupported,
    described_as,
    json_text,
)


class JsonSchema(Body):
    schema_: JsonObject = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    # A structural tag has the first, or else the other two.
    format: JsonObject | None = None
    structures: Annotated[list[JsonObject], FAIL_FAST] | None = None
    triggers: Strings | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema must be given with the type 'json_schema', and only with it")
        if (self.type == "structural_tag") != bool(self._tag()):
            raise ValueError(
                "format or structures must be given with the type 'structural_tag', and only with it"
            )
        return self

    def _tag(self) -> dict[str, Any]:
        fields = {"format": self.format, "structures": self.structures, "triggers": self.triggers}
        return {name: value for name, value in fields.items() if value is not None}

    def to_proto(self) -> pb.StructuredOutputs | None:
        if tag := self._tag():
            return pb.StructuredOutputs(structural_tag=json_text(tag))
        if self.json_schema:
            return pb.StructuredOutputs(json=json_text(self.json_schema.schema_))
        return pb.StructuredOutputs(json_object=True) if self.type == "json_object" else None


class StructuredOutputs(Body):
    json_: Annotated[
        str | JsonObject | None, described_as("a JSON schema that is not nested too deeply, or its text")
    ] = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None
    structural_tag: Annotated[
        str | JsonObject | None, described_as("a JSON object that is not nested too deeply, or its text")
    ] = None

    disable_additional_properties: Annotated[Any, Unsupported(False)] = None
    disable_any_whitespace: Annotated[Any, Unsupported(False)] = None
    whitespace_pattern: Annotated[Any, Unsupported()] = None

    @model_validator(mode="after")
    def _check_one_format(self) -> Self:
        formats = (
            self.json_,
            self.json_object or None,
            self.regex,
            self.choice,
            self.grammar,
            self.structural_tag,
        )
        if sum(format_ is not None for format_ in formats) != 1:
            raise ValueError(
                "set exactly one of json, json_object, regex, choice, grammar and structural_tag"
            )
        return self

    def to_proto(self) -> pb.StructuredOutputs:
        if self.json_ is not None:
            return pb.StructuredOutputs(
                json=self.json_ if isinstance(self.json_, str) else json_text(self.json_)
            )
        if self.regex is not None:
            return pb.StructuredOutputs(regex=self.regex)
        if self.choice is not None:
            return pb.StructuredOutputs(choice=pb.Strings(values=self.choice))
        if self.grammar is not None:
            return pb.StructuredOutputs(grammar=self.grammar)
        if (tag := self.structural_tag) is not None:
            return pb.StructuredOutputs(structural_tag=tag if isinstance(tag, str) else json_text(tag))
        return pb.StructuredOutputs(json_object=True)
