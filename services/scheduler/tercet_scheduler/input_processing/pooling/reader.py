"""Validates a pooling request, and tokenizes its inputs in batches."""

import functools
import itertools
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb
from tercet_common.pooling.params import PoolingParams
from tercet_scheduler import limits
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import Reason, RequestError, bad_field
from tercet_scheduler.input_processing.pooling.formats import Encoded, Format, Row, Truncation
from tercet_scheduler.input_processing.pooling.model_text import ModelText
from tercet_scheduler.input_processing.pooling.requests import PairsRequest, PoolingRequest, PoolingTask
from tercet_scheduler.input_processing.validation import check_size, check_token_ids
from tercet_scheduler.text.pooling_tokenizer import Frame

_BATCH_CHARS = 64 * 1024  # About 15 ms of a processor.
_INPUT_CHARS = 64  # What an input costs besides its text, so that a batch of empty ones is bounded too.
_FOREIGN_IDS = (
    "If they are another tokenizer's, send text instead (in LangChain, set check_embedding_ctx_length=False)"
)


class PoolingInput(NamedTuple):
    token_ids: Sequence[int]  # An array, at four bytes a token.
    head_params: bytes
    is_truncated: bool


class Batch(NamedTuple):
    num_chars: int
    read: Callable[[], list[PoolingInput]]


