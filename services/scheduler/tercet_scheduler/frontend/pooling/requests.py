"""The bodies of the pooling routes, which are vLLM's, and the protos that they become."""

from typing import Annotated, Any, Literal, cast

from pydantic import BeforeValidator

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.errors import invalid
from tercet_scheduler.frontend.http.body_fields import (
    FAIL_FAST,
    Body,
    Ignored,
    Int32,
    JsonObject,
    Strings,
    TokenIds,
    Unsupported,
    described_as,
    json_text,
    string_as_list,
    synonym_groups,
)
from tercet_scheduler.frontend.openai.chat_messages import Message
from tercet_scheduler.input_processing.validation import check_size
from tercet_scheduler.limits import MAX_POOLED_INPUTS

# What Cohere's, Jina's, Voyage's and Hugging Face's servers call the same option.
_SYNONYMS = synonym_groups(
    "dimensions output_dimension truncate_dim",
    "encoding_format embedding_type embedding_types output_dtype",
    "prompt_name input_type task",
    "top_n top_k",
    "truncate_prompt_tokens truncate truncation",
    "truncation_side truncation_direction",
    "use_activation activation normalize normalized raw_scores softmax",
    # Options that only some routes or servers have.
    *(
        "add_special_tokens",
        "late_chunking",
        "max_chunks_per_doc",
        "max_tokens_per_doc",
        "rank_fields",
        "tools",
    ),
)
_SIDES = {"left": pb.TRUNCATION_SIDE_LEFT, "right": pb.TRUNCATION_SIDE_RIGHT}
_Texts = Annotated[str | Strings | None, described_as("a string or a list of strings")]


class PoolingBody(Body):
    """What all pooling routes have in common."""

    synonyms = _SYNONYMS

    model: str | None = None
    request_id: str | None = None
    priority: Int32 | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool | None = None
    prompt_name: str | None = None
    instruction: str | None = None
    chat_template_kwargs: JsonObject | None = None

    user: Ignored = None

    chat_template: Annotated[Any, Unsupported()] = None
    mm_processor_kwargs: Annotated[Any, Unsupported({})] = None
    padding: Annotated[Any, Unsupported("do_not_pad")] = None
    weight_version: Annotated[Any, Unsupported()] = None

    def options(self, *, with_variables: bool = True) -> pb.PoolingOptions:
        return pb.PoolingOptions(
            model=self.model or "",
            request_id=self.request_id or "",
            priority=self.priority or 0,
            cache_salt=self.cache_salt or "",
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=_SIDES[self.truncation_side or "right"],
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            chat_template_kwargs_json=self._variables_json() if with_variables else "",
        )

    def _variables_json(self) -> str:
        return json_text(self.chat_template_kwargs) if self.chat_template_kwargs else ""


class InputsBody(PoolingBody):
    input: Annotated[
        str | TokenIds | Strings | Annotated[list[TokenIds], FAIL_FAST] | None,
        described_as("a string, a list of 32-bit token ids, or a list of either"),
    ] = None
    messages: Annotated[list[Message], FAIL_FAST] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    media_io_kwargs: Annotated[Any, Unsupported({})] = None

    def renamed_fields(self) -> dict[str, str]:
        return {"prompts": "messages" if self.input is None else "input[]" if self._is_batch() else "input"}

    def fill[M: (pb.EmbedRequest, pb.ClassifyRequest)](self, request: M) -> M:
        if (self.input is None) == (self.messages is None):
            raise invalid("input", "set exactly one of input and messages")
        request.options.CopyFrom(self.options(with_variables=self.messages is None))
        if self.messages is not None:
            request.prompts.add(chat=self._chat(self.messages), add_special_tokens=self.add_special_tokens)
            return request
        for name in ("add_generation_prompt", "continue_final_message"):
            if getattr(self, name):
                raise invalid(name, f"{name} can be used with messages, but not with input")
        inputs = cast(list[str | list[int]], self.input if self._is_batch() else [self.input])
        check_size("input", len(inputs), MAX_POOLED_INPUTS, "entries")  # Before paying to convert them all.
        for given in inputs:
            if isinstance(given, str):
                request.prompts.add(text=given, add_special_tokens=self.add_special_tokens)
            else:
                request.prompts.add(token_ids={"ids": given}, add_special_tokens=self.add_special_tokens)
        return request

    def _chat(self, messages: list[Message]) -> pb.Chat:
        return pb.Chat(
            messages=[message.to_proto() for message in messages],
            chat_template_kwargs_json=self._variables_json(),
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=bool(self.continue_final_message),
        )

    def _is_batch(self) -> bool:
        return isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int))


class EmbeddingRequest(InputsBody):
    dimensions: Int32 | None = None
    encoding_format: Literal["float", "base64"] | None = None
    endianness: Literal["native", "little"] | None = None

    embed_dtype: Annotated[Any, Unsupported("float32")] = None

    def to_proto(self) -> pb.EmbedRequest:
        return self.fill(pb.EmbedRequest(dimensions=self.dimensions))


class ClassificationRequest(InputsBody):
    def to_proto(self) -> pb.ClassifyRequest:
        return self.fill(pb.ClassifyRequest())


class PairsBody(PoolingBody):
    max_tokens_per_query: Int32 | None = None
    max_tokens_per_doc: Int32 | None = None

    def common_fields(self) -> dict[str, Any]:
        return {
            "options": self.options(),
            "max_tokens_per_query": self.max_tokens_per_query,
            "max_tokens_per_doc": self.max_tokens_per_doc,
        }


class ScoreRequest(PairsBody):
    """Give one of `queries`, `text_1` and `data_1`, and one of the other four names for the documents."""

    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None

    def to_proto(self) -> pb.ScoreRequest:
        given = [getattr(self, name) for name in self._sides().values()]
        queries, documents = ([texts] if isinstance(texts, str) else texts for texts in given)
        return pb.ScoreRequest(queries=queries, documents=documents, **self.common_fields())

    def renamed_fields(self) -> dict[str, str]:
        return {
            field: name if isinstance(getattr(self, name), str) else f"{name}[]"
            for field, name in self._sides().items()
        }

    def _sides(self) -> dict[str, str]:
        """Return the name that the body uses for each of the proto's two lists."""
        sides = {}
        for names in (("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")):
            given = [name for name in names if getattr(self, name) is not None]
            if len(given) != 1:
                raise invalid(names[0], f"set exactly one of {', '.join(names)}")
            sides[names[0]] = given[0]
        return sides


class Document(Body):
    """Cohere's and Jina's form of a text."""

    synonyms = synonym_groups("text content", "image")

    text: str


class RerankRequest(PairsBody):
    query: str
    documents: Annotated[
        list[Annotated[str | Document, described_as("a string, or an object with `text`")]],
        FAIL_FAST,
        BeforeValidator(string_as_list(str)),
    ]
    top_n: Int32 | None = None
    return_documents: bool | None = None

    def to_proto(self) -> pb.RerankRequest:
        documents = [each if isinstance(each, str) else each.text for each in self.documents]
        return pb.RerankRequest(
            query=self.query, documents=documents, top_n=self.top_n or 0, **self.common_fields()
        )
