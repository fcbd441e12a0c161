"""Runs the core against fake devices, through the real encoding, one event at a time.

Each worker has a queue in either direction, so a message can be as late as a test likes.
"""

from collections import deque

from tercet.v1 import worker_pb2
from tercet_scheduler.core.cell import Cell
from tercet_scheduler.core.lookahead.bursts import Bursts
from tercet_scheduler.core.sequence import Sequence
from tercet_scheduler.core.step import StepPlan
from tercet_scheduler.engine import step_messages
from tests.support.fake_device import count_up
from tests.support.fake_tiers import FakeTiers
from tests.support.fake_transfers import FakeTransfers
from tests.support.fake_worker import FakeReplica, worker_info

PREFILL, DECODE, BOTH = (
    worker_pb2.WorkerRole.Value(f"WORKER_ROLE_{name}") for name in ("PREFILL", "DECODE", "BOTH")
)


class SimulatedWorker:
    def __init__(self, name, device, network, tiers):
        self.device = device
        self.transfers = FakeTransfers(name, device, network, tiers)
        self.inbox, self.outbox = deque(), deque()
        self.in_flight = deque()  # Plans whose results the core has not seen.
        self.last_answered = {}  # For each plan in the inbox, the last step that the core had seen.

    def work(self):
        """Takes one message, with any fills before it. A pull or a save stays open until it is ended."""
        while self.device.slots.take(request := self.inbox.popleft()):
            pass
        if request.HasField("plan"):
            drafts = self.device.begin(request.plan, self.last_answered.pop(request.plan.step_id))
            result = self.device.finish(request.plan, drafts)
            self.device.check_all_contexts()
            self.outbox.append(worker_pb2.StepResponse(result=result))
        else:
            self.outbox.extend(self.transfers.take(request))

    def end_pull(self, transfer_id, error=""):
        self.outbox.extend(self.transfers.end_pull(transfer_id, error))

    def end_save(self, transfer_id, error=""):
        self.outbox.extend(self.transfers.end_save(transfer_id, error))


class Harness:
    def __init__(
        self,
        script=count_up,
        drafter=None,
        prefix_caching=True,
        min_handover_tokens=1,
        workers=None,
        observer=None,
        **info,
    ):
        """`workers` has each one's role, by its name."""
        self.cell = Cell(
            prefix_caching=prefix_caching, min_handover_tokens=min_handover_tokens, observer=observer
        )
        self.token_seconds = 0  # What a step is said to take for each token. With 0, steps are not timed.
        self.script, self.drafter = script, drafter
        self.workers = {}
        self.network = {}
        self.sequences = []
        self.finished = set()
        self._info = {"block_size": 4, "num_blocks": 64} | info
        for name, role in ({"a": BOTH} if workers is None else workers).items():
            self.join(name, role)

    @property
    def worker(self):
        return self.cell.workers["a"]

    def join(self, name, role=BOTH, kept=None, **changes):
        """`kept` is the FakeTiers of an earlier worker."""
        tiers = kept or FakeTiers()
        info = tiers.connect(worker_info(role=role, **self._info | changes))
        self.cell.add_worker(name, step_messages.decode_capacity(info, has_drafters=bool(self.drafter)))
        self.workers[name] = SimulatedWorker(
            name, FakeReplica(info, self.script, self.drafter), self.network, tiers
        )
        if info.tiers:
            self.workers[name].outbox.extend(
                self.workers[name].transfers.take(worker_pb2.StepRequest(open_tiers={}))
            )

    def kill(self, name):
        self.workers.pop(name).transfers.close()
        return self.cell.remove_worker(name)

    def add(self, prompt, max_tokens, **options):
        sequence = Sequence(len(self.sequences) + 1, prompt, max_tokens=max_tokens, **options)
        self.sequences.append(sequence)
        self.cell.add(sequence)
        return sequence

    def send(self, name):
        """Gives the core's next command for a worker, now on its way, or None."""
        self.enqueue(name, command := self.cell.next_command(name))
        return command

    def enqueue(self, name, command):
        worker = self.workers[name]
        if isinstance(command, StepPlan):
            worker.inbox.extend(step_messages.encode_fills(command.lora_fills))
            worker.inbox.append(step_messages.encode_plan(command, lambda _: {}, awaits_masks=False))
            worker.in_flight.append(command)
            worker.last_answered[command.step_id] = worker.in_flight[0].step_id - 1
        elif command is not None:
            worker.inbox.append(step_messages.encode_transfer(command, 1))

    def receive(self, name):
        """Gives the core a worker's next message. For a result, gives the sequences that it advanced."""
        worker = self.workers[name]
        response = worker.outbox.popleft()
        if response.HasField("offered"):
            offered = response.offered
            self.cell.offered(name, offered.transfer_id, offered.address, offered.fetch_seconds)
        elif response.HasField("pulled"):
            pulled = response.pulled
            self.cell.pulled(name, pulled.transfer_id, pulled.fetch_seconds, succeeded=not pulled.error)
        elif response.HasField("saved"):
            self.cell.saved(name, response.saved.transfer_id, succeeded=not response.saved.error)
        elif response.HasField("tier_report"):
            changes = step_messages.decode_tier_changes(
                response.tier_report, self.cell.workers[name].capacity
            )
            self.cell.update_tiers(name, changes, is_listing=False)
        else:
            seconds = self.token_seconds * sum(row.num_tokens for row in worker.in_flight.popleft().rows)
            result = step_messages.decode_result(response.result, worker.device.info.vocab_size)
            advanced = self.cell.apply(name, result, seconds)
            self.finished.update(sequence.id for sequence in advanced if sequence.finished)
            return advanced
        return None

    def plan(self, name="a"):
        """Gives the next step's rows as (sequence id, first position, tokens), or None."""
        plan = self.send(name)
        return plan and [(row.allocation.sequence.id, row.start, row.num_tokens) for row in plan.rows]

    def answer(self, name="a"):
        self.workers[name].work()
        return self.receive(name)

    def exchange(self, name):
        """Sends a worker all that there is, and takes all of its answers but those of pulls and saves."""
        worker = self.workers[name]
        commands = list(iter(lambda: self.send(name), None))
        while worker.inbox:
            worker.work()
        while worker.outbox:
            self.receive(name)
        return commands

    def settle(self, max_rounds=20_000):
        """Runs to the end, asking the core about a worker only when it says to, as the engine does."""
        for _ in range(max_rounds):
            dirty = [name for name in sorted(self.cell.take_dirty()) if name in self.workers]
            for name in dirty:
                while self.send(name):
                    pass
            is_busy = bool(dirty)
            for name, worker in self.workers.items():
                if worker.inbox:
                    worker.work()
                for transfer_id in list(worker.transfers.pulls):
                    worker.end_pull(transfer_id)
                for transfer_id in list(worker.transfers.saves):
                    worker.end_save(transfer_id)
                is_busy |= bool(worker.inbox or worker.outbox)
                if worker.outbox:
                    self.receive(name)
            if not is_busy:
                break
        assert not self.cell.unassigned
        assert not self.network, "an offer was never ended"
        for replica in self.cell.workers.values():
            assert (replica.num_running, replica.num_waiting, replica.num_blocks_used) == (0, 0, 0)
            assert not any(each.num_backlog_tokens for each in replica.dp_ranks)


def burst_tokens(command):
    """A plan's `burst_tokens`, or 0 for any other command."""
    is_burst = isinstance(getattr(command, "lookahead", None), Bursts)
    return 1 + command.rows[0].num_lookahead_tokens if is_burst else 0


def output(sequence):
    return sequence.token_ids[sequence.num_prompt_tokens :].tolist()
