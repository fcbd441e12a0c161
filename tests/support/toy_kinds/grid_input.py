"""A toy kind of input: a grid that no chunk may split, with a rotary position for each of its two axes.

Its one byte of data is its width.
"""

import numpy as np

from tercet_scheduler.core import inputs as scheduler_inputs
from tercet_worker import inputs as worker_inputs

KIND = "grid"


class SchedulerHalf(scheduler_inputs.InputKind):
    can_split = False


class WorkerHalf(worker_inputs.InputKind):
    def rotary_positions(self, span):
        return np.stack(np.divmod(np.arange(span.length, dtype=np.int32), span.data[0]))
