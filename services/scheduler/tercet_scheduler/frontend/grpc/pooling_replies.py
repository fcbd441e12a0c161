"""Writes the replies of Embed, Classify, Score and Rerank."""

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.input_processing.pooling.requests import PoolingRequest
from tercet_scheduler.output_processing.pooling_result import PoolingResult


def serialized_reply(request: PoolingRequest, result: PoolingResult) -> bytes:
    summary = result.summary
    if isinstance(request, pb.EmbedRequest):
        return pb.EmbedResponse(summary=summary).SerializeToString() + _embeddings(result)
    if isinstance(request, pb.ClassifyRequest):
        rows = zip(result.labels(), result.values.tolist(), strict=True)
        classes = [pb.Classification(label=label, probs=probs) for label, probs in rows]
        return pb.ClassifyResponse(summary=summary, classifications=classes).SerializeToString()
    if isinstance(request, pb.ScoreRequest):
        return pb.ScoreResponse(summary=summary, scores=result.scores().tolist()).SerializeToString()
    ranking = result.ranking(request.top_n)
    results = [pb.RankedDocument(index=index, relevance_score=score) for index, score in ranking]
    return pb.RerankResponse(summary=summary, results=results).SerializeToString()


def _embeddings(result: PoolingResult) -> bytes:
    """On the wire, a vector is a header and then the worker's own bytes, so no float is converted."""
    first = result.values[0]
    header = pb.EmbedResponse(embeddings=[pb.Embedding(values=first)]).SerializeToString()[: -first.nbytes]
    return header.join([b"", *(row.data for row in result.values)])
