"""Estimates the memory that each part of a request takes, to be charged to the memory budget.

The constants are rounded up from what CPython 3.12 and protobuf's upb allocate.
"""

import sys
from collections.abc import Iterable, Sequence

from google.protobuf.message import Message

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.input_processing.media.blocks import MediaInventory
from tercet_scheduler.input_processing.prompts import Prompt
from tercet_scheduler.input_processing.sampling_params import RequestOptions
from tercet_scheduler.structured_output.spec import GrammarSpec
from tercet_scheduler.structured_output.token_rules import TokenRules

_REQUEST_BYTES = 32 * 1024  # Its tasks, its connection and its record.
_HEADER_BYTES = 256  # The objects around one header's text.
_SEQUENCE_BYTES = 6 * 1024  # The objects that follow one choice through the engine and into the reply.
_POOLING_INPUT_BYTES = 3 * 1024  # The same for an input that is pooled, which has no text to follow.
_TOKEN_ID_BYTES = 4
_BAD_WORD_TOKEN_BYTES = 128

_MESSAGE_BYTES = 160  # An empty protobuf message takes two bytes on the wire, and up to this many parsed.
_NUMBER_BYTES = 8  # A repeated field's array doubles as it grows.
_STRING_BYTES = 32
_MAX_MESSAGES_VISITED = 2**16

# A reply is charged for its peak, when its deltas, its protobuf message and its JSON all exist.
_TEXT_COPIES = 4
_OUTPUT_TOKEN_BYTES = 32
_RENDERED_TOKEN_BYTES = 72  # An integer in a list, whether it is an image's, and their JSON.
_LOGPROB_BYTES = 384
_ALTERNATIVE_BYTES = 256
_POOLING_ITEM_BYTES = 512
_POOLING_NUMBER_BYTES = 32  # A float, and two copies of its digits.

# The size of llguidance's compiled JSON schemas, and the peak of Hugging Face's tokenizers.
_GRAMMAR_BYTES = 160 * 1024
_GRAMMAR_BYTES_PER_CHAR = 160
_TOKENIZER_BYTES_PER_CHAR = 200
_SHORT_TEXT_CHARS = 256 * 1024  # The number of threads bounds the memory for texts up to this length.
_MEDIA_COPIES = 3  # Out of the request, decoded from any base64, and in its span.


def of_open_request(headers: Iterable[tuple[str | bytes, str | bytes]]) -> int:
    """Estimate a request's overhead. The server and the application each keep a copy of the headers."""
    return _REQUEST_BYTES + sum(_HEADER_BYTES + 2 * (len(name) + len(value)) for name, value in headers)


def of_message(message: Message) -> int:
    """Estimate a parsed message's size, which can be many times that of its encoding."""
    encoded_bytes = total = message.ByteSize()
    unvisited, num_messages = [message], 1
    while unvisited:
        for field, value in unvisited.pop().ListFields():
            if isinstance(value, Message):
                unvisited.append(value)
                num_messages += 1
            elif not field.is_repeated:
                continue
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                num_messages += len(value)
                if num_messages > _MAX_MESSAGES_VISITED:  # Counting on would be slow, so assume the worst.
                    return encoded_bytes // 2 * _MESSAGE_BYTES
                unvisited.extend(value)
            else:
                is_number = field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE)
                total += len(value) * (_NUMBER_BYTES if is_number else _STRING_BYTES)
    return total + num_messages * _MESSAGE_BYTES


def of_sequences(prompts: Sequence[Prompt], options: RequestOptions, num_resumed_tokens: int) -> int:
    """Estimate what a request's choices hold before any output, including echo and prompt logprobs."""
    sampling = options.sampling
    token_bytes = _TOKEN_ID_BYTES
    if sampling.HasField("prompt_logprobs"):
        token_bytes += _logprob_bytes(sampling.prompt_logprobs)
    choice_bytes = _SEQUENCE_BYTES + 4 * sampling.ByteSize() + 64 * len(options.stop)
    total = 4 * sum(map(len, options.stop)) + 2 * _TOKEN_ID_BYTES * num_resumed_tokens
    for prompt in prompts:
        echo_bytes = _TEXT_COPIES * len(prompt.echo.encode())
        total += options.n * (choice_bytes + token_bytes * len(prompt.token_ids) + echo_bytes)
        # The choices share the spans, and each has a copy while it is on its way to a worker.
        total += (1 + options.n) * prompt.num_media_bytes
    return total + max((_of_rules(prompt.rules) for prompt in prompts if prompt.rules), default=0)


def of_second_copy(prompts: Sequence[Prompt]) -> int:
    """A front in a process of its own keeps the token ids that the engine has too."""
    return _TOKEN_ID_BYTES * sum(len(each.token_ids) for each in prompts)


def _of_rules(rules: TokenRules) -> int:
    """A request's prompts share all but their thinking budgets, which are small."""
    num_tokens = sum(len(before) + len(lasts) for before, lasts in rules.bad_endings.items())
    return sys.getsizeof(rules.allowed) + _BAD_WORD_TOKEN_BYTES * num_tokens


def of_grammar(spec: GrammarSpec) -> int:
    return _GRAMMAR_BYTES + _GRAMMAR_BYTES_PER_CHAR * spec.num_chars


def of_tokenizing(prompts: Iterable[pb.Prompt], media: MediaInventory) -> int:
    """Estimate the tokenizer's peak. Prompts are tokenized in turn, so only the longest counts."""
    if media.num_bytes:
        return of_text(media.longest_text_bytes) + _MEDIA_COPIES * media.num_bytes
    return of_text(max((each.ByteSize() for each in prompts if not each.HasField("token_ids")), default=0))


def of_output_token(options: RequestOptions) -> int:
    sampling = options.sampling
    return _OUTPUT_TOKEN_BYTES + (_logprob_bytes(sampling.logprobs) if sampling.HasField("logprobs") else 0)


def of_whole_reply(message: Message) -> int:
    """Estimate the reply to a call that generates nothing, such as Tokenize."""
    return _TEXT_COPIES * message.ByteSize()


def of_rendering(prompts: Sequence[Prompt], options: RequestOptions) -> int:
    """Estimate the prompts and the reply of a /render route, which repeats the options for each prompt."""
    options_bytes = _SEQUENCE_BYTES + 8 * (options.sampling.ByteSize() + sum(map(len, options.stop)))
    return sum(
        options_bytes + _RENDERED_TOKEN_BYTES * len(each.token_ids) + each.num_media_bytes for each in prompts
    )


def of_pooling_inputs(num_inputs: int, num_tokens: int) -> int:
    return _POOLING_INPUT_BYTES * num_inputs + _TOKEN_ID_BYTES * num_tokens


def of_pooling_reply(num_inputs: int, width: int) -> int:
    return num_inputs * (_POOLING_ITEM_BYTES + _POOLING_NUMBER_BYTES * width)


def of_text(num_chars: int) -> int:
    """Estimate the tokenizer's peak for one text, or for one batch of them."""
    return _TOKENIZER_BYTES_PER_CHAR * num_chars if num_chars > _SHORT_TEXT_CHARS else 0


def _logprob_bytes(num_alternatives: int) -> int:
    return _LOGPROB_BYTES + num_alternatives * _ALTERNATIVE_BYTES
