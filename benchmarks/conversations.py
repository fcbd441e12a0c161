"""Conversations of many turns, each of which sends all that has been said so far.

They are text, so that a router in front of the cells can match their prefixes too.
"""

import asyncio
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import openai
from tokenizers import Tokenizer

from benchmarks.errors import BenchmarkError
from benchmarks.server import Server


@dataclass(frozen=True)
class ConversationShape:
    """Each opens with a long document, as an agent's does. A turn adds a message and its reply."""

    num_conversations: int = 8
    num_turns: int = 6
    opening_tokens: int = 1664
    message_tokens: int = 48
    reply_tokens: int = 16
    return_token_ids: bool = True

    @property
    def conversation_tokens(self) -> int:
        return self.opening_tokens + self.num_turns * (self.message_tokens + self.reply_tokens)

    @property
    def total_tokens(self) -> int:
        return self.num_conversations * self.conversation_tokens


class Turn(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int
    cached_tokens: int
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]


class Conversation:
    """Two with the same shape, words and seed send the same requests for as long as they get the same."""

    def __init__(self, shape: ConversationShape, words: Sequence[str], seed: str) -> None:
        self.turns: list[Turn] = []
        self._shape = shape
        self._words = words
        self._random = random.Random(seed)
        self._text = self._say(shape.opening_tokens)

    async def take_turn(self, server: Server) -> Turn:
        self._text += self._say(self._shape.message_tokens)
        body = {
            "model": server.model,
            "prompt": self._text,
            "max_tokens": self._shape.reply_tokens,
            "seed": self._random.getrandbits(32),
            **{"temperature": 0.8, "ignore_eos": True, "logprobs": 0},
            **({"return_token_ids": True} if self._shape.return_token_ids else {}),
            **{"stream": True, "stream_options": {"include_usage": True}},
        }
        started = time.perf_counter()
        stream = await server.client.post(
            "/completions", body=body, cast_to=object, stream=True, stream_cls=openai.AsyncStream[Any]
        )
        timed = [(time.perf_counter() - started, chunk) async for chunk in stream]
        pieces = [choice for _, chunk in timed for choice in chunk["choices"]]
        if not (pieces and (usage := timed[-1][1].get("usage"))):
            raise BenchmarkError(f"{server.url} streamed no tokens, or no usage")
        self._text += "".join(piece["text"] for piece in pieces)
        turn = Turn(
            next(seconds for seconds, chunk in timed if chunk["choices"]),
            usage["prompt_tokens"],
            (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            tuple(token for piece in pieces for token in piece.get("token_ids") or ()),
            tuple(each for piece in pieces for each in (piece["logprobs"] or {}).get("token_logprobs", ())),
        )
        self.turns.append(turn)
        return turn

    def _say(self, num_tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=num_tokens))


def start_conversations(shape: ConversationShape, words: Sequence[str], seed: int) -> list[Conversation]:
    return [Conversation(shape, words, f"{seed}/{number}") for number in range(shape.num_conversations)]


async def play_round(server: Server, conversations: Sequence[Conversation], at_once: int = 1) -> list[Turn]:
    """Gives each conversation one turn, in order."""
    places = asyncio.Semaphore(at_once)

    async def take_turn(conversation: Conversation) -> Turn:
        async with places:
            return await conversation.take_turn(server)

    return await asyncio.gather(*map(take_turn, conversations))


def read_words(model_folder: Path) -> list[str]:
    """The words that are one token each, with the space before them."""
    tokenizer = Tokenizer.from_file(str(model_folder / "tokenizer.json"))
    texts = tokenizer.decode_batch([[each] for each in range(tokenizer.get_vocab_size())])
    words = sorted({f" {text.strip()}" for text in texts if re.fullmatch(r" ?[a-z]+", text)})
    encodings = tokenizer.encode_batch(words, add_special_tokens=False)
    if not (single := [word for word, each in zip(words, encodings, strict=True) if len(each.ids) == 1]):
        raise BenchmarkError(f"no word is one token of the tokenizer in {model_folder}")
    return single
