"""Writes a structural tag as a grammar in llguidance's Lark.

Free text must be one terminal with the marker that ends it (see lark.py). So each format is written together
with the fixed text that follows it.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tercet_scheduler.structured_output import tag_formats as formats
from tercet_scheduler.structured_output.lark import (
    Lark,
    as_lark,
    either,
    regex_terminal,
    with_json_layout,
    without,
)
from tercet_scheduler.structured_output.schema_rewriting import enforceable_schema
from tercet_scheduler.structured_output.spec import GrammarError
from tercet_scheduler.structured_output.tag_formats import TagFormat, read_tag_format

# One of these texts follows a format. Empty at the end of the output, and None if no fixed text follows.
type _Ends = Sequence[str] | None

_NOTHING = '""'
_REPETITIONS = {"optional": (0, 1), "star": (0, -1), "plus": (1, -1)}


def structural_tag_lark(document: dict[str, Any], marker_ids: Mapping[str, int]) -> str:
    lark = Lark(marker_ids)
    lark.define("start", _TagRules(lark).write(read_tag_format(document), ()))
    return "\n".join(lark.lines)


class _TagRules:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def write(self, node: TagFormat, ends: _Ends) -> str:
        """Name a rule that matches the format, and then one of `ends`."""
        return self._lark.rule(self._body(node, ends))

    def _body(self, node: TagFormat, ends: _Ends) -> str:
        match node:
            case formats.ConstString():
                return f"{self._exactly(node.value)} {self._ending(ends)}"
            case formats.JsonSchema():
                schema = json.dumps(with_json_layout(enforceable_schema(node.json_schema)))
                return f"{self._lark.rule(f'%json {schema}')} {self._ending(ends)}"
            case formats.ContextFree():
                nested = self._lark.rule(f"%lark {{\n{as_lark(node.grammar)}\n}}")
                return f"{nested} {self._ending(ends)}"
            case formats.Regex():
                regex = regex_terminal(node.pattern) or _NOTHING
                return either(self._lark.lazily_up_to(end, regex) for end in ends) if ends else regex
            case formats.AnyText():
                return self._free_text(node.excludes, ends)
            case formats.Or():
                return either(self.write(each, ends) for each in node.elements)
            case formats.Concatenation():
                return self._sequence(node.elements, ends)
            case formats.Repetition():
                return self._repeat(node.content, *_REPETITIONS[node.type], ends)
            case formats.Repeat():
                return self._repeat(node.content, node.min, node.max, ends)
            case formats.Tag():
                return f"{self._exactly(node.begin)} {self._after_begin(node, ends)}"
            case formats.SeparatedTags():
                return self._separated(node, ends)
            case formats.TriggeredTags():
                return self._triggered(node, ends)
            case formats.Dispatch():
                tags = [formats.Tag(begin=begin, content=content, end="") for begin, content in node.rules]
                markers = [*node.excludes, *(tag.begin for tag in tags)]
                return self._text_with_tags(tags, markers, ends, loops=node.loop)

    def _exactly(self, text: str) -> str:
        return self._lark.exactly(text) or _NOTHING

    def _ending(self, ends: _Ends) -> str:
        return either(map(self._exactly, ends)) if ends else _NOTHING

    def _free_text(self, excluded: Sequence[str], ends: _Ends) -> str:
        if ends is None:
            raise GrammarError(
                "free text must be followed by a tag's begin or end, a const_string, or nothing"
            )
        text = without([*excluded, *ends])
        return either(self._lark.up_to(end, text) for end in ends) if ends else self._lark.terminal(text)

    def _sequence(self, elements: Sequence[TagFormat], ends: _Ends) -> str:
        if not elements:
            return self._ending(ends)
        parts, current = [], elements[0]
        for following in elements[1:]:
            lead, rest = _split_lead(following)
            parts.append(self.write(current, [lead] if lead else None))
            current = rest
        return " ".join([*parts, self.write(current, ends)])

    def _repeat(self, content: TagFormat, least: int, most: int, ends: _Ends) -> str:
        if 0 <= most < least:
            raise GrammarError(f"a repeat has the min {least}, which is above its max {most}")
        if most == 0:
            return self._ending(ends)
        if most == 1:
            once = self.write(content, ends)
            return once if least else either([once, self._ending(ends)])
        return f"{self.write(content, None)}{{{least},{most if most > 0 else ''}}} {self._ending(ends)}"

    def _after_begin(self, tag: formats.Tag, ends: _Ends) -> str:
        if not tag.end:
            return self.write(tag.content, ends)
        own_ends = [tag.end] if isinstance(tag.end, str) else tag.end
        return f"{self.write(tag.content, own_ends)} {self._ending(ends)}"

    def _separated(self, node: formats.SeparatedTags, ends: _Ends) -> str:
        if node.stop_after_first:
            some = either(self.write(tag, ends) for tag in node.tags)
        else:
            one = self._lark.rule(either(self.write(tag, None) for tag in node.tags))
            some = f"{one} ({self._exactly(node.separator)} {one})* {self._ending(ends)}"
        return some if node.at_least_one else either([some, self._ending(ends)])

    def _triggered(self, node: formats.TriggeredTags, ends: _Ends) -> str:
        for tag in node.tags:
            if not tag.begin.startswith(tuple(node.triggers)):
                raise GrammarError(f"no trigger is a prefix of the begin {tag.begin!r}")
        if node.at_least_one and node.stop_after_first:
            return either(self.write(tag, ends) for tag in node.tags)
        markers = [*node.excludes, *node.triggers]
        free = self._text_with_tags(node.tags, markers, ends, loops=not node.stop_after_first)
        # As in XGrammar, no text comes before a tag that is required.
        return f"{either(self.write(tag, None) for tag in node.tags)} {free}" if node.at_least_one else free

    def _text_with_tags(
        self, tags: Sequence[formats.Tag], markers: Sequence[str], ends: _Ends, *, loops: bool
    ) -> str:
        """Match free text in which a marker appears only as the start of a tag."""
        only_text = self._free_text(markers, ends)
        text = self._lark.terminal(without([*markers, *(ends or ())]))
        tagged = either(
            f"{self._lark.up_to(tag.begin, text)} {self._after_begin(tag, None if loops else ends)}"
            for tag in tags
        )
        return f"{tagged}* {only_text}" if loops else either([tagged, only_text])


def _split_lead(node: TagFormat) -> tuple[str, TagFormat]:
    """Return the fixed text that a format begins with, if any, and the format without it."""
    if isinstance(node, formats.ConstString):
        return node.value, formats.ConstString(value="")
    if isinstance(node, formats.Tag):
        return node.begin, node.model_copy(update={"begin": ""})
    return "", node
