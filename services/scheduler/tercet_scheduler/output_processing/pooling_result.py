"""What a pooling request has computed, from which each API writes its reply."""

from dataclasses import dataclass

import numpy as np

from tercet.v1 import inference_pb2 as pb
from tercet_scheduler.input_processing.pooling.requests import PoolingTask

_MIN_NORM = 1e-12  # As in torch's `normalize`, so that a vector of zeros has the cosine 0.


@dataclass(frozen=True, kw_only=True)
class PoolingResult:
    task: PoolingTask
    values: np.ndarray  # [inputs, width], in float32.
    summary: pb.PoolingSummary

    def labels(self) -> list[str]:
        """Return the label of each input's highest score."""
        return [self.task.config.labels[index] for index in self.values.argmax(axis=1)]

    def scores(self) -> np.ndarray:
        """Return each document's score: the model's own, or how near its vector is to its query's."""
        if not (num_queries := self.task.num_queries):
            return self.values[:, 0]
        vectors = self.values.astype(np.float64)
        similarity = self.task.config.similarity
        if similarity == "cosine":
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
        queries, documents = vectors[:num_queries], vectors[num_queries:]
        # Each row is summed alone. A matrix product's order of sums would depend on the other rows.
        if similarity in ("euclidean", "manhattan"):
            order = 2 if similarity == "euclidean" else 1
            return -np.linalg.norm(queries - documents, order, axis=1).astype(np.float32)
        return (queries * documents).sum(axis=1).astype(np.float32)

    def ranking(self, top_n: int) -> list[tuple[int, float]]:
        """Return the index and score of the best documents, or of all for 0. Ties keep their order."""
        scores = self.scores()
        order = np.argsort(-scores, kind="stable")[: top_n or None]
        return list(zip(order.tolist(), scores[order].tolist(), strict=True))
