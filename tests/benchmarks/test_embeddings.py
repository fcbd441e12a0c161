"""The comparison of embeddings notices a contender whose vectors are wrong."""

import numpy as np
import pytest

from benchmarks import embeddings
from benchmarks.errors import BenchmarkError
from tests.pooling.conftest import pooling_cell
from tests.support.fake_pooling import EMBEDDER


def test_vectors_that_differ_fail_the_run(monkeypatch):
    monkeypatch.setattr(embeddings, "_PAUSE_SECONDS", 0)
    with pooling_cell(EMBEDDER) as cell:
        mixed = embeddings.mixed_texts(cell.tokenizer, 200)
        lengths = sorted(len(each) for each in cell.tokenizer.encode_batch(mixed))
        assert lengths[0] < 16 and 40 < lengths[100] < 90 and 200 < lengths[-1] <= 256
        texts, embed = [text[:20] for text in mixed[:10]], embeddings.over_http(cell.http_url)
        with pytest.raises(BenchmarkError, match="maximum context length"):
            embed(mixed)

        def failures(ours, peer):
            contenders = {"ours": ours, "right": embed, "peer": peer}
            return embeddings.compare(contenders, "right", texts, lengths, 1).failures

        assert not failures(embed, lambda texts: embed(texts) + 1e-3)
        (wrong_order,) = failures(embed, lambda texts: embed(texts)[::-1])
        (inexact,) = failures(lambda texts: embed(texts) + 1e-3, embed)
        assert "of peer" in wrong_order and "of ours" in inexact
        assert len(failures(*[lambda texts: embed(texts) * np.nan] * 2)) == 2
