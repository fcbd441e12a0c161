"""Scheduling images: loads, the encoder cache and the budget, against a worker that checks every feature."""

import random
from collections import Counter

import pytest

from tercet.v1 import worker_pb2
from tercet_common.inputs.span_data import IMAGE, PROMPT_EMBEDS, EmbedsData, ImageData
from tercet_common.protocol import LOADED_IMAGES_PER_RANK
from tercet_scheduler.core import kinds
from tercet_scheduler.core.encoder.image_loads import DropImage, LoadImage
from tercet_scheduler.core.inputs import InputSpan
from tercet_scheduler.core.step import ProtocolError, StepPlan
from tercet_scheduler.engine import step_messages
from tercet_scheduler.engine.interface import EngineRequest, ServedModel
from tercet_scheduler.engine.prompt_inputs import read_inputs, warn_of_slow_views
from tercet_scheduler.errors import RequestError
from tests.core.harness import BOTH, DECODE, PREFILL, Harness, output

FEATURE, MARK, VIEW = 7, 8, 20  # A view takes two blocks of the encoder cache.


class ImageCell(Harness):
    """An image is a name whose length is its number of views. One that begins with "!" is damaged."""

    def __init__(self, cache_views=64, tokens_per_feature=1.0, per_pair=0, is_bidirectional=False, **info):
        tower = worker_pb2.TowerInfo(
            feature_token_id=FEATURE,
            view_features=VIEW,
            max_view_features=VIEW,
            is_bidirectional=is_bidirectional,
            tokens_per_feature=tokens_per_feature,
            tokens_per_feature_pair=per_pair,
            num_cache_blocks=2 * cache_views,
        )
        self.loaded, self.blocks = {}, {}  # By worker and image id; by worker, rank and block id.
        self.unanswered, self.failed, self.num_loads = [], {}, 0
        super().__init__(**{"num_blocks": 512, "max_num_batched_tokens": 64} | info, tower=tower)
        tower = step_messages.decode_tower(worker_pb2.WorkerInfo(tower=tower))
        self.model = ServedModel("Fake", 100, 8192, 8192, input_kinds=(IMAGE,), tower=tower)

    def ask(self, *parts, max_tokens=2, cache_salt="", **options):
        """Each part is an image's name, or a list of token ids."""
        token_ids, spans = [], []
        for part in parts:
            own = ([*[FEATURE] * VIEW, MARK] * len(part))[:-1] if isinstance(part, str) else part
            if isinstance(part, str):
                spans.append(
                    InputSpan(IMAGE, len(token_ids), len(own), ImageData(1, 1, "", part.encode()).encode())
                )
            token_ids += own
        fields = {"max_tokens": max_tokens, "cache_salt": cache_salt}
        request = EngineRequest(
            request_id=0, prompt_token_ids=token_ids, sampling=None, spans=spans, **fields
        )
        (inputs,) = read_inputs([request], self.model)
        return self.add(token_ids, **fields | inputs._asdict() | options)

    def enqueue(self, name, command):
        if isinstance(command, LoadImage):
            self.loaded[name, command.image_id] = ImageData.decode(command.data).file
            self.unanswered.append((name, command.image_id))
            self.num_loads += 1
            most = LOADED_IMAGES_PER_RANK * len(self.cell.workers[name].dp_ranks)
            assert sum(worker == name for worker, _ in self.loaded) <= most
        elif isinstance(command, DropImage):
            assert (name, command.image_id) not in self.unanswered
            del self.loaded[name, command.image_id]
        else:
            if isinstance(command, StepPlan):
                self._check_views(name, command)
            super().enqueue(name, command)

    def answer_load(self, index=0):
        name, image_id = self.unanswered.pop(index)
        if name in self.workers:
            is_whole = not self.loaded[name, image_id].startswith(b"!")
            ended = self.cell.image_loaded(name, image_id, succeeded=is_whole)
            self.failed |= {sequence.id: image.number for sequence, image in ended.items()}

    def finish(self):
        while True:
            for name in self.workers:
                self.exchange(name)
                for transfer_id in list(self.workers[name].transfers.pulls):
                    self.workers[name].end_pull(transfer_id)
            if self.unanswered:
                self.answer_load()
            elif not self.cell.take_dirty() and not any(each.outbox for each in self.workers.values()):
                break
        self.settle()
        assert not [key for key in self.loaded if key[0] in self.workers]

    def _check_views(self, name, plan):
        for allocation, view, blocks, image_id in plan.views:
            if image_id is not None:
                assert (name, image_id) not in self.unanswered
                for part, block in enumerate(blocks):
                    self.blocks[name, allocation.dp_rank, block] = (
                        self.loaded[name, image_id],
                        view.index,
                        part,
                    )
        for row in plan.rows:
            allocation, end = row.allocation, row.start + row.num_tokens
            due = [view for view in allocation.sequence.views if view.start < end and row.start < view.end]
            uses = [use for use in plan.views if use.allocation is allocation]
            assert [use.view for use in uses] == due
            for _, view, blocks, _ in uses:
                assert view.can_split or row.start <= view.start < view.end <= end
                held = [self.blocks[name, allocation.dp_rank, block] for block in blocks]
                assert held == [(ImageData.decode(view.image.data).file, view.index, part) for part in (0, 1)]


