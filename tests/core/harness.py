"""Runs the core against fake devices, through the real encoding, one event at a time."""

from collections import deque

from tercet.v1 import worker_pb2
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.engine import wire
from tests.support.fake_device import FakeDevice, count_up
from tests.support.fake_worker import worker_info


class Harness:
    def __init__(self, script=count_up, drafter=None, prefix_caching=True, **info):
        self.cell = Cell(prefix_caching=prefix_caching)
        self.info = worker_info(**{"block_size": 4, "num_blocks": 64} | info)
        self.script, self.drafter = script, drafter
        self.devices = {}
        self.in_flight = {}  # For each worker: (plan, its message).
        self.sequences = []
        self.finished = set()
        self.join("a")

    @property
    def replica(self):
        return self.cell.replicas["a"]

    def join(self, worker):
        self.cell.add_worker(worker, wire.decode_capacity(self.info, has_drafters=bool(self.drafter)))
        self.devices[worker] = FakeDevice(self.info, self.script, self.drafter)
        self.in_flight[worker] = deque()

    def kill(self, worker):
        del self.devices[worker], self.in_flight[worker]
        return self.cell.remove_worker(worker)

    def add(self, prompt, max_tokens, **options):
        sequence = Sequence(len(self.sequences) + 1, prompt, max_tokens=max_tokens, **options)
        self.sequences.append(sequence)
        assert self.cell.add(sequence) is not None
        return sequence

    def plan(self, worker="a"):
        """Gives the rows as (sequence id, first position, tokens), or None."""
        plan = self.cell.replicas[worker].plan()
        if plan is None:
            return None
        message = wire.encode_plan(plan, lambda _: worker_pb2.SamplingParams(), awaits_masks=False).plan
        self.in_flight[worker].append((plan, message))
        return [(row.placement.sequence.id, row.start, row.num_tokens) for row in plan.rows]

    def answer(self, worker="a"):
        _, message = self.in_flight[worker].popleft()
        result = self.devices[worker].finish(message, self.devices[worker].begin(message))
        self.devices[worker].check_all_contexts()
        advances = self.cell.apply(worker, result.step_id, wire.decode_rows(result, self.info.vocab_size))
        self.finished.update(advance.sequence.id for advance in advances if advance.finished)
        return advances

    def settle(self, max_steps=20_000):
        for worker, in_flight in self.in_flight.items():
            for _ in range(max_steps):
                while self.plan(worker):
                    pass
                if not in_flight:
                    break
                self.answer(worker)
            replica = self.cell.replicas[worker]
            assert (replica.num_running, replica.num_waiting, replica.num_blocks_used) == (0, 0, 0)


def output(sequence):
    return sequence.token_ids[sequence.num_prompt_tokens :].tolist()
