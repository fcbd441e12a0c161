"""Requests for a fake worker, whose token is the last one plus one."""

from tercet.v1 import inference_pb2 as pb


def request(first=100, length=1, max_tokens=50, **options):
    prompt = pb.Prompt(token_ids=pb.TokenIds(ids=range(first, first + length)))
    return pb.GenerateRequest(prompts=[prompt], max_tokens=max_tokens, **options)


def open_stream(cell, **options):
    """Gives a stream that has begun, and its first tokens."""
    stream = cell.stub.StreamGenerate(pb.StreamGenerateRequest(request=request(**options)), timeout=30)
    while not (token_ids := tokens([next(stream)])):
        pass
    return stream, token_ids


def tokens(messages):
    return [token_id for message in messages for choice in message.choices for token_id in choice.token_ids]
