"""Turns a request's prompts into token ids that fit the model."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler import limits
from tercet_scheduler.chat_formats.chat_format import Position
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.engine.interface import ServedModel
from tercet_scheduler.errors import Reason, RequestError, bad_field
from tercet_scheduler.input_processing.chat_rendering import (
    AssistantTurn,
    message_text,
    read_message,
    render_chat,
)
from tercet_scheduler.input_processing.grammar_choice import chat_grammar, read_grammar
from tercet_scheduler.input_processing.media.blocks import read_embeds
from tercet_scheduler.input_processing.media.prompt_media import PromptMedia, cut_spans, keep_spans
from tercet_scheduler.input_processing.sampling_params import num_alternatives
from tercet_scheduler.input_processing.text_config import TextConfig
from tercet_scheduler.input_processing.token_rules import RuleReader
from tercet_scheduler.input_processing.validation import check_size, check_token_ids
from tercet_scheduler.structured_output.spec import Grammar
from tercet_scheduler.structured_output.token_rules import TokenRules


@dataclass(frozen=True, kw_only=True)
class Prompt:
    token_ids: Sequence[int]  # An array, at four bytes a token, shared by the prompt's choices.
    room: int  # How many tokens of the context are left for output.
    echo: str  # The text that goes before the output.
    echo_omits_bos: bool = False  # The tokenizer added the first token, so `echo` lacks its text.
    turn: AssistantTurn | None  # Set for a chat.
    grammar: Grammar | None
    rules: TokenRules | None = None
    spans: Sequence[InputSpan] = ()  # Its images and embeddings.

    @property
    def num_media_bytes(self) -> int:
        return sum(len(span.data) for span in self.spans)


class _Rendered(NamedTuple):
    """A prompt that is ready to be tokenized."""

    field: str
    source: pb.Prompt
    text: str
    turn: AssistantTurn | None
    media: PromptMedia


class _Truncation(NamedTuple):
    keep: int
    keeps_start: bool


class PromptReader:
    """Renders, tokenizes and validates prompts. Safe to use from several threads."""

    def __init__(self, text: TextConfig) -> None:
        self._tokenizer, self._template, self._chat_format = text.tokenizer, text.template, text.chat_format
        self._text, self._media = text, text.media

    def read_all(self, request: pb.GenerateRequest, n: int, model: ServedModel) -> list[Prompt]:
        truncation = _read_truncation(request, model)
        requested = read_grammar(request.structured_outputs, self._tokenizer.added_tokens)
        rules = RuleReader(request, self._text, model.vocab_size)
        prompts, totals = [], _Totals()
        for index, source in enumerate(request.prompts):
            rendered = self._render(f"prompts[{index}]", source, model)
            field, turn = rendered.field, rendered.turn
            if rendered.media.has_embeds:
                _check_options_of_embeds(request)
            token_ids, spans, truncated = self._fit(rendered, model, truncation)
            if turn and truncated and truncation and truncation.keeps_start:
                turn = replace(turn, position=Position.ANSWER, begun_reply=None)  # Its opening is cut off.
            grammar = chat_grammar(field, turn, requested) if turn else requested
            prompt = Prompt(
                token_ids=array("I", token_ids),
                room=model.max_sequence_len - len(token_ids),
                echo=self._echo(rendered, token_ids, truncated=truncated) if request.echo else "",
                echo_omits_bos=request.echo and self._has_added_bos(rendered, token_ids),
                turn=turn,
                grammar=grammar,
                rules=rules.rules_for(token_ids, turn, grammar),
                spans=tuple(spans),
            )
            totals.add(prompt, n, rendered.media.num_pixels)
            totals.check(num_alternatives(request, "prompt_logprobs", model))
            if request.min_tokens > prompt.room:
                cause = f"is {request.min_tokens}, but {field} leaves room for only {prompt.room} tokens"
                raise bad_field("min_tokens", cause)
            prompts.append(prompt)
        return prompts

    def tokenize(self, source: pb.Prompt, model: ServedModel) -> list[int]:
        """Return a prompt's token ids, even if it is empty or too long to run."""
        return self._encode(self._render("prompt", source, model), model)[0]

    def _render(self, path: str, source: pb.Prompt, model: ServedModel) -> _Rendered:
        field = _content_field(path, source)
        text, turn, media = source.text, None, PromptMedia(field, self._media, model.input_kinds)
        if source.HasField("chat"):
            text, turn = render_chat(field, source.chat, self._template, self._chat_format, media)
        elif source.HasField("prompt_embeds"):
            text = media.add(read_embeds(field, source.prompt_embeds))
        return _Rendered(field, source, text, turn, media)

    def _fit(
        self, prompt: _Rendered, model: ServedModel, truncation: _Truncation | None
    ) -> tuple[list[int], list[InputSpan], bool]:
        """Return the token ids to run, their spans, and whether they were truncated."""
        field, text, room = prompt.field, prompt.text, model.max_sequence_len - 1
        if truncation is None and len(text) > room * self._tokenizer.max_token_chars:
            raise _too_long(field, f"{len(text)} characters, so at least {room + 1} tokens", model)
        whole, spans = self._encode(prompt, model)
        token_ids, spans = _truncate(whole, spans, truncation) if truncation else (whole, spans)
        if not token_ids or (prompt.source.HasField("text") and not text):  # A lone BOS is no prompt.
            raise bad_field(field, "is empty, but a prompt needs at least 1 token")
        if len(token_ids) > room:
            raise _too_long(field, f"{len(token_ids)} tokens", model)
        return token_ids, spans, len(token_ids) < len(whole)

    def _encode(self, prompt: _Rendered, model: ServedModel) -> tuple[list[int], list[InputSpan]]:
        field, source = prompt.field, prompt.source
        spans: list[InputSpan] = []
        if (given := _given_ids(source)) is not None:
            field += ".prompt_token_ids" if source.HasField("chat") else ""
            if prompt.media.num_tokens:
                raise bad_field(field, "cannot stand for a chat with images or prompt embeddings")
            check_size(field, len(given), limits.MAX_TOTAL_PROMPT_TOKENS, "tokens")
            token_ids = list(given)
        else:
            check_size(field, len(prompt.text), limits.MAX_PROMPT_CHARS, "characters")
            add = self._adds_special_tokens(prompt)
            token_ids, spans = prompt.media.encode(prompt.text, self._tokenizer, add_special_tokens=add)
        # Text is checked too: a tokenizer can have added tokens that the model lacks.
        check_token_ids(field, token_ids, model.vocab_size)
        return token_ids, spans

    def _adds_special_tokens(self, prompt: _Rendered) -> bool:
        source = prompt.source
        if source.HasField("prompt_embeds"):
            return False
        if source.HasField("add_special_tokens"):
            return source.add_special_tokens
        if source.HasField("chat") and self._media.images:  # As transformers' processors do, for LLaVA.
            bos = self._tokenizer.pretrained.bos_token
            return not (bos and prompt.text.startswith(bos))
        return source.HasField("text")

    def _echo(self, prompt: _Rendered, token_ids: list[int], *, truncated: bool) -> str:
        source = prompt.source
        if source.HasField("chat"):
            last = source.chat.messages[-1]
            return message_text(read_message("", last)) if last.role == "assistant" else ""
        if not source.HasField("text"):
            return self._tokenizer.decode(token_ids)
        if not truncated:
            return source.text
        return self._tokenizer.decode(token_ids[1:] if self._has_added_bos(prompt, token_ids) else token_ids)

    def _has_added_bos(self, prompt: _Rendered, token_ids: list[int]) -> bool:
        adds = prompt.source.HasField("text") and self._adds_special_tokens(prompt)
        return adds and token_ids[:1] == self._tokenizer.encode("", add_special_tokens=True)[:1]


