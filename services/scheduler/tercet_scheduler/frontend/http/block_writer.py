"""The base of the reply writers whose streams open, extend and close one content block at a time."""

import abc
import io
from collections.abc import Iterator
from typing import NamedTuple

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.content import ReplyBlock, ToolCall
from tercet_scheduler.errors import interrupted
from tercet_scheduler.frontend.http.call_arguments import parse_arguments
from tercet_scheduler.frontend.http.reply_writer import ReplyWriter
from tercet_scheduler.output_processing.delta import ChoiceDelta


class ClosedBlock(NamedTuple):
    block: ReplyBlock
    text: str
    is_cut_short: bool = False  # The model had not finished it. Only a reply's last block can be.


class BlockWriter(ReplyWriter[ChoiceDelta]):
    """For a request with one choice. Each of the three abstract methods returns its events."""

    keeps_output = True

    def __init__(self) -> None:
        self._block: ReplyBlock | None = None
        self._text = io.StringIO()  # All that the open block has so far.

    def convert(self, delta: ChoiceDelta) -> ChoiceDelta:
        if delta.finish_reason == pb.FINISH_REASON_ABORT:  # These APIs have no such way for a reply to end.
            raise interrupted()
        return delta

    def events(self, deltas: list[ChoiceDelta]) -> bytes:
        events: list[bytes] = []
        for each in deltas[0].blocks:
            if each.opens:
                if self._block is not None:
                    events.append(self._close(ClosedBlock(self._block, self._text.getvalue())))
                self._block, self._text = each.block, io.StringIO()
                events.append(self._open(each.index, each.block))
            self._text.write(text := "".join(each.parts))
            events.append(self._extend(text))
        return b"".join(events)

    def _last_block(self, last: ChoiceDelta) -> ClosedBlock | None:
        """Return the block that is open once `events` has had the choice's last delta, if any is."""
        return None if self._block is None else _as_last(self._block, self._text.getvalue(), last)

    @abc.abstractmethod
    def _open(self, index: int, block: ReplyBlock) -> bytes: ...

    @abc.abstractmethod
    def _extend(self, text: str) -> bytes:
        """This runs for nearly every token, so `_open` should prepare all that does not change."""

    @abc.abstractmethod
    def _close(self, closed: ClosedBlock) -> bytes: ...


def whole_blocks(choice: ChoiceDelta) -> Iterator[ClosedBlock]:
    """Yield the blocks of a choice that was not streamed."""
    for each in choice.blocks:
        text = "".join(each.parts)
        yield (
            _as_last(each.block, text, choice) if each is choice.blocks[-1] else ClosedBlock(each.block, text)
        )


def _as_last(block: ReplyBlock, text: str, last: ChoiceDelta) -> ClosedBlock:
    """A stop string or token is a proper end for text, but it can fall in the middle of a call."""
    if isinstance(block, ToolCall) and last.stop_reason is not None:
        return ClosedBlock(block, text, parse_arguments(text, is_cut_short=False) is None)
    return ClosedBlock(block, text, last.finish_reason == pb.FINISH_REASON_LENGTH)
