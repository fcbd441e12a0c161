"""Turns the device's rows into a step's result. NumPy sums each row alone, so no batch changes its bits."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from tercet.v1 import worker_pb2
from tercet_common.pooling.config import PoolingConfig
from tercet_common.pooling.params import VALUE_DTYPE
from tercet_worker.heads.pool.sequence import pooled
from tercet_worker.sequences import Step
from tercet_worker.step_output import StepOutput, new_response

_LEAST_NORM = 1e-12  # As in torch's `normalize`.


class PendingValues(NamedTuple):
    step: Step
    config: PoolingConfig
    outputs: jax.Array
    places: list[int]  # Where each of the step's rows is among the outputs.
    checks_chunks: bool  # Whether a row that gives no value fails too, if it has a NaN.

    def finish(self, masks: worker_pb2.Masks | None) -> None:
        """All of the step is already queued."""

    def collect(self) -> StepOutput:
        rows = self.step.rows
        kept: list[list[int]] = [[]] * len(rows)
        response = new_response(self.step, kept)
        outputs = np.asarray(self.outputs)[self.places]
        are_finite = np.isfinite(outputs).all(axis=1).tolist()
        by_choice: dict[tuple[int, bool | None], list[int]] = {}
        for index, row in enumerate(rows):
            if not are_finite[index] and (row.has_output or self.checks_chunks):
                response.result.failed_rows.add(row=index)
            elif row.has_output:
                by_choice.setdefault(pooled(row.sequence).pooling[:2], []).append(index)
        values = response.result.values
        for (dimensions, use_activation), indices in by_choice.items():
            chosen = outputs[indices, : dimensions or None]
            results = activate(chosen, self.config.activation) if use_activation else chosen
            for index, result in zip(
                indices, results[:, : self.config.size].astype(VALUE_DTYPE), strict=True
            ):
                values[index] = result.tobytes()
        return StepOutput(self.step, kept, response)


def activate(rows: NDArray[Any], activation: str) -> NDArray[Any]:
    x = np.ascontiguousarray(rows, np.float64)
    match activation:
        case "normalize":
            return x / np.maximum(np.sqrt(np.square(x).sum(axis=1, keepdims=True)), _LEAST_NORM)
        case "softmax":
            weights = np.exp(x - x.max(axis=1, keepdims=True))
            return weights / weights.sum(axis=1, keepdims=True)
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        case "tanh":
            return np.tanh(x)
    return x
