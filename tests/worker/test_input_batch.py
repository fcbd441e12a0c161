"""The host's input to a forward pass."""

from tercet_worker.capacity import Capacity
from tercet_worker.heads.sample.params import SampledSequence
from tercet_worker.input_batch import InputBatchBuilder, forward_packing
from tercet_worker.sequences import Row
from tests.support.step_client import new_sequence


def row(start, end, *, samples, drafts=(), prompt_logprobs=None):
    new = new_sequence(1, [7] * 9, num_prompt_tokens=8, prompt_logprobs=prompt_logprobs)
    sequence = SampledSequence(new, 0, vocab_size=9)
    return Row(sequence, start, end, (), samples, len(drafts), drafts)


def test_the_rows_wanted_are_those_that_give_logits():
    sizes = {"vocab_size": 9, "max_model_len": 16, "block_size": 16, "num_blocks": 1, "max_num_seqs": 5}
    capacity = Capacity(**sizes, max_num_batched_tokens=16, token_buckets=(16,), skips_unwanted_rows=True)
    rows_and_wanted = [
        (row(8, 9, samples=True), [1]),
        (row(8, 9, samples=True, drafts=(1, 2)), [1, 1, 1]),
        (row(0, 3, samples=False), [0, 0, 0]),
        (row(5, 8, samples=True), [0, 0, 1]),
        (row(0, 2, samples=False, prompt_logprobs=0), [1, 1]),
    ]
    rows, wanted = zip(*rows_and_wanted, strict=True)
    _, is_wanted = forward_packing(capacity, 16).split(InputBatchBuilder(capacity).build(rows).packed).extras
    assert is_wanted.tolist() == [bit for bits in (*wanted, [0] * 4) for bit in bits]
