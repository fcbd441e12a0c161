import random
import tracemalloc

import pytest

from tercet_drafter.ngram import NgramIndex


def search(text, min_length, max_length, num_drafts):
    """Tries every length at every place."""
    for length in range(max_length, min_length - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:]:
                continued = list(text)
                count = num_drafts if length == max_length else min(num_drafts, max(1, length - 1))
                for offset in range(count):
                    continued.append(continued[end + offset])
                return continued[len(text) :]
    return []


@pytest.mark.parametrize(
    ("text", "drafts"),
    [
        ("abcdefg abc", "defg"),
        ("abcX abcY abc", "Y ab"),  # The latest occurrence.
        ("abcX bcY abc", "X bc"),  # But first the longest match.
        ("abcdefg bc", "d"),  # A short match is not trusted far.
        ("abcdefg c", ""),
        ("ababa", "baba"),
        ("aaaa", "aaaa"),
        ("ab", ""),
    ],
)
def test_examples(text, drafts):
    index = NgramIndex(2, 3)
    index.extend(list(text.encode()))
    assert bytes(index.propose(4)).decode() == drafts


def test_it_equals_a_search_however_the_tokens_arrive():
    rng = random.Random(0)
    spoke = 0
    for _ in range(300):
        low = rng.randint(1, 4)
        high = low + rng.randint(0, 4)
        vocabulary = rng.sample([0, 1, 2, 256, 257, 65536, 2**32 - 1], rng.randint(1, 4))
        index, text = NgramIndex(low, high), []
        while len(text) < 80:
            new = rng.choices(vocabulary, k=rng.choice([1, 1, 2, 9]))
            text += new
            index.extend(new)
            num_drafts = rng.randint(0, 16)
            drafts = index.propose(num_drafts)
            assert drafts == search(text, low, high, num_drafts), (text, low, high)
            spoke += bool(drafts)
    assert spoke > 3000


def test_memory_is_linear_and_a_step_copies_none_of_it():
    def measure(length):
        tracemalloc.start()
        index = NgramIndex(2, 5)
        index.extend([*range(length), *range(8)])
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.reset_peak()
        assert index.propose(2) == [8, 9]
        step = tracemalloc.get_traced_memory()[1] - held
        tracemalloc.stop()
        return held, step

    (short, _), (long, step) = measure(1000), measure(8000)
    assert long < 12 * short
    assert step < 4000