def _content_field(field: str, source: pb.Prompt) -> str:
    kind = source.WhichOneof("kind")
    if kind is None:
        raise bad_field(field, "is empty, but needs one of text, token_ids, chat and prompt_embeds")
    return f"{field}.{kind}"


def _given_ids(source: pb.Prompt) -> Sequence[int] | None:
    if source.chat.HasField("prompt_token_ids"):
        return source.chat.prompt_token_ids.ids
    return source.token_ids.ids if source.HasField("token_ids") else None


def _read_truncation(request: pb.GenerateRequest, model: ServedModel) -> _Truncation | None:
    if (side := request.truncation_side) not in pb.TruncationSide.values():
        raise bad_field("truncation_side", f"is {side}, which is not a TruncationSide")
    if not request.HasField("truncate_prompt_tokens"):
        return None
    keep, context = request.truncate_prompt_tokens, model.max_sequence_len
    if keep != -1 and not 1 <= keep <= context:
        raise bad_field("truncate_prompt_tokens", f"is {keep}, but must be -1 or from 1 to {context}")
    return _Truncation(context - 1 if keep in (-1, context) else keep, side == pb.TRUNCATION_SIDE_RIGHT)


def _truncate(
    token_ids: list[int], spans: list[InputSpan], truncation: _Truncation
) -> tuple[list[int], list[InputSpan]]:
    if truncation.keeps_start:
        end, spans = keep_spans(spans, truncation.keep)
        return token_ids[:end], spans
    start, spans = cut_spans(spans, max(0, len(token_ids) - truncation.keep))
    return token_ids[start:], spans


