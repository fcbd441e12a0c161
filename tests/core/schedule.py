"""One random life of a cell, and what must hold during it and at its end.

Every token depends on its whole context, which the fake devices read through their block tables.
"""

import dataclasses
import itertools
import math
import random
import zlib
from collections import Counter

from tercet_common.kv_cache.block_counts import window_blocks
from tercet_scheduler.core.kv_transfers import Offer
from tercet_scheduler.core.tiers.saves import Save
from tests.core.harness import Harness, burst_tokens, output
from tests.support.fake_adapters import numbered_adapter
from tests.support.fake_states import RECURRENT
from tests.support.fake_transfers import blocks_of
from tests.support.fake_worker import Chunks, draft_limits

VOCAB_SIZE = 5  # Small, so that prefixes collide and stop tokens come up.


def next_token(token_ids, adapter):
    return zlib.crc32(bytes(token_ids), adapter) % VOCAB_SIZE


def undisturbed_output(prompt, max_tokens, stop_token_ids, adapter):
    token_ids = list(prompt)
    for _ in range(max_tokens):
        token_ids.append(next_token(token_ids, adapter))
        if token_ids[-1] in stop_token_ids:
            break
    return token_ids[len(prompt) :]


def fallible_drafter(rng):
    accuracy = rng.choice([0.3, 0.7, 1])

    def draft(sequence, most):
        token_ids = list(sequence.token_ids)
        for _ in range(rng.randint(0, most)):
            right = next_token(token_ids, sequence.adapter)
            token_ids.append(right if rng.random() < accuracy else rng.randrange(VOCAB_SIZE))
        return token_ids[len(sequence.token_ids) :]

    return draft


