"""The tags with which chat models set off their thinking and their tool calls."""

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
AFTER_THINKING = "\n\n"  # Parts the thinking from the answer, and belongs to neither.

CALL_OPEN = "<tool_call>"
CALL_CLOSE = "</tool_call>"


def split_before_partial(text: str, tag: str) -> tuple[str, str]:
    """Splits off the end of `text` that more text could make into `tag`."""
    start = text.rfind("<", -len(tag))
    if start >= 0 and tag.startswith(text[start:]):
        return text[:start], text[start:]
    return text, ""
