"""Finds a model's formats of tool calls and of reasoning, from its chat template and its tokenizer."""

import dataclasses
import json
import logging
import re
from collections.abc import Sequence

from tercet_common.errors import StartupError
from tercet_common.text import tool_support
from tercet_common.text.chat_template import ChatTemplate
from tercet_common.text.response_template import load_response_template
from tercet_common.text.tool_support import SAMPLE_ARGUMENTS, SAMPLE_NAME, ToolSupport
from tercet_scheduler.chat_formats import harmony
from tercet_scheduler.chat_formats.call_formats import CALL_FORMATS, HARMONY, SMOLLM2
from tercet_scheduler.chat_formats.call_syntax import CallFormat, CallIds, texts_of
from tercet_scheduler.chat_formats.call_writer import write_calls
from tercet_scheduler.chat_formats.chat_format import ChatFormat, Position
from tercet_scheduler.chat_formats.reasoning_formats import REASONING_FORMATS, ReasoningFormat
from tercet_scheduler.chat_formats.reply_parser import ReplyParser
from tercet_scheduler.errors import RequestError
from tercet_scheduler.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

RESPONSE_TEMPLATE_PARSER = "hf"  # vLLM's name for reading replies with the checkpoint's response_template.
HARMONY_REASONING_PARSER = "openai_gptoss"

_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


def detect_chat_format(
    parser: str | None,
    template: ChatTemplate | None,
    tokenizer: Tokenizer,
    reasoning_parser: str | None = None,
) -> ChatFormat:
    """Choose the formats and log the choice. `parser` is the value of --tool-call-parser."""
    evidence = _Evidence(template, tokenizer, reasoning_parser)
    response_template = _response_template(parser, reasoning_parser, tokenizer)
    if parser in (None, RESPONSE_TEMPLATE_PARSER):
        calls, reason = evidence.call_format()
    else:
        calls, reason = evidence.named_call_format(parser), "as --tool-call-parser says"
    if reasoning_parser and (reasoning_parser == HARMONY_REASONING_PARSER) != (calls == HARMONY):
        raise StartupError(
            f"--reasoning-parser {reasoning_parser} does not fit the model's format of tool calls: "
            f"{HARMONY_REASONING_PARSER} and {HARMONY.names[0]} go only with each other"
        )
    chat_format = _with_tokens(calls, evidence.reasoning, response_template, tokenizer)
    reasons = bool(reasoning_parser) or evidence.shows_reasoning or chat_format.is_harmony
    chat_format = dataclasses.replace(chat_format, is_known_to_reason=reasons)
    if template:
        _log_choice(chat_format, reason, evidence.support)
    return chat_format


class _Evidence:
    def __init__(
        self, template: ChatTemplate | None, tokenizer: Tokenizer, reasoning_parser: str | None
    ) -> None:
        self.support = template.tool_support(with_tools=True) if template else ToolSupport()
        self._source = template.tools_source if template else ""
        self._tokenizer = tokenizer
        self._missing_harmony_tokens = [
            marker for marker in harmony.MARKERS if tokenizer.token_id(marker) not in tokenizer.special_ids
        ]
        named = [each for each in REASONING_FORMATS if reasoning_parser in each.names]
        self.reasoning = max(
            named or REASONING_FORMATS, key=lambda each: self._sign_rank(each.signs or (each.closer,))
        )
        self.shows_reasoning = any(self._sign_rank([marker])[0] for marker in self.reasoning.markers[:2])

    def call_format(self) -> tuple[CallFormat | None, str]:
        """Return the model's format, if it is known, and how it was found."""
        if found := self._read_back(CALL_FORMATS):
            return found, "which reads back a call that the chat template renders"
        if not self._missing_harmony_tokens:
            return HARMONY, "whose tokens the tokenizer has"
        if self.support.call_turn:
            return None, "the chat template writes calls in a format that Tercet does not know"
        if found := self._by_signs(CALL_FORMATS):
            return found, "whose markers the chat template or the tokenizer has"
        if self.support.lists_tools or "tool_calls" in self._source:
            return None, "the chat template takes tools, but renders no call and names no known marker"
        return SMOLLM2, "since the model has no format of its own"

    def named_call_format(self, name: str) -> CallFormat:
        """Choose among the variants that share a name."""
        variants = [each for each in CALL_FORMATS if name in each.names]
        if variants == [HARMONY] and self._missing_harmony_tokens:
            raise StartupError(
                f"--tool-call-parser {name} needs special tokens that the model's tokenizer lacks: "
                + ", ".join(self._missing_harmony_tokens)
            )
        return self._read_back(variants) or self._by_signs(variants) or variants[0]

    def _read_back(self, candidates: Sequence[CallFormat]) -> CallFormat | None:
        ranks = {each: rank for each in candidates if each != HARMONY and (rank := self._reading_rank(each))}
        return max(ranks, key=ranks.__getitem__, default=None)

    def _reading_rank(self, candidate: CallFormat) -> tuple[int, ...] | None:
        """Say how well a format reads the template's sample call, or None if it misreads it."""
        support, turn = self.support, self.support.call_turn
        if candidate.ids is CallIds.KIMI:  # Its templates write the id in place of the name.
            turn = turn.replace(tool_support.SAMPLE_CALL_ID, f"functions.{SAMPLE_NAME}:0")
        # A call without an opener is read only at the start of the answer, so that is tried too.
        header = support.answer_turn.partition(tool_support.SAMPLE_ANSWER)[0]
        starts = [each for each in (header, support.generation_prompt) if turn.startswith(each)]
        known_text = support.generation_prompt + support.answer_turn + "".join(self.reasoning.markers)
        for start in [*starts, ""]:
            found = _Findings()
            tools = {SAMPLE_NAME: tool_support.SAMPLE_PARAMETERS}
            chat_format = ChatFormat(calls=candidate, reasoning=self.reasoning)
            parser = ReplyParser(chat_format, Position.ANSWER, tools, found)
            try:
                parser.push(turn.removeprefix(start))
                parser.finish(is_cut=False)
            except RequestError:
                continue
            # Any other tag before the call would reach the client as text.
            if found.is_the_sample() and all(tag in known_text for tag in _TAG.findall(found.text_before)):
                written = write_calls(candidate, [(SAMPLE_NAME, SAMPLE_ARGUMENTS)])
                head = "".join(written.partition(SAMPLE_NAME)[:2])
                return (
                    -len(_without_whitespace(start + found.text_before + found.text_after)),
                    _without_whitespace(head) in _without_whitespace(turn),
                    written in turn,
                    *self._best_sign_rank(candidate),
                )
        return None

    def _by_signs(self, candidates: Sequence[CallFormat]) -> CallFormat | None:
        best = max(candidates, key=self._best_sign_rank)
        return best if any(self._best_sign_rank(best)) else None

    def _best_sign_rank(self, candidate: CallFormat) -> tuple[int, int]:
        return max(map(self._sign_rank, candidate.signs), default=(0, 0))

    def _sign_rank(self, markers: Sequence[str]) -> tuple[int, int]:
        """Markers in the template outrank those that are only tokens. Then more markers outrank fewer."""
        if not all(each in self._source or self._tokenizer.token_id(each) is not None for each in markers):
            return 0, 0
        return 2 if any(each in self._source for each in markers) else 1, len(markers)