class InputReader:
    """Reads one request. Its work is slow, and may be done on any thread."""

    def __init__(
        self, request: PoolingRequest, task: PoolingTask, text: ModelText, model: ServedModel
    ) -> None:
        self._request, self._options, self._task = request, request.options, task
        self._text, self._model = text, model
        self._format = functools.cache(partial(text.format, request.options))
        self._encode_params = functools.cache(lambda *own: PoolingParams(*task.params[:2], *own).encode())
        self._fixed_chars = len(self._options.instruction) + len(self._options.chat_template_kwargs_json)
        self._total_chars = 0

    def batches(self) -> list[Batch]:
        """Check all that is quick to check, and divide the rest of the work. Inputs stay in order."""
        request = self._request
        if isinstance(request, pb.EmbedRequest | pb.ClassifyRequest):
            sizes = [prompt.ByteSize() for prompt in request.prompts]
            return self._divide(sizes, partial(self._read_prompts, request.prompts))
        documents = list(request.documents)
        queries = [request.query] if isinstance(request, pb.RerankRequest) else list(request.queries)
        if self._task.config.task == "embed":
            read = partial(self._read_side, request)
            return [
                *self._divide(list(map(len, queries)), partial(read, "query", queries)),
                *self._divide(list(map(len, documents)), partial(read, "document", documents)),
            ]
        queries *= len(documents) // len(queries)
        sizes = [len(query) + len(document) for query, document in zip(queries, documents, strict=True)]
        return self._divide(sizes, partial(self._read_pairs, request, queries, documents))

    def _divide(self, sizes: Sequence[int], read: Callable[[range], list[PoolingInput]]) -> list[Batch]:
        self._total_chars += sum(sizes) + len(sizes) * self._fixed_chars
        check_size(self._task.field, self._total_chars, limits.MAX_TOTAL_POOLED_CHARS, "characters in all")
        batches, start, num_chars = [], 0, 0
        for end, size in enumerate(sizes, 1):
            num_chars += size + self._fixed_chars + _INPUT_CHARS
            if num_chars >= _BATCH_CHARS or end == len(sizes):
                batches.append(Batch(num_chars, partial(read, range(start, end))))
                start, num_chars = end, 0
        return batches

    def _read_prompts(self, prompts: Sequence[pb.Prompt], indices: range) -> list[PoolingInput]:
        inputs: list[PoolingInput] = []
        numbered = zip(indices, prompts[indices.start : indices.stop], strict=True)
        for (kind, add), group in itertools.groupby(numbered, lambda each: _kind_of(each[1])):
            numbers, sources = zip(*group, strict=True)
            fields = [f"prompts[{index}].{kind}" if kind else f"prompts[{index}]" for index in numbers]
            if kind == "text":
                text_format = self._format(1, add_special_tokens=add is not False)
                inputs += self._read_rows(fields, [(each.text,) for each in sources], text_format)
            else:
                encoded = map(partial(self._encode_other, add), fields, sources)
                inputs += map(self._finish, fields, encoded)
        return inputs

    def _read_side(
        self, request: PairsRequest, task: str, texts: list[str], indices: range
    ) -> list[PoolingInput]:
        """Read queries or documents, for a model that embeds them apart."""
        is_query, given = task == "query", texts[indices.start : indices.stop]
        fields = [f"{'queries' if is_query else 'documents'}[{index}]" for index in indices]
        if is_query and isinstance(request, pb.RerankRequest):
            fields = ["query"]
        most = request.max_tokens_per_query if is_query else request.max_tokens_per_doc
        rows = list(zip(self._text.tokenizer.shorten(given, most), strict=True))
        return self._read_rows(fields, rows, self._format(1, task=task), list(zip(given, strict=True)))

    def _read_pairs(
        self, request: PairsRequest, queries: list[str], documents: list[str], indices: range
    ) -> list[PoolingInput]:
        part, shorten = slice(indices.start, indices.stop), self._text.tokenizer.shorten
        firsts = shorten(queries[part], request.max_tokens_per_query)
        rows = list(zip(firsts, shorten(documents[part], request.max_tokens_per_doc), strict=True))
        given = list(zip(queries[part], documents[part], strict=True))
        return self._read_rows([f"documents[{index}]" for index in indices], rows, self._format(2), given)

    def _read_rows(
        self, fields: list[str], rows: Sequence[Row], text_format: Format, given: Sequence[Row] = ()
    ) -> list[PoolingInput]:
        """`given` has the rows as the client sent them, if they may have been shortened since."""
        for field, row in zip(fields, rows, strict=True):
            self._check_chars(field, sum(map(len, row)))
        encoded = text_format.encode(rows, self._task.truncation)
        were_shortened: Iterator[bool] = (a != b for a, b in zip(rows, given or rows, strict=True))
        return list(map(self._finish, fields, encoded, were_shortened))

    def _encode_other(self, add_special_tokens: bool | None, field: str, source: pb.Prompt) -> Encoded:
        if not (source.HasField("token_ids") or source.HasField("chat")):
            raise bad_field(
                field, "must have text, token_ids or chat, which is all that a pooling model takes"
            )
        for name, value in self._options.ListFields():
            if value and name.name in ("prompt_name", "instruction", "chat_template_kwargs_json"):
                raise bad_field(f"options.{name.name}", "is only for text, not for token ids or messages")
        if source.HasField("token_ids"):
            return self._encode_ids(field, list(source.token_ids.ids), add_special_tokens)
        text = self._text.render_chat(field, source.chat)
        self._check_chars(field, len(text))
        frame = self._text.tokenizer.text_frame if add_special_tokens else Frame()
        return self._task.truncation.frame_text(self._text.tokenizer.encode([text])[0], frame)

    def _encode_ids(self, field: str, token_ids: list[int], add_special_tokens: bool | None) -> Encoded:
        """Ids that lack the model's special tokens are likely another tokenizer's, such as tiktoken's."""
        if not token_ids:
            raise bad_field(field, "is empty, but an input needs at least 1 token")
        try:
            check_token_ids(field, token_ids, self._model.vocab_size)
        except RequestError as error:
            raise RequestError(error.reason, f"{error.message}. {_FOREIGN_IDS}", field) from None
        frame = self._text.frame
        inner = token_ids[len(frame.before) : max(0, len(token_ids) - len(frame.after))]
        if token_ids == [*frame.before, *inner, *frame.after]:
            return self._task.truncation.frame_text(inner, frame)
        if add_special_tokens is None:
            around = ", ".join(map(str, [*frame.before, "...", *frame.after]))
            raise bad_field(
                field,
                f"has token ids that lack this model's special tokens, [{around}]. {_FOREIGN_IDS}. "
                "If they are this model's, set add_special_tokens: true adds those, and false does without",
            )
        return self._task.truncation.frame_text(token_ids, frame if add_special_tokens else Frame())

    def _check_chars(self, field: str, num_chars: int) -> None:
        """Refuse without tokenizing a text that is far too long. A shorter one may be mostly spaces."""
        if num_chars > _BATCH_CHARS:
            check_size(field, num_chars, limits.MAX_PROMPT_CHARS, "characters")
            most = self._task.truncation.max_tokens * self._text.tokenizer.max_token_chars
            if num_chars > most and not self._task.may_truncate:
                raise self._too_long(field, f"{num_chars} characters")

    def _finish(self, field: str, encoded: Encoded, was_shortened: bool = False) -> PoolingInput:
        token_ids = array("I", encoded.token_ids)
        is_cut = encoded.full_length > len(token_ids)
        if is_cut and not self._task.may_truncate:
            raise self._too_long(field, f"{encoded.full_length} tokens")
        if len(token_ids) <= encoded.num_skipped_tokens:
            raise bad_field(field, "leaves no token to pool")
        if (
            max(encoded.token_ids) >= self._model.vocab_size
        ):  # A tokenizer can have tokens that the model lacks.
            check_token_ids(field, token_ids, self._model.vocab_size)
        params = self._encode_params(encoded.second_segment_start, encoded.num_skipped_tokens)
        return PoolingInput(token_ids, params, is_cut or was_shortened)

    def _too_long(self, field: str, size: str) -> RequestError:
        is_pair = field.startswith("documents") and self._task.config.task == "classify"
        message = (
            f"{field} has {size}{' with its query' if is_pair else ''}. This model's maximum context length "
            f"is {self._model.max_sequence_len} tokens. Shorten it, or set truncate_prompt_tokens to -1"
        )
        return RequestError(Reason.INVALID, message, field, "context_length_exceeded")


def tokenize_text(source: pb.Prompt, text: ModelText) -> list[int]:
    """Return the token ids that a text would be pooled as, however many they are."""
    check_size("prompt.text", len(source.text), limits.MAX_PROMPT_CHARS, "characters")
    text_format = text.format(pb.PoolingOptions(), 1, add_special_tokens=_kind_of(source)[1] is not False)
    return list(text_format.encode([(source.text,)], Truncation(max_tokens=2**31))[0].token_ids)


def _kind_of(prompt: pb.Prompt) -> tuple[str | None, bool | None]:
    """Return what a prompt holds, and its `add_special_tokens` if that is set."""
    add_special_tokens = prompt.add_special_tokens if prompt.HasField("add_special_tokens") else None
    return prompt.WhichOneof("kind"), add_special_tokens