def _too_long(field: str, size: str, model: ServedModel) -> RequestError:
    """Clients shorten their history when they see these words: OpenAI's first, and then Anthropic's."""
    context = model.max_sequence_len
    bound = "" if model.max_model_len <= model.kv_cache_tokens else " (all that the KV pool holds)"
    message = (
        f"This model's maximum context length is {context} tokens{bound}, and the output needs at least 1 "
        f"of them. In {field}, the prompt is too long: {size} > {context - 1} maximum"
    )
    return RequestError(Reason.INVALID, message, field, "context_length_exceeded")


def _check_options_of_embeds(request: pb.GenerateRequest) -> None:
    """Embeddings have no text to repeat, and no tokens to score."""
    if request.echo or request.HasField("prompt_logprobs"):
        raise bad_field(
            "echo" if request.echo else "prompt_logprobs", "cannot be used with prompt embeddings"
        )


@dataclass
class _Totals:
    """Sums over the prompts of a request. All but the pixels count once for each choice."""

    num_tokens: int = 0
    num_echo_chars: int = 0
    num_media_bytes: int = 0
    num_pixels: int = 0

    def add(self, prompt: Prompt, n: int, num_pixels: int) -> None:
        self.num_tokens += n * len(prompt.token_ids)
        self.num_echo_chars += n * len(prompt.echo)
        self.num_media_bytes += n * prompt.num_media_bytes
        self.num_pixels += num_pixels

    def check(self, prompt_alternatives: int | None) -> None:
        scope = "or more over all choices"
        check_size("prompts", self.num_tokens, limits.MAX_TOTAL_PROMPT_TOKENS, f"tokens {scope}")
        check_size("prompts", self.num_media_bytes, limits.MAX_TOTAL_MEDIA_BYTES, f"bytes of media {scope}")
        check_size("prompts", self.num_pixels, limits.MAX_TOTAL_IMAGE_PIXELS, "pixels or more in its images")
        check_size("echo", self.num_echo_chars, limits.MAX_TOTAL_ECHO_CHARS, f"characters {scope}")
        if prompt_alternatives is not None:
            num_entries = self.num_tokens * (1 + prompt_alternatives)
            check_size("prompt_logprobs", num_entries, limits.MAX_TOTAL_PROMPT_LOGPROBS, f"entries {scope}")
