"""The work of `LLM.embed`, `LLM.classify` and `LLM.score`, in requests of several inputs."""

from collections.abc import Callable, Iterator, Sequence, Sized
from functools import partial
from typing import Any

from tercet import outputs
from tercet._clients import Client
from tercet._jobs import Job

# Both are far below a cell's limits on one request, and keep the progress bar moving.
_MAX_INPUTS = 64
_MAX_CHARS = 1 << 18

type Options = dict[str, Any]
type Pool[R] = Callable[[Sequence[Any], Options, Client], list[R]]


def make_jobs[R](pool: Pool[R], inputs: Sequence[Any], options: Sequence[Options]) -> list[Job[R]]:
    """`options` has an item for each input."""
    return [
        Job(run, partial(pool, inputs[run.start : run.stop], options[run.start]))
        for run in _runs(inputs, options)
    ]


def _runs(inputs: Sequence[Any], options: Sequence[Options]) -> Iterator[range]:
    """Yields the consecutive inputs that can share a request."""
    start = num_chars = 0
    for index, item in enumerate(inputs):
        parts = item if isinstance(item, Pair) else [item]
        size = sum(len(part) for part in parts if isinstance(part, Sized))
        is_full = index - start == _MAX_INPUTS or num_chars + size > _MAX_CHARS
        if index > start and (is_full or options[index] != options[start]):
            yield range(start, index)
            start, num_chars = index, 0
        num_chars += size
    if inputs:
        yield range(start, len(inputs))


class Pair(tuple[str, str]):
    """A query and a document."""


def embed(inputs: Sequence[Any], options: Options, client: Client) -> list[outputs.EmbeddingRequestOutput]:
    reply = client.embed(inputs, **options)
    results = [outputs.EmbeddingOutput(list(each.values)) for each in reply.embeddings]
    return _labelled(outputs.EmbeddingRequestOutput, reply.summary.request_id, results)


def classify(
    inputs: Sequence[Any], options: Options, client: Client
) -> list[outputs.ClassificationRequestOutput]:
    reply = client.classify(inputs, **options)
    results = [outputs.ClassificationOutput(list(each.probs)) for each in reply.classifications]
    return _labelled(outputs.ClassificationRequestOutput, reply.summary.request_id, results)


def score(pairs: Sequence[Pair], options: Options, client: Client) -> list[outputs.ScoringRequestOutput]:
    queries, documents = zip(*pairs, strict=True)
    is_one_query = all(query == queries[0] for query in queries)  # An embedding model then reads it once.
    reply = client.score(queries[:1] if is_one_query else queries, documents, **options)
    results = [outputs.ScoringOutput(each) for each in reply.scores]
    return _labelled(outputs.ScoringRequestOutput, reply.summary.request_id, results)


def _labelled[O, R](kind: Callable[[str, O], R], request_id: str, results: list[O]) -> list[R]:
    return [kind(f"{request_id}-{index}", result) for index, result in enumerate(results)]