class _Findings:
    """Receives what a parser finds in the sample."""

    def __init__(self) -> None:
        self.text_before = self.text_after = self._arguments = ""
        self._names: list[str] = []

    def add_text(self, text: str) -> None:
        if self._names:
            self.text_after += text
        else:
            self.text_before += text

    add_reasoning = add_text

    def begin_call(self, name: str, arguments: str) -> None:
        self._names.append(name)
        self._arguments += arguments

    def add_arguments(self, arguments: str) -> None:
        self._arguments += arguments

    def is_the_sample(self) -> bool:
        try:
            return self._names == [SAMPLE_NAME] and json.loads(self._arguments) == SAMPLE_ARGUMENTS
        except ValueError:
            return False


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _response_template(parser: str | None, reasoning_parser: str | None, tokenizer: Tokenizer) -> str:
    """Return the checkpoint's response_template as JSON, or "" if it has none or a flag overrides it."""
    declared = tokenizer.pretrained.response_template
    for flag, name in (("--tool-call-parser", parser), ("--reasoning-parser", reasoning_parser)):
        if declared is None and name == RESPONSE_TEMPLATE_PARSER:
            raise StartupError(f"{flag} {name} needs a response_template in tokenizer_config.json")
    names = {parser, reasoning_parser} - {None}
    if declared is None or (names and RESPONSE_TEMPLATE_PARSER not in names):
        return ""
    text = json.dumps(declared, ensure_ascii=False)
    try:
        load_response_template(text)
    except ValueError as error:
        raise StartupError(
            "the response_template in tokenizer_config.json is not valid "
            f"(--tool-call-parser replaces it): {error}"
        ) from error
    return text


def _with_tokens(
    calls: CallFormat | None, reasoning: ReasoningFormat, response_template: str, tokenizer: Tokenizer
) -> ChatFormat:
    call_texts = [text for syntax in calls.syntaxes for text in texts_of(syntax)] if calls else []
    call_markers = "\0".join(harmony.MARKERS if calls == HARMONY else call_texts)
    # A response_template has markers inside patterns, with backslashes.
    all_markers = "\0".join([call_markers, *reasoning.markers, response_template.replace("\\", "")])
    added = sorted(
        each for each in tokenizer.added_tokens.items() if each[0].strip() and each[0] in all_markers
    )
    only_as_tokens = [
        (spelling, token_id)
        for spelling, token_id in added
        if spelling in call_markers and token_id in tokenizer.special_ids
    ]
    return ChatFormat(
        calls=calls,
        reasoning=reasoning,
        response_template=response_template,
        added_tokens=tuple(added),
        marker_tokens=tuple(only_as_tokens) if calls and not calls.counts_spelled_markers else (),
    )


def _log_choice(chat_format: ChatFormat, reason: str, support: ToolSupport) -> None:
    if chat_format.response_template:
        logger.info("replies are read with the checkpoint's response_template")
    elif not chat_format.is_harmony:
        reasoning = chat_format.reasoning
        logger.info(
            "reasoning has the format %s, between %r and %r", reasoning.names[0], *reasoning.markers[:2]
        )
    if chat_format.calls:
        logger.info("tool calls have the format %s, %s", chat_format.calls.names[0], reason)
        if not support.lists_tools:
            logger.info("the chat template has no place for tools, so they go in the system message")
    else:
        has_parser = chat_format.reads_with_response_template(support, with_calls=True)
        refused = "required calls and strict tools" if has_parser else "requests with tools"
        logger.warning("%s will be refused: %s; --tool-call-parser can name the format", refused, reason)