def counts(cell):
    return cell.num_loads, cell.cell.totals.encoded_views, cell.cell.totals.encoder_cache_hits


def next_plan(cell):
    """Gives the next step's rows, once the images that are asked for on the way have been loaded."""
    while not isinstance(command := cell.send("a"), StepPlan):
        if command is None:
            cell.answer_load()
    cell.answer()
    return [(row.allocation.sequence.id, row.start, row.num_tokens) for row in command.rows]


def test_an_image_is_encoded_once_for_a_salt_and_not_at_all_within_a_cached_prefix():
    cell, seen = ImageCell(), []
    for parts, salt in (
        (([1, 2], "abc", [3, 4, 5, 6]), ""),
        (([1, 2], "abc", [9] * 4), ""),  # The prefix cache has it.
        (([2], "abc", [3]), ""),  # Only the encoder cache does.
        (([1, 2], "abc", [3]), "other"),
        (([1, 2], "xyz", [3]), ""),  # Its tokens are the first one's.
    ):
        sequence = cell.ask(*parts, cache_salt=salt)
        cell.finish()
        seen.append((*counts(cell), sequence.num_cached_tokens))
    assert seen == [(1, 3, 0, 0), (1, 3, 0, 64), (1, 3, 3, 0), (2, 6, 3, 0), (3, 9, 3, 0)]


def test_streams_go_on_while_an_image_is_decoded_and_between_its_views():
    cell = ImageCell(tokens_per_feature=50)
    cell.add([1], 50, priority=1)
    next_plan(cell)
    cell.ask([1, 2], "abc", [3])
    assert cell.plan() == [(1, 1, 1), (2, 0, 2)]
    assert isinstance(cell.send("a"), LoadImage)
    cell.answer()
    assert next_plan(cell) == [(1, 2, 1)]
    cell.answer_load()
    # One view costs more than a step has, so each gets a step of its own.
    assert [next_plan(cell) for _ in range(4)] == [
        [(2, 2, 20), (1, 3, 1)],
        [(2, 22, 21), (1, 4, 1)],
        [(2, 43, 21), (1, 5, 1)],
        [(2, 64, 1), (1, 6, 1)],
    ]


def test_encoding_takes_its_cost_out_of_the_budget_and_a_cached_view_takes_none():
    cell = ImageCell(tokens_per_feature=0.5)
    cell.ask("abcd", [3] * 30)
    assert [next_plan(cell) for _ in range(3)] == [[(1, 0, 42)], [(1, 42, 44)], [(1, 86, 27)]]
    cell.finish()
    cell.ask([1], "abcd", [3] * 30)
    assert next_plan(cell) == [(2, 0, 64)]