def _random_groups(rng, block_size, num_blocks, chunk):
    """Windows or chunks, often beside full attention, with pools that hold little more than a stream."""
    widest = rng.choice([block_size + 2, block_size * num_blocks // 2 + 1])
    windows = sorted(rng.sample(range(1, widest + 1), rng.randint(1, 2)), reverse=True)
    groups = {None: num_blocks} if rng.random() < 0.7 else {}
    for window in windows:
        least = min(window_blocks(window, block_size, chunk), num_blocks)
        is_chunk = window % block_size == 0 and len(windows) == 1
        groups[Chunks(window) if is_chunk else window] = least + rng.choice([0, 1, 3, num_blocks])
    return groups


def _blocks(allocation, start=0, end=None):
    """Those that it holds, between two indices."""
    return [
        (allocation.dp_rank, group, block)
        for group, table in enumerate(allocation.tables)
        for block in table.blocks[max(0, start - table.first) : end and max(0, end - table.first)]
    ]


class Schedule:
    """Each public method but `run` is one kind of event, at a worker that may have nothing to do for it."""

    def __init__(
        self, seed, roles, *, speculating, pool_blocks, shapes=({},), num_adapters=0, recurrent=False
    ):
        """Each worker has one of `shapes`, which are arguments of `worker_info`. Half have windows.

        In a third, the layers that keep every token have a sparse index.

        If `recurrent`, they all have recurrent state too, and a few have nothing else.
        """
        self._rng = rng = random.Random(seed)
        self._roles = roles
        self._seen = Counter()
        self._num_adapters = num_adapters
        self._shapes = itertools.islice(itertools.cycle(shapes), seed % len(shapes), None)
        self._block_size, num_blocks = rng.choice([1, 2, 4]), rng.choice(pool_blocks)
        self._pool_tokens = self._block_size * num_blocks
        chunk, self._has_windows = rng.choice([1, 3, 8, 64]), rng.random() < 0.5
        self._core = Harness(
            script=lambda sequence: next_token(sequence.token_ids, sequence.adapter),
            drafter=fallible_drafter(rng) if speculating else None,
            prefix_caching=rng.random() < 0.85,
            min_handover_tokens=rng.choice([1, 1, 4]),
            workers={},
            draft_limits=draft_limits(per_step=6),
            block_size=self._block_size,
            num_blocks=num_blocks,
            staging_blocks=rng.choice([4, 16, 100]),
            staging_unit_blocks=rng.choice([1, 2]),
            max_num_seqs=rng.randint(1, 8),
            max_num_batched_tokens=chunk,
            groups=self._choose_groups(num_blocks, chunk, recurrent),
            save_interval=self._block_size * rng.randint(1, 3) if recurrent else 0,
            is_sparse=seed % 3 == 0,
            observer=self._observer(),
        )
        for number, role in enumerate(roles):
            self._join(f"first {number}", role)
        self._stems = [rng.choices(range(VOCAB_SIZE), k=self._pool_tokens) for _ in range(3)]
        # Long prompts are handed over past their window. Short ones grow, and preempt.
        self._longest_stem = self._pool_tokens // 2
        if self._has_windows and len(roles) > 1:
            self._longest_stem = min(self._pool_tokens * 3 // 4, self._pool_tokens - 2)
        self._expected, self._adapters = {}, {}  # By sequence id.
        self._cut_short = set()
        self._silent = set()  # Dead, and the core does not know yet.

    def run(self, weights, num_events):
        """Gives counts of what happened, by its name and whether the model has windows."""
        core, rng = self._core, self._rng
        for event in rng.choices(list(weights), weights.values(), k=num_events):
            if core.workers:
                getattr(self, event)(rng.choice(list(core.workers)))
            else:
                rng.choice([self.arrive, self.join])(None)
        for name in sorted(self._silent):
            self._remove(name)
        if core.cell.unassigned:
            core.join("last", rng.choice(self._roles), **next(self._shapes) if self._num_adapters else {})
        core.settle()
        self._check_end()

        assert core.finished == self._expected.keys() - self._cut_short
        for sequence in core.sequences:
            tokens = output(sequence)
            assert (
                tokens == self._expected[sequence.id][: None if sequence.id in core.finished else len(tokens)]
            )
        for slots in (worker.device.slots for worker in core.workers.values()):
            self._seen.update(uploads=slots.num_uploads, fills_from_host=slots.num_fills - slots.num_uploads)
        totals = dataclasses.asdict(core.cell.totals)
        rejected = totals["draft_tokens"] - totals["accepted_draft_tokens"]
        seen = self._seen + Counter(totals, arrivals=len(self._expected), rejected_draft_tokens=rejected)
        return {(event, self._has_windows): count for event, count in seen.items()}

    def arrive(self, _):
        rng = self._rng
        prompt = [
            *rng.choice(self._stems)[: rng.randint(0, self._longest_stem)],
            rng.randrange(VOCAB_SIZE),
        ]
        self._add(prompt)

    def _add(self, prompt, cache_salt=None, adapter=None, most_tokens=math.inf):
        rng = self._rng
        max_tokens = rng.randint(1, min(most_tokens, self._pool_tokens - len(prompt)))
        stop_token_ids = frozenset({0} if rng.random() < 0.3 else ())
        if adapter is None:
            adapter = self._num_adapters and rng.randint(0, self._num_adapters)
        expected = undisturbed_output(prompt, max_tokens, stop_token_ids, adapter)
        sequence = self._core.add(
            prompt,
            max_tokens,
            resumed=expected[: rng.randrange(len(expected))] if rng.random() < 0.1 else (),
            stop_token_ids=stop_token_ids,
            priority=rng.choice([0, 0, 0, -1, 1]),
            cache_salt=rng.choice(["", "", "salt"]) if cache_salt is None else cache_salt,
            scores_prompt=rng.random() < 0.1,
            adapter=numbered_adapter(adapter),
        )
        self._expected[sequence.id], self._adapters[sequence.id] = expected, adapter

    def cancel(self, _):
        if self._core.sequences and self._core.cell.cancel(
            sequence := self._rng.choice(self._core.sequences[-6:])
        ):
            self._cut_short.add(sequence.id)
            self._seen["cancellations"] += 1

    def send(self, name):
        if command := self._core.send(name):
            self._seen["bursts"] += bool(burst_tokens(command))
            if isinstance(command, Offer) and command.sequence_id:
                self._count_offer(name, command)
            self._check_blocks(name, command)

    def work(self, name):
        if name not in self._silent and self._core.workers[name].inbox:
            self._core.workers[name].work()

    def receive(self, name):
        if self._core.workers[name].outbox:
            self._core.receive(name)

    def hurry(self, name):
        self.send(name), self.work(name), self.receive(name)

    def end_pull(self, name):
        worker = self._core.workers[name]
        if name not in self._silent and worker.transfers.pulls:
            error = "it was late" if self._rng.random() < 0.15 else ""
            worker.end_pull(self._rng.choice(list(worker.transfers.pulls)), error)

    def expire_lease(self, _):
        cell = self._core.cell
        if self._core.network:
            before = cell.totals.failed_transfers
            cell.expire_lease(self._rng.choice(list(self._core.network)))
            self._seen["expired_leases"] += cell.totals.failed_transfers - before

    def toggle_offers(self, name):
        transfers = self._core.workers[name].transfers
        transfers.address = "" if transfers.address else name

    def join(self, _):
        """Often under the name of a worker that has gone, as a restart gives."""
        name = f"first {self._rng.randrange(4)}"
        if name not in self._core.workers:
            self._join(name, self._rng.choice(self._roles))

    def drain(self, name):
        self._core.cell.drain_worker(name)
        self._seen["drains"] += 1

    def die(self, name):
        """Its offers vanish at once. What it has sent may still arrive, until the core notices."""
        self._core.workers[name].transfers.close()
        self._silent.add(name)

    def notice(self, name):
        replica = self._core.cell.workers[name]
        if name in self._silent or (replica.is_draining and replica.is_empty):
            self._remove(name)

    def _observer(self):
        return None

    def _join(self, name, role):
        self._core.join(name, role, **next(self._shapes))

    def _check_end(self):
        """Checks more of the settled cell."""

    def _choose_groups(self, num_blocks, chunk, recurrent):
        rng, groups = self._rng, {None: num_blocks}
        if self._has_windows:
            groups = _random_groups(rng, self._block_size, num_blocks, chunk)
        elif recurrent and rng.random() < 0.3:
            groups = {}
        return groups | {RECURRENT: rng.choice([1, 2, 3, 6, 12, 40])} if recurrent else groups

    def _remove(self, name):
        self._seen["deaths"] += name in self._silent
        self._silent.discard(name)
        self._cut_short.update(sequence.id for sequence in self._core.kill(name))

    def _count_offer(self, name, offer):
        running = [each for dp_rank in self._core.cell.workers[name].dp_ranks for each in dp_rank.running()]
        is_early = offer.sequence_id in [each.sequence.id for each in running]
        assert offer.sequence_stays or not is_early, "a sequence runs on after it was said to have left"
        self._seen.update(early_offers=is_early, later_offers=offer.sequence_stays and not is_early)

    def _check_blocks(self, name, command):
        """Of the rows in flight, one allocation writes a block, and others name it only in later steps.

        A block that has left a window is no longer named. The device checks that it lasted long enough.
        """
        size, worker = self._block_size, self._core.workers[name]
        writes = {}  # Block: its writer, and the last step in flight that writes it.
        for plan in worker.in_flight:
            for row in plan.rows:
                end = row.start + row.num_tokens + row.num_lookahead_tokens
                for block in _blocks(row.allocation, row.start // size, -(-end // size)):
                    assert writes.get(block, (row.allocation,))[0] is row.allocation, (
                        "a block has two writers"
                    )
                    writes[block] = row.allocation, plan.step_id
        if isinstance(command, Save) or (isinstance(command, Offer) and not command.sequence_id):
            copied = {
                (command.dp_rank, group, each) for group, own in enumerate(command.blocks) for each in own
            }
            assert copied.isdisjoint(writes), "a block is copied before its step is answered"
        named = set()
        for plan in worker.in_flight:
            for row in plan.rows:
                named.update(blocks := _blocks(row.allocation))
                for block in blocks:
                    writer, step_id = writes.get(block, (row.allocation, None))
                    assert writer is row.allocation or step_id < plan.step_id, "a block was reused too early"
        pulls = [
            *worker.transfers.pulls.values(),
            *(each.pull for each in worker.inbox if each.HasField("pull")),
        ]
        pulled = [(pull.data_rank, *block) for pull in pulls for block in blocks_of(pull)]
        assert len(named.union(pulled)) == len(named) + len(pulled), "a pull shares a block"
        assert self._core.cell.workers[name].num_blocks_used >= len(named) + len(pulled)
