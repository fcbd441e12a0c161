"""A toy kind of head: it ends at the prompt's end, with a value instead of a token.

The value is the start of the last hidden state, in float32. The request's one byte says how many numbers.
"""

from typing import NamedTuple

import jax
import numpy as np

from tercet_runtime.execution.programs import ProgramKey
from tercet_scheduler.core import heads
from tercet_worker.errors import ProtocolError
from tercet_worker.heads import Head
from tercet_worker.sequences import Sequence, Step
from tercet_worker.step_output import StepOutput, new_response

KIND = "last_state"


class SchedulerHalf(heads.Head):
    def max_computed_tokens(self, sequence):
        return sequence.num_prompt_tokens

    def max_prefix_hit(self, sequence):
        return sequence.num_prompt_tokens - 1

    def is_valid(self, plan, result):
        due = {index for index, row in enumerate(plan.rows) if row.has_output}
        return set(result.values) == due and not any(result.token_ids)

    def apply(self, sequence, token_ids, value):
        sequence.value, sequence.finished = value, value is not None
        return 0


class WorkerHalf(Head):
    @staticmethod
    def lower(forward, tokens, hidden):
        rows = forward.shapes.capacity.row_bucket(tokens)
        yield forward.lower_on_weights(
            ProgramKey(KIND, tokens), lambda _, states, at: states[at], hidden, rows
        )

    def new_sequence(self, new, seq_slot):
        if len(new.head_params) != 1:
            raise ProtocolError("head_params must be one byte")
        sequence = Sequence(new, seq_slot)
        (sequence.width,) = new.head_params
        return sequence

    async def start(self, step, batch):
        last = np.zeros(self.capacity.row_bucket(batch.token_bucket), np.int32)
        last[: len(step.rows)] = [batch.first_token(row) + row.num_tokens - 1 for row in step.rows]
        key = ProgramKey(KIND, batch.token_bucket)
        return _Pending(step, self.device.run_on_weights(key, self.forward(batch), last))


class _Pending(NamedTuple):
    step: Step
    states: jax.Array

    def finish(self, masks):
        assert masks is None

    def collect(self):
        kept = [[] for _ in self.step.rows]
        response = new_response(self.step, kept)
        for index, (row, state) in enumerate(zip(self.step.rows, np.asarray(self.states), strict=False)):
            if row.has_output:
                response.result.values[index] = state[: row.sequence.width].tobytes()
        return StepOutput(self.step, kept, response)