def test_a_step_gets_a_timeout_for_each_budget_that_its_encoding_costs(caplog):
    cell, factors = ImageCell(per_pair=4), []
    for text in ([1], [2]):  # The second finds the view in the encoder cache.
        cell.ask(text, "a", max_tokens=1)
        while (command := cell.send("a")) or cell.unanswered:
            if command is None:
                cell.answer_load()
            elif isinstance(command, StepPlan):
                factors.append(cell.workers["a"].inbox[-1].plan.timeout_factor)
                cell.answer()
    assert factors == [0, (VIEW + 4 * VIEW**2) // 64, 0]
    warn_of_slow_views(cell.model.tower, 512)
    assert not caplog.text
    warn_of_slow_views(cell.model.tower, 64)
    assert "about 25 full steps" in caplog.text


def test_the_choices_of_a_prompt_wait_for_the_first_to_compute_its_image():
    cell = ImageCell()
    choices = [cell.ask([1], "ab", [3, 4, 5]) for _ in range(3)]
    cell.finish()
    assert [each.num_cached_tokens for each in choices] == [0, 44, 44]
    assert counts(cell) == (1, 2, 0)


def test_a_damaged_image_ends_the_sequences_that_have_it_and_no_other():
    cell = ImageCell()
    sequences = [cell.ask([1], "a", "!"), cell.ask([2], "!"), cell.ask([3], "a")]
    cell.finish()
    assert cell.failed == {1: 2, 2: 1}
    assert list(map(output, sequences)) == [[], [], [FEATURE + 1, FEATURE + 2]]
    with pytest.raises(ProtocolError, match="image 1 out of turn"):
        cell.cell.image_loaded("a", 1, succeeded=True)


def test_an_image_that_kills_workers_as_they_decode_it_ends_at_the_third_and_alone():
    cell = ImageCell(workers=dict.fromkeys("abcd", BOTH))
    killer, ended = cell.ask("x"), []
    for name in "abc":
        assert (ended, type(cell.send(name))) == ([], LoadImage)
        ended = cell.kill(name)
    assert ended == [killer]


def test_a_span_whose_tokens_do_not_fit_the_tower_is_refused():
    model = ImageCell().model
    span = InputSpan(IMAGE, 0, 30, ImageData(1, 1, "", b"").encode())
    request = EngineRequest(
        request_id=0, prompt_token_ids=[FEATURE] * 30, max_tokens=1, sampling=None, spans=[span]
    )
    with pytest.raises(RequestError, match="disagree on an image's token"):
        read_inputs([request], model)
    whole_images = ServedModel(**vars(model) | {"tower": model.tower._replace(view_features=0)})
    with pytest.raises(RequestError, match="image 1 of the prompt takes 30 tokens, but the limit is 20"):
        read_inputs([request], whole_images)


def test_a_worker_is_sent_no_file_and_no_embeddings_that_are_computed():
    image = InputSpan(IMAGE, 0, 4, ImageData(3, 2, "{}", b"file").encode())
    assert ImageData.decode(kinds.INPUTS[IMAGE].for_worker(image, 0).data) == (3, 2, "{}", b"")
    embeds = InputSpan(PROMPT_EMBEDS, 2, 3, EmbedsData("float16", 1, b"aabbcc").encode())
    rest = InputSpan(PROMPT_EMBEDS, 4, 1, EmbedsData("float16", 1, b"cc").encode())
    assert [kinds.INPUTS[PROMPT_EMBEDS].for_worker(embeds, each) for each in (2, 4, 5)] == [
        embeds,
        rest,
        None,
    ]


@pytest.mark.slow_after(12)
@pytest.mark.parametrize("seed", range(120))
def test_every_feature_is_its_own_and_every_request_ends_in_a_random_schedule(seed):
    rng = random.Random(seed)
    is_bidirectional = rng.random() < 0.3
    cell = ImageCell(
        cache_views=rng.choice([1, 2, 5]),
        tokens_per_feature=rng.choice([0.1, 1, 9]),
        is_bidirectional=is_bidirectional,
        max_num_batched_tokens=rng.choice([24, 64, 200] + [3, 19] * (not is_bidirectional)),
        num_blocks=rng.choice([90, 400]),
        prefix_caching=rng.random() < 0.7,
        workers=rng.choice([{"a": BOTH}, {"a": PREFILL, "b": DECODE}, {"a": BOTH, "b": BOTH}]),
        **rng.choice([{}, {"data_ranks": 2}, {"pipeline_stages": 2}]),
    )
    names = ["a", "b", "c", "de", "fg", "hij", "k", "l", "m", "!"]
    cancelled, events = set(), Counter(add=2, send=30, work=20, load=6, cancel=1)
    for _ in range(500):
        name = rng.choice(sorted(cell.workers))
        worker = cell.workers[name]
        match rng.choice(list(events.elements())):
            case "add" if len(cell.sequences) < 14:
                parts = [
                    rng.choice([[1] * rng.randint(1, 9), *rng.sample(names, 3)])
                    for _ in range(rng.randint(1, 5))
                ]
                cell.ask(*parts, max_tokens=rng.randint(1, 12), priority=rng.randint(0, 2))
            case "send":
                cell.send(name)
            case "work" if worker.outbox:
                cell.receive(name)
            case "work" if worker.inbox:
                worker.work()
            case "load" if cell.unanswered:
                cell.answer_load(rng.randrange(len(cell.unanswered)))
            case "cancel" if cell.sequences and len(cell.workers) > 1 and rng.random() < 0.1:
                assert cell.kill(name) == []
            case "cancel" if cell.sequences and cell.cell.cancel(sequence := rng.choice(cell.sequences)):
                cancelled.add(sequence.id)
    cell.finish()
    for sequence in cell.sequences:
        is_damaged = any(view.image.data.endswith(b"!") for view in sequence.views)
        assert sequence.id in cancelled or (sequence.finished, sequence.id in cell.failed) == (
            not is_damaged,
            is_damaged,
        )
