"""Logprobs in their three shapes: completions', chat's, and vLLM's for prompts."""

from collections import Counter
from collections.abc import Callable, Iterable

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.frontend.openai import reply_types

# JSON has no infinity. This is what OpenAI gives for a token that cannot occur.
LOWEST_LOGPROB = -9999.0


def completion_logprobs(
    tokens: Iterable[pb.TokenLogprob], *, num_top: int | None, text_offset: int, as_ids: bool
) -> reply_types.CompletionLogprobs:
    """A `num_top` of None keeps every alternative."""
    logprobs = reply_types.CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
    for token in tokens:
        name = _name(token, as_ids)
        predicted = token.HasField("logprob")
        logprobs["tokens"].append(name)
        logprobs["token_logprobs"].append(_finite(token) if predicted else None)
        logprobs["top_logprobs"].append(
            _by_name([*token.top[:num_top], token], as_ids) if predicted else None
        )
        logprobs["text_offset"].append(text_offset)
        text_offset += len(name)
    return logprobs


def text_length(token_ids: Iterable[int], token_text: Callable[[int], str], *, as_ids: bool) -> int:
    """Return what `completion_logprobs` adds to the text offset for these tokens."""
    name = _id_name if as_ids else token_text
    return sum(len(name(token_id)) * count for token_id, count in Counter(token_ids).items())


def chat_logprobs(
    tokens: Iterable[pb.TokenLogprob], *, as_ids: bool, has_listed_ids: bool
) -> reply_types.ChatLogprobs:
    def entry(token: pb.TokenLogprob) -> reply_types.TopLogprob:
        return {"token": _name(token, as_ids), "logprob": _finite(token), "bytes": list(token.utf8)}

    def top(token: pb.TokenLogprob) -> Iterable[pb.TokenLogprob]:
        if has_listed_ids:  # As in vLLM, the token itself leads them.
            return [token, *(each for each in token.top if each.token_id != token.token_id)]
        return token.top

    return {"content": [{**entry(token), "top_logprobs": list(map(entry, top(token)))} for token in tokens]}


def prompt_logprobs(tokens: Iterable[pb.TokenLogprob]) -> reply_types.PromptLogprobs:
    def by_id(token: pb.TokenLogprob) -> dict[str, reply_types.RankedLogprob]:
        return {
            str(each.token_id): {"logprob": _finite(each), "rank": each.rank, "decoded_token": each.text}
            for each in (token, *token.top)
        }

    return [by_id(token) if token.HasField("logprob") else None for token in tokens]


def _by_name(tokens: list[pb.TokenLogprob], as_ids: bool) -> dict[str, float]:
    """Key logprobs by token text. Partial characters all read as U+FFFD, so the likeliest one is kept."""
    logprobs: dict[str, float] = {}
    for token in sorted(tokens, key=_finite, reverse=True):
        logprobs.setdefault(_name(token, as_ids), _finite(token))
    return logprobs


def _name(token: pb.TokenLogprob, as_ids: bool) -> str:
    return _id_name(token.token_id) if as_ids else token.text


def _id_name(token_id: int) -> str:
    return f"token_id:{token_id}"


def _finite(token: pb.TokenLogprob) -> float:
    return max(LOWEST_LOGPROB, token.logprob)  # In this order, NaN gives the bound too.
