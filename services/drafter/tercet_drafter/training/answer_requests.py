"""Tokenizes the prompts, and groups them into shards whose answers are saved one shard at a time."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from tercet_common.errors import StartupError
from tercet_common.model_files import read_json
from tercet_common.text.chat_template import RenderError, checkpoint_template
from tercet_common.text.loading import load_tokenizer
from tercet_drafter.training.answers import AnswerRequest
from tercet_drafter.training.prompts import Prompt, Prompts

logger = logging.getLogger(__name__)

HELD_OUT_SHARD = "held-out"

_MAX_PROMPT_TOKENS = 1024
_ANSWERS_PER_SHARD = 64
# Greedy answers are what the head most needs to predict, but they are repetitive.
_TEMPERATURES = (0.0, 0.8)


class PromptEncoder:
    """Applies the chat template, or for a model that has none, encodes a lone prompt as it is."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = load_tokenizer(folder)
        self._template = checkpoint_template(self._tokenizer, "The model's chat template", folder=folder)
        listed = read_json(folder / "generation_config.json").get("eos_token_id")
        ends = [*(listed if isinstance(listed, list) else [listed]), self._tokenizer.eos_token_id]
        self.eos_token_ids = frozenset(token_id for token_id in ends if token_id is not None)

    def encode(self, prompt: Prompt) -> tuple[int, ...]:
        if self._template is None:
            if len(prompt.messages) > 1:
                raise StartupError(f"{prompt.origin}: the model has no chat template for a conversation")
            return tuple(self._tokenizer.encode(prompt.messages[0][1], verbose=False))
        messages = [{"role": role, "content": [content]} for role, content in prompt.messages]
        try:
            text = self._template.render(
                messages, [], {}, add_generation_prompt=True, continue_final_message=False
            )
        except RenderError as error:
            raise StartupError(f"{prompt.origin}: the model's chat template refuses it: {error}") from error
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def plan_shards(
    prompts: Prompts, encoder: PromptEncoder, *, context: int, max_answer_tokens: int, seed: int
) -> dict[str, Sequence[AnswerRequest]]:
    """Returns the requests of each shard, by its name. Held-out prompts are answered greedily."""
    limit = min(_MAX_PROMPT_TOKENS, context - max_answer_tokens)
    if limit < 1:
        raise StartupError(
            f"--max-answer-tokens {max_answer_tokens} leaves no room for a prompt in a context of {context}."
        )
    held_out = [
        AnswerRequest(token_ids, max_answer_tokens, 0.0, (seed,))
        for token_ids in _encode_within(limit, prompts.held_out, encoder)
    ]
    training = [
        AnswerRequest(
            token_ids, max_answer_tokens, _TEMPERATURES[number % len(_TEMPERATURES)], (seed, number)
        )
        for number, token_ids in enumerate(_encode_within(limit, prompts.training, encoder))
    ]
    shards = enumerate(itertools.batched(training, _ANSWERS_PER_SHARD))
    return {HELD_OUT_SHARD: held_out} | {f"answers-{number:05}": shard for number, shard in shards}


def _encode_within(limit: int, prompts: Sequence[Prompt], encoder: PromptEncoder) -> list[tuple[int, ...]]:
    kept = []
    for prompt in prompts:
        token_ids = encoder.encode(prompt)
        if len(token_ids) <= limit:
            kept.append(token_ids)
        else:
            logger.warning(
                "%s: left out, as it has %d tokens and the limit is %d", prompt.origin, len(token_ids), limit
            )
    if not kept:
        raise StartupError(f"Too few prompts are within the limit of {limit} tokens.")
    return kept
