"""What a choice has gained since it was last read: content blocks in order, tokens and a finish reason."""

from array import array
from collections.abc import MutableSequence, Sequence
from dataclasses import dataclass, field

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.content import Reasoning, ReplyBlock, Text, ToolCall
from tercet_scheduler.engine.interface import Score
from tercet_scheduler.text.tokenizer import Tokenizer

type _Logprobs = RepeatedCompositeFieldContainer[pb.TokenLogprob]

TEXT, REASONING = Text(), Reasoning()


@dataclass(slots=True)
class BlockDelta:
    """New text for one block. A block closes when the next one opens or the choice finishes."""

    index: int  # Its position in the choice's content.
    block: ReplyBlock  # The block while it was empty: its type, and a call's id and name.
    opens: bool  # False if an earlier delta, or the stream that is being resumed, opened it.
    parts: list[str]  # To be joined: text, reasoning or a call's arguments.


@dataclass(slots=True)
class ChoiceDelta:
    """Appending is cheap. The conversion to an API's message waits until a reader asks."""

    index: int
    num_blocks: int = 0  # Opened so far in the whole choice.
    open_block: ReplyBlock | None = None
    blocks: list[BlockDelta] = field(default_factory=list)
    token_ids: MutableSequence[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_token_ids: Sequence[int] = ()
    prompt_scores: Sequence[Score | None] = ()
    finish_reason: pb.FinishReason.ValueType = pb.FINISH_REASON_UNSPECIFIED
    stop_reason: str | int | None = None  # The request's own stop string or stop token, if one ended it.

    @property
    def num_logprobs(self) -> int:
        """Counts the alternatives too. Each list of scores has the same number for every token."""
        lists = self.scores, self.prompt_scores
        return sum(len(each) * (1 + len(each[-1].top_token_ids)) for each in lists if each and each[-1])

    def append(self, block: ReplyBlock, text: str) -> None:
        """Add text to `block`, which is TEXT, REASONING or a call. Opens it unless it is the open one."""
        if not text:
            return
        if block is not self.open_block:
            self.blocks.append(BlockDelta(self.num_blocks, block, True, [text]))
            self.num_blocks, self.open_block = self.num_blocks + 1, block
        elif self.blocks:
            self.blocks[-1].parts.append(text)
        else:
            self.blocks.append(BlockDelta(self.num_blocks - 1, block, False, [text]))

    def compact(self) -> None:
        """Shrink a long delta to a few bytes a token, from an object for each token and bit of text."""
        for each in self.blocks:
            each.parts = ["".join(each.parts)]
        if isinstance(self.token_ids, list):
            self.token_ids = array("I", self.token_ids)

    def to_proto(self, tokenizer: Tokenizer, *, has_listed_ids: bool = False) -> pb.Choice:
        """Convert to a Choice, which joins all text blocks in one field and all reasoning in another."""
        choice = pb.Choice(index=self.index, token_ids=self.token_ids)
        text = reasoning = ""
        for each in self.blocks:
            if (block := each.block) is TEXT:
                text += "".join(each.parts)
            elif isinstance(block, ToolCall):
                call = choice.tool_calls.add(index=block.index, arguments_json="".join(each.parts))
                if each.opens:
                    call.id, call.name = block.id, block.name
            else:
                reasoning += "".join(each.parts)
        choice.text = text
        if reasoning:
            choice.reasoning = reasoning
        if self.scores:
            _add_logprobs(
                choice.logprobs, self.token_ids, self.scores, tokenizer, are_ranked=not has_listed_ids
            )
        if self.prompt_token_ids:
            choice.prompt_token_ids.extend(self.prompt_token_ids)
        if self.prompt_scores:
            _add_logprobs(
                choice.prompt_logprobs, self.prompt_token_ids, self.prompt_scores, tokenizer, are_ranked=True
            )
        if self.finish_reason:
            choice.finish_reason = self.finish_reason
            if isinstance(self.stop_reason, str):
                choice.stop_string = self.stop_reason
            elif self.stop_reason is not None:
                choice.stop_token_id = self.stop_reason
        return choice


def _add_logprobs(
    entries: _Logprobs,
    token_ids: Sequence[int],
    scores: Sequence[Score | None],
    tokenizer: Tokenizer,
    *,
    are_ranked: bool,
) -> None:
    """`are_ranked` says that the alternatives are the likeliest tokens, in order."""

    def add(to: _Logprobs, token_id: int, logprob: float | None, rank: int) -> pb.TokenLogprob:
        text, utf8 = tokenizer.token_text(token_id), tokenizer.token_bytes(token_id)
        return to.add(token_id=token_id, text=text, utf8=utf8, logprob=logprob, rank=rank)

    for token_id, score in zip(token_ids, scores, strict=True):
        if score is None:  # A prompt's first token, which nothing predicts.
            add(entries, token_id, None, 0)
            continue
        top = add(entries, token_id, score.logprob, score.rank).top
        for rank, alternative in enumerate(zip(score.top_token_ids, score.top_logprobs, strict=True), 1):
            add(top, *alternative, rank if are_ranked else 0)
